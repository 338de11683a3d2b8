//! IQ4_NL and IQ4_XS, whose nibbles stand for 16 uneven levels.

use std::sync::LazyLock;

use half::f16;

use super::codebook::nibble_levels;
use super::*;

static LEVELS: LazyLock<[u8; 16]> =
    LazyLock::new(|| nibble_levels::<Iq4Nl>(&f16::ONE.to_le_bytes()));

/// An F16 scale and 16 bytes of nibbles.
pub(super) struct Iq4Nl;

impl Format for Iq4Nl {
    const DTYPE: DType = DType::IQ4_NL;
    const CODING: Coding = Coding::new(127, 240);

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (levels, codes) = (*LEVELS, nibbles(simd, from.four(2)));
        to.set(0, vectors!(simd; 8; |i| simd.look_up_bytes(levels, codes[i])));
        to.scales[0] = from.leading_half();
    }
}

/// An F16 factor, the high two bits of 8 scales, their low four, and 128 bytes of nibbles.
pub(super) struct Iq4Xs;

impl Format for Iq4Xs {
    const DTYPE: DType = DType::IQ4_XS;
    const CODING: Coding = Iq4Nl::CODING;

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (levels, [head, low, ..]) = (*LEVELS, from.four(0));
        let factor = simd.float_of_half(head);
        for block in 0..8 {
            let codes = nibbles(simd, from.four(8 + 16 * block));
            to.set(block, vectors!(simd; 8; |i| simd.look_up_bytes(levels, codes[i])));
            let at = block as i32;
            let raised =
                simd.or(field(simd, low, 4 * at, 15), field(simd, head, 12 + 2 * at, 0x30));
            to.scales[block] = simd.mul(simd.sub(simd.float(raised), simd.splat(32.0)), factor);
        }
    }
}
