//! Fetching the next quantized weights at an even pace, while a panel is unpacked and multiplied.
//!
//! A core waits for about a dozen lines at once. A longer burst of prefetches stalls it, which would
//! cost a product of 16 tokens a quarter of its time.

use super::formats::CHUNK_LEN;
use super::sweep::{STRIPS, height};
use crate::kernels::simd::{IntSimd, Stream};

/// How the fetching of a panel's worth of weights is divided.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    /// So many of the strips fetch as much as they unpack.
    pub strips: usize,
    /// The sweep fetches the rest: this many bytes for each 32 values of each token.
    bytes: usize,
}

impl Pace {
    /// For weights of which a row's chunk takes `chunk_bytes`.
    pub fn new<S: IntSimd>(chunk_bytes: usize, tokens: usize) -> Self {
        let bytes = S::LANES * chunk_bytes * 32 / CHUNK_LEN;
        // Unpacking takes about as long as multiplying three tokens.
        let fewest = match tokens {
            1 => STRIPS,
            2..=6 => STRIPS / 2,
            _ => 0,
        };
        let pace = |strips| Self { strips, bytes: ((STRIPS - strips) * bytes).div_ceil(tokens) };
        let skips_no_line = |pace: &Self| pace.stride::<S>(tokens.min(height::<S>(STRIPS))) <= 64;
        (fewest..STRIPS).map(pace).find(skips_no_line).unwrap_or(pace(STRIPS))
    }

    /// Fetches the share of a span of `len` values, in a tile of so many `tokens`.
    ///
    /// The number of prefetches is fixed, since a loop would cost more than the redundant ones do.
    #[inline(always)]
    pub fn fetch<S: IntSimd>(self, stream: &mut Stream, len: usize, tokens: usize) {
        if self.bytes > 0 {
            for _ in 0..height::<S>(STRIPS) * len / 32 {
                stream.fetch_line(self.stride::<S>(tokens));
            }
        }
    }

    #[inline(always)]
    fn stride<S: IntSimd>(self, tokens: usize) -> usize {
        (self.bytes * tokens).div_ceil(height::<S>(STRIPS))
    }
}
