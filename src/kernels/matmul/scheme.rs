//! How a weight type is multiplied on one instruction set, and what that asks of the activations.

use super::formats::Coding;
use crate::kernels::simd::{NARROW, Sums, VNNI, WIDENED};

/// The most tokens for which reading the weights takes longer than multiplying them.
pub(super) const FEW_TOKENS: usize = 16;
/// The largest rounded activation.
pub(super) const LARGEST: i32 = 127;
const WORD: i32 = i16::MAX as i32;

#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub coding: Coding,
    pub sums: Sums,
    /// Whether the scales of a chunk differ only by powers of two. That costs a block under a bit,
    /// and with VNNI saves one instruction in ten.
    pub shares_scales: bool,
    /// Whether what rounding takes from an outlier's block is multiplied too.
    pub has_remainders: bool,
}

impl Scheme {
    pub fn new(coding: Coding, vnni: bool, tokens: usize) -> Self {
        let sums = match coding.reach() {
            _ if vnni => VNNI,
            // Keeping larger weights within 16 bits would cost the activations over a bit.
            ..64 => NARROW,
            _ => WIDENED,
        };
        let many = tokens > FEW_TOKENS;
        Self { coding, sums, shares_scales: many && vnni, has_remainders: many }
    }

    /// The most that the sum of two neighbouring activations may be before they are rounded, where
    /// the sum of their products could saturate.
    pub fn pair_limit(self) -> Option<f32> {
        let most = WORD / i32::from(self.coding.max);
        (self.sums != VNNI && most < 2 * LARGEST).then_some((most - 1) as f32)
    }

    /// Likewise for the magnitudes of all that meet in one 16-bit sum, which is half of a span.
    pub fn run_limit(self) -> Option<f32> {
        let (most, terms) = (WORD / self.coding.reach(), self.coding.span as i32 / 2);
        (self.sums == NARROW && most < terms * LARGEST).then_some((most - terms / 2) as f32)
    }
}
