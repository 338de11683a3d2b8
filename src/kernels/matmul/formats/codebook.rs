//! The tables of the types that have any. They are read from ggml, by decoding blocks made for that.

use half::f16;

use super::*;
use crate::backend::quant::dequantize;

/// The weights of a block of zeros that `fill` has changed.
fn decode<F: Format>(fill: impl FnOnce(&mut [u8])) -> [f32; CHUNK_LEN] {
    let (mut words, mut weights) = ([0_u32; CHUNK_LEN / 4], [0.0; CHUNK_LEN]);
    let block = &mut bytemuck::cast_slice_mut(&mut words)[..F::DTYPE.type_size()];
    fill(block);
    dequantize(F::DTYPE, block, &mut weights[..F::DTYPE.block_size()]);
    weights
}

/// The unpacked byte for `value`, in units of its scale.
fn unpacked<F: Format>(value: f32) -> u8 {
    let byte = value + f32::from(F::CODING.offset);
    assert!(byte.fract() == 0.0 && (0.0..=F::CODING.max.into()).contains(&byte), "{}", F::DTYPE);
    byte as u8
}

/// What each nibble stands for, in a format whose block has a `scale` that means 1, then nibbles.
pub(super) fn nibble_levels<F: Format>(scale: &[u8]) -> [u8; 16] {
    let weights = decode::<F>(|block| {
        let (head, nibbles) = block.split_at_mut(scale.len());
        head.copy_from_slice(scale);
        nibbles.iter_mut().zip(0..).for_each(|(byte, nibble)| *byte = nibble);
    });
    std::array::from_fn(|nibble| unpacked::<F>(weights[nibble]))
}

/// `N` entries of `WIDTH` weights, which is 4 or 8. Each weight has one of a few levels, and a bit
/// from outside the entry chooses between two values for that level.
pub(super) struct Codebook<const N: usize, const WIDTH: usize> {
    /// Nibbles 0, 2, 1 and 3 hold the levels of four weights. A second four are two bits above.
    entries: [u16; N],
    /// The unpacked bytes of the levels, with that bit clear and then set.
    levels: [u8; 16],
}

impl<const N: usize, const WIDTH: usize> Codebook<N, WIDTH> {
    /// For a format that starts with an F16 factor, and whose smallest scale is `unit` times that.
    /// `choose` makes the rest of a block start with an entry. `flip` is what the bit does.
    pub fn read<F: Format>(unit: f32, choose: fn(&mut [u8], u16), flip: fn(f32) -> f32) -> Self {
        let (mut book, mut seen) = (Self { entries: [0; N], levels: [0; 16] }, Vec::new());
        for (index, entry) in (0..).zip(&mut book.entries) {
            let weights = decode::<F>(|block| {
                block[..2].copy_from_slice(&f16::from_f32(unit.recip()).to_le_bytes());
                choose(&mut block[2..], index);
            });
            for (at, &weight) in weights[..WIDTH].iter().enumerate() {
                if !seen.contains(&weight) {
                    seen.push(weight);
                }
                let level = seen.iter().take_while(|&&known| known != weight).count() as u16;
                *entry |= level << ([0, 8, 4, 12][at % 4] + at / 4 * 2);
            }
        }
        assert!(seen.len() <= 32 / WIDTH, "{} has {} levels", F::DTYPE, seen.len());
        for (level, weight) in seen.into_iter().enumerate() {
            book.levels[level] = unpacked::<F>(weight);
            book.levels[8 + level] = unpacked::<F>(flip(weight));
        }
        book
    }

    /// The levels of four entries, a byte for each four. `even` has the indices of the first and the
    /// third in 16 bits each, and `odd` those of the others.
    #[inline(always)]
    fn look_up<S: IntSimd>(&self, simd: S, indices: [S::I; 2]) -> [S::I; 4] {
        let [even, odd] = vectors!(simd; 2; |i| simd.look_up_words(&self.entries, indices[i]));
        vectors!(simd; 4; |i| {
            let (two, shift) = (if i % 2 == 0 { even } else { odd }, i as i32 / 2 * 16);
            simd.or(field(simd, two, shift, 0x0000_0f0f), field(simd, two, shift - 12, 0x0f0f_0000))
        })
    }

