//! One token times quantized weights.
//!
//! With a single token, turning rows into lanes costs more than the products do. Here lanes run
//! along a row, and it is the activations that are arranged to meet them. So the weights are read
//! in the order of memory, which is what limits the speed.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod bit_pairs;
#[cfg(target_arch = "aarch64")]
mod neon;

use bytemuck::cast_slice;

#[cfg(target_arch = "x86_64")]
use self::bit_pairs::BitPairs;
use super::Tile;
use super::quantized::prepare;
use super::rounding::{CHUNK, CHUNK_FLOATS, Chunk};
use crate::kernels::simd::{IntSimd, Scratch, Simd, Stream};
#[cfg(target_arch = "x86_64")]
use crate::kernels::simd::{NARROW, VNNI, WIDENED};
use crate::{DType, Result};

/// A block of 32 activations.
#[derive(Clone, Copy)]
struct Rounded {
    values: [i32; 8],
    scale: f32,
    /// For each span, as in [`Chunk`].
    sums: [f32; 2],
    starts: [i32; 2],
}

impl Rounded {
    #[inline(always)]
    fn new(chunks: &[Chunk], block: usize, spans: usize) -> Self {
        let (chunk, block) = (&chunks[block / CHUNK], block % CHUNK);
        let both = [block * spans, (block + 1) * spans - 1];
        Self {
            values: chunk.values.as_chunks().0[block],
            scale: chunk.scales[block * spans],
            sums: both.map(|span| chunk.sums[span]),
            starts: both.map(|span| chunk.starts[span]),
        }
    }
}

/// The token that a thread multiplied last, arranged for the format that it met.
#[derive(Default)]
pub(super) struct Token(Option<((*const f32, DType), Scratch)>);

impl Token {
    /// Multiplies as [`quantized::multiply`](super::quantized::multiply) does, if there is a kernel,
    /// and says so. The packed activations must not change between calls.
    pub fn multiply<S: IntSimd>(
        &mut self,
        simd: S,
        dtype: DType,
        weights: &[u8],
        step: usize,
        tile: &Tile<'_>,
        out: &mut [f32],
    ) -> Result<bool> {
        if tile.tokens != 1 || tile.depth < 128 {
            return Ok(false);
        }
        macro_rules! by_format {
            ($simd:ident, $($dtype:ident: $format:ty),*) => {
                match dtype {
                    $(DType::$dtype => self.rows::<$format>($simd, weights, step, tile, out),)*
                    _ => return Ok(false),
                }
                .map(|()| true)
            };
        }
        #[cfg(target_arch = "aarch64")]
        {
            macro_rules! on_arm {
                ($simd:ident, $dotprod:literal) => {{
                    use neon::{AffineK, Q6K, Simple};
                    by_format!($simd, Q8_0: Simple<8, $dotprod>, Q4_0: Simple<4, $dotprod>,
                        Q5_0: Simple<5, $dotprod>, Q4_K: AffineK<false, $dotprod>,
                        Q5_K: AffineK<true, $dotprod>, Q6_K: Q6K<$dotprod>)
                }};
            }
            match simd.as_neon() {
                Some(simd) if simd.has_dotprod() => on_arm!(simd, true),
                Some(simd) => on_arm!(simd, false),
                None => Ok(false),
            }
        }
        #[cfg(target_arch = "x86_64")]
        macro_rules! in_512_bits {
            ($simd:ident, $how:ident) => {{
                use avx512::{AffineK, Q6K, Simple};
                by_format!($simd, Q8_0: Simple<8, $how>, Q4_0: Simple<4, $how>, Q5_0: Simple<5, $how>,
                    Q4_K: AffineK<false, $how>, Q5_K: AffineK<true, $how>, Q6_K: Q6K<$how>)
            }};
        }
        #[cfg(target_arch = "x86_64")]
        if matches!(dtype, DType::Q2_K | DType::Q3_K) && simd.has_vnni() {
            by_format!(simd, Q2_K: BitPairs<S, false, VNNI>, Q3_K: BitPairs<S, true, VNNI>)
        } else if matches!(dtype, DType::Q2_K | DType::Q3_K) {
            by_format!(simd, Q2_K: BitPairs<S, false, NARROW>, Q3_K: BitPairs<S, true, NARROW>)
        } else if let Some(simd) = simd.as_avx512() {
            if simd.has_vnni() { in_512_bits!(simd, VNNI) } else { in_512_bits!(simd, WIDENED) }
        } else if let Some(simd) = simd.as_avx2() {
            use avx2::{AffineK, Nibbles, Q6K, Q8_0};
            by_format!(simd, Q8_0: Q8_0, Q4_0: Nibbles<false>, Q5_0: Nibbles<true>,
                Q4_K: AffineK<false>, Q5_K: AffineK<true>, Q6_K: Q6K)
        } else {
            Ok(false)
        }
    }

