//! MXFP4 and NVFP4, whose nibbles are floats. Doubled they are integers, so the scales are halved.

use std::sync::LazyLock;

use super::codebook::nibble_levels;
use super::*;

static LEVELS: LazyLock<[u8; 16]> = LazyLock::new(|| nibble_levels::<Mxfp4>(&[128]));

/// The exponent of a scale, and 16 bytes of nibbles.
pub(super) struct Mxfp4;

impl Format for Mxfp4 {
    const DTYPE: DType = DType::MXFP4;
    const CODING: Coding = Coding::new(12, 24);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (levels, codes) = (*LEVELS, nibbles(simd, from.four(1)));
        to.set(0, vectors!(simd; 8; |i| simd.look_up_bytes(levels, codes[i])));
        // The two subnormal scales become 0, the smaller by way of minus infinity.
        let exponent = field(simd, from.four(0)[0], -23, 0xff << 23);
        let halved = simd.with_bits(simd.add_int(exponent, simd.splat_int(-1 << 23)));
        to.scales[0] = simd.max(halved, simd.zero());
    }
}

/// Four scales as E4M3 floats, and 8 bytes of nibbles for each.
pub(super) struct Nvfp4;

impl Format for Nvfp4 {
    const DTYPE: DType = DType::NVFP4;
    const CODING: Coding = Mxfp4::CODING.in_halves();

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (levels, scales) = (*LEVELS, from.four(0)[0]);
        for block in 0..2 {
            let codes = nibbles(simd, from.four(4 + 16 * block));
            let order = [0, 1, 4, 5, 2, 3, 6, 7];
            to.set(block, vectors!(simd; 8; |i| simd.look_up_bytes(levels, codes[order[i]])));
        }
        for span in 0..4 {
            // As an F16 it is 256 times too small. The code of NaN counts as 0, as in ggml.
            let code = field(simd, scales, 8 * span as i32, 0xff);
            let scale =
                simd.mul(simd.float_of_half(field(simd, code, -7, 0x7f << 7)), simd.splat(128.0));
            let from_nan = simd.float(simd.xor(code, simd.splat_int(0x7f)));
            to.scales[span] = simd.if_less(from_nan, simd.splat(1.0), simd.zero(), scale);
        }
    }
}
