//! Q8_0.

use super::*;

/// An F16 scale and 32 signed bytes.
pub(super) struct Q8_0;

impl Format for Q8_0 {
    const DTYPE: DType = DType::Q8_0;
    const CODING: Coding = Coding::new(128, 255);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (signed, top) = (from.eight(2), simd.splat_int(i32::from_le_bytes([0x80; 4])));
        to.set(0, vectors!(simd; 8; |i| simd.xor(signed[i], top)));
        to.scales[0] = from.leading_half();
    }
}
