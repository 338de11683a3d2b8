//! Q3_K.

use super::*;

/// 32 bytes of third bits, 64 of bit pairs, 16 scales in 6 bits and their F16 factor.
///
/// A value times its scale still fits a byte. `PREMULTIPLIED` gives those, in half as many spans.
pub(super) struct Q3K<const PREMULTIPLIED: bool>;

impl<const PREMULTIPLIED: bool> Format for Q3K<PREMULTIPLIED> {
    const DTYPE: DType = DType::Q3_K;
    const CODING: Coding =
        if PREMULTIPLIED { Coding::new(124, 252) } else { Coding::new(4, 7).in_halves() };

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let tail = from.four(94);
        let factor = simd.float_of_half(simd.shift_right(tail[3], 16));
        let packed = vectors!(simd; 3; |i| word_at(simd, &tail, 2 + 4 * i));
        let raised = vectors!(simd; 4; |i| simd.or(
            bits(simd, packed[i % 2], i as i32 / 2 * 4, 15),
            bits(simd, packed[2], 2 * i as i32 - 4, 0x30),
        ));
        let scales = vectors!(simd; 16; |span| simd.add_int(
            field(simd, raised[span / 4], span as i32 % 4 * 8, 0xff),
            simd.splat_int(-32),
        ));
        for (to, scale) in to.scales[..256 / Self::CODING.span].iter_mut().zip(scales) {
            *to = if PREMULTIPLIED { factor } else { simd.mul(simd.float(scale), factor) };
        }
        let mut thirds = from.eight(0);
        for half in 0..2 {
            let bytes = from.eight(32 + 32 * half);
            for pair in 0..4 {
                let (block, pair) = (4 * half + pair, pair as i32);
                let mut values = vectors!(simd; 8; |i| simd.or(
                    bits(simd, bytes[i], 2 * pair, 3),
                    bits(simd, thirds[i], pair - 2, 4),
                ));
                if PREMULTIPLIED {
                    // Each byte ends within its range, so the borrows between them cancel.
                    let (fours, offsets) =
                        (simd.splat_int(-0x0404_0404), simd.splat_int(0x7c7c_7c7c));
                    values = vectors!(simd; 8; |i| simd.add_int(
                        simd.mul_int(simd.add_int(values[i], fours), scales[2 * block + i / 4]),
                        offsets,
                    ));
                }
                to.set(block, values);
            }
            thirds = vectors!(simd; 8; |i| simd.shift_right(thirds[i], 4));
        }
    }
}