    fn arranged<F: RowFormat>(&mut self, simd: F::Simd, tile: &Tile<'_>) -> Result<&[F::Arranged]> {
        let (blocks, key) = (tile.depth / 32, (tile.packed.as_ptr(), F::DTYPE));
        let known = self.0.take().filter(|(made_for, _)| *made_for == key);
        let is_new = known.is_none();
        let scratch = match known {
            Some((_, scratch)) => scratch,
            None => Scratch::new(blocks.div_ceil(F::BLOCKS) * size_of::<F::Arranged>() / 4)?,
        };
        let floats = self.0.insert((key, scratch)).1.floats();
        // SAFETY: vectors have no invalid values.
        let ([], arranged, []) = (unsafe { floats.align_to_mut::<F::Arranged>() }) else {
            unreachable!("scratch memory starts on a cache line")
        };
        if is_new {
            let spans = 32 / prepare(simd, F::DTYPE, 1).1.coding.span;
            let chunks: &[Chunk] =
                cast_slice(&tile.packed[..blocks.div_ceil(CHUNK) * CHUNK_FLOATS]);
            simd.run(
                #[inline(always)]
                || {
                    // The last step overlaps the one before, so that it too is whole.
                    for (number, to) in arranged.iter_mut().enumerate() {
                        let first = (number * F::BLOCKS).min(blocks - F::BLOCKS);
                        let mut x = [Rounded::new(chunks, first, spans); CHUNK];
                        for at in 0..F::BLOCKS {
                            x[at] = Rounded::new(chunks, first + at, spans);
                        }
                        let x = x.each_ref();
                        // SAFETY: `simd` proves the instructions.
                        *to = unsafe { F::arrange(simd, &x, number * F::BLOCKS - first) };
                    }
                },
            );
        }
        Ok(arranged)
    }

    fn rows<F: RowFormat>(
        &mut self,
        simd: F::Simd,
        weights: &[u8],
        step: usize,
        tile: &Tile<'_>,
        out: &mut [f32],
    ) -> Result<()> {
        let (columns, row_bytes) = (tile.columns, F::DTYPE.bytes(tile.depth));
        assert!(row_bytes >= F::BYTES && (columns - 1) * step + row_bytes <= weights.len());
        let Some((last, whole)) = self.arranged::<F>(simd, tile)?.split_last() else {
            unreachable!("a row has at least one step")
        };
        simd.run(
            #[inline(always)]
            // SAFETY: `simd` proves the instructions, and the extent of the weights was checked.
            move || unsafe {
                for column in (0..columns).step_by(4) {
                    let mut sums = [simd.zero(); 4];
                    for (row, total) in (column..columns).zip(&mut sums) {
                        let start = weights.as_ptr().add(row * step);
                        let (mut stream, mut sum) = (Stream::after(start, 0), simd.zero());
                        for (number, x) in whole.iter().enumerate() {
                            stream.fetch(F::BYTES);
                            sum = F::add_product(simd, sum, start.add(number * F::BYTES), x);
                        }
                        stream.fetch(F::BYTES);
                        *total = F::add_product(simd, sum, start.add(row_bytes - F::BYTES), last);
                    }
                    out[column..][..4].copy_from_slice(&simd.sums(sums));
                }
            },
        );
        Ok(())
    }
}

/// How a format is multiplied, some blocks of 32 at a time.
///
/// The methods need the instructions of `Simd`, and `add_product` a pointer to `BLOCKS` blocks.
trait RowFormat {
    type Simd: IntSimd;
    const DTYPE: DType;
    const BLOCKS: usize;
    /// What those blocks take.
    const BYTES: usize = Self::DTYPE.bytes(32 * Self::BLOCKS);
    /// An array of vectors.
    type Arranged;

    /// The first `repeated` blocks were in the step before, and must count for nothing.
    unsafe fn arrange(simd: Self::Simd, x: &[&Rounded], repeated: usize) -> Self::Arranged;
    unsafe fn add_product(
        simd: Self::Simd,
        sum: <Self::Simd as Simd>::F,
        weights: *const u8,
        x: &Self::Arranged,
    ) -> <Self::Simd as Simd>::F;
}
