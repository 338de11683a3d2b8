//! Q4_0.

use super::{Block, Coding, Format, Source, nibbles};
use crate::DType;
use crate::kernels::simd::IntSimd;

/// An F16 scale and 16 bytes of nibbles.
pub(crate) struct Q4_0;

impl Format for Q4_0 {
    const DTYPE: DType = DType::Q4_0;
    const BITS: i32 = 4;
    const CODING: Coding = Coding::Centered;

    #[inline(always)]
    unsafe fn unpack<S: IntSimd>(from: Source<S>, mut sink: impl FnMut(usize, &Block<S>)) {
        // SAFETY: the block has 18 bytes.
        let (simd, head, low) = unsafe { (from.simd, from.four(0), from.four(2)) };
        let values = nibbles(simd, low);
        sink(0, &Block { values, scale: simd.float_of_half(head[0]), extra: simd.zero() });
    }
}