    /// Unpacks `levels`. `flips` has bit 3 in the bytes that take their level's second value.
    #[inline(always)]
    pub fn values<S: IntSimd>(&self, simd: S, levels: [S::I; 8], flips: [S::I; 8]) -> [S::I; 8] {
        vectors!(simd; 8; |i| simd.look_up_bytes(self.levels, simd.or(levels[i], flips[i])))
    }

    /// Unpacks `levels` with the 32 bits of `signs`.
    #[inline(always)]
    pub fn signed<S: IntSimd>(&self, simd: S, levels: [S::I; 8], signs: S::I) -> [S::I; 8] {
        self.values(simd, levels, vectors!(simd; 8; |i| spread(simd, signs, 4 * i, 3)))
    }
}

impl<const N: usize> Codebook<N, 8> {
    /// The levels of 32 weights, from the indices of the even entries and of the odd ones.
    #[inline(always)]
    pub fn levels<S: IntSimd>(&self, simd: S, indices: [S::I; 2]) -> [S::I; 8] {
        let both = self.look_up(simd, indices);
        vectors!(simd; 8; |i| bits(simd, both[i / 2], i as i32 % 2 * 2, 3))
    }
}

impl<const N: usize> Codebook<N, 4> {
    /// The levels of 32 weights, from the indices of the even and the odd entries of each half.
    #[inline(always)]
    pub fn levels<S: IntSimd>(&self, simd: S, indices: [[S::I; 2]; 2]) -> [S::I; 8] {
        let halves = [self.look_up(simd, indices[0]), self.look_up(simd, indices[1])];
        vectors!(simd; 8; |i| halves[i / 4][i % 4])
    }
}

/// The even and the odd ones of four indices, in 16 bits each. `low` has a byte of each, and `high`
/// has their `width` further bits, `stride` bits apart.
#[inline(always)]
pub(super) fn indices<S: IntSimd>(
    simd: S,
    low: S::I,
    high: S::I,
    [width, stride]: [i32; 2],
) -> [S::I; 2] {
    let mask = ((1 << width) - 1) << 8;
    vectors!(simd; 2; |odd| {
        let (low, first) = (field(simd, low, 8 * odd as i32, 0x00ff_00ff), stride * odd as i32);
        let second = field(simd, high, first + 2 * stride - 24, mask << 16);
        simd.or(low, simd.or(field(simd, high, first - 8, mask), second))
    })
}

/// 32 signs from four groups of seven, each of which `groups` has at the start of a vector. The
/// eighth sign makes a group's parity even.
#[inline(always)]
pub(super) fn with_parity<S: IntSimd>(simd: S, groups: [S::I; 4]) -> S::I {
    const ODD: [u8; 16] = {
        let (mut table, mut nibble) = ([0; 16], 0_usize);
        while nibble < 16 {
            table[nibble] = (nibble.count_ones() as u8 % 2) << 7;
            nibble += 1;
        }
        table
    };
    let [a, b, c, d] =
        vectors!(simd; 4; |i| field(simd, groups[i], -8 * i as i32, 0x7f << (8 * i)));
    let sevens = simd.or(simd.or(a, b), simd.or(c, d));
    let folded = bits(simd, simd.xor(sevens, simd.shift_right(sevens, 4)), 0, 15);
    simd.or(sevens, simd.look_up_bytes(ODD, folded))
}

/// The signs in the low 28 bits of `word`.
#[inline(always)]
pub(super) fn packed_signs<S: IntSimd>(simd: S, word: S::I) -> S::I {
    with_parity(simd, vectors!(simd; 4; |i| simd.shift_right(word, 7 * i as i32)))
}

/// `unit * (2 * s + 1)`, where `s` is a [`field`] of `lanes`.
#[inline(always)]
pub(super) fn odd_multiple<S: IntSimd>(
    simd: S,
    unit: S::F,
    lanes: S::I,
    shift: usize,
    mask: u32,
) -> S::F {
    simd.fma(number(simd, lanes, shift, mask), simd.add(unit, unit), unit)
}
