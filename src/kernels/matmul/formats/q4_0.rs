//! Q4_0, Q4_1, Q5_0 and Q5_1.

use super::*;

/// An F16 scale, with `AFFINE` an F16 minimum, for five `BITS` 32 fifth bits, then 16 bytes of nibbles.
pub(super) struct Nibbles<const BITS: u8, const AFFINE: bool>;

impl<const BITS: u8, const AFFINE: bool> Format for Nibbles<BITS, AFFINE> {
    const DTYPE: DType = match (BITS, AFFINE) {
        (4, false) => DType::Q4_0,
        (4, true) => DType::Q4_1,
        (_, false) => DType::Q5_0,
        (_, true) => DType::Q5_1,
    };
    const CODING: Coding =
        Coding { has_minimums: AFFINE, ..Coding::new(1 << (BITS - 1), (1 << BITS) - 1) };

    #[inline(always)]
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>) {
        let (head, mut values) = (from.four(0), nibbles(simd, from.four(from.size - 16)));
        if BITS == 5 {
            let fifths = word_at(simd, &head, from.size - 20);
            values = vectors!(simd; 8; |i| simd.or(values[i], spread(simd, fifths, 4 * i, 4)));
        }
        to.set(0, values);
        to.scales[0] = simd.float_of_half(head[0]);
        if AFFINE {
            // Centred values make smaller sums.
            let minimum = simd.float_of_half(simd.shift_right(head[0], 16));
            to.minimums[0] =
                simd.fma(to.scales[0], simd.splat(Self::CODING.offset.into()), minimum);
        }
    }
}
