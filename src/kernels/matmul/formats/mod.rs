//! ggml's block formats, unpacked so that each lane is a row of the weight.
//!
//! A format is one function that unpacks a stored block, and the [`Coding`] of what it gives. All
//! formats then meet the same kernels.

mod codebook;
mod fp4;
mod iq1;
mod iq2;
mod iq3;
mod iq4;
mod low_bits;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_k;
mod q6_k;
mod q8_0;
mod ternary;

use crate::DType;
use crate::kernels::simd::{IntSimd, Stream};

/// The weights of a row that are unpacked at once.
pub(super) const CHUNK_LEN: usize = 256;

/// How an unpacked byte `q` stands for a weight: `scale * (q - offset) + minimum`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Coding {
    pub offset: u8,
    /// The largest `q`.
    pub max: u8,
    /// How many weights share a scale and a minimum: 16 or 32.
    pub span: usize,
    pub has_minimums: bool,
}

impl Coding {
    /// For spans of 32 without minimums.
    const fn new(offset: u8, max: u8) -> Self {
        Self { offset, max, span: 32, has_minimums: false }
    }

    /// The largest magnitude of `q - offset`.
    pub fn reach(self) -> i32 {
        self.offset.max(self.max - self.offset).into()
    }

    const fn in_halves(self) -> Self {
        Self { span: 16, ..self }
    }

    const fn with_minimums(self) -> Self {
        Self { has_minimums: true, ..self }
    }
}

/// A chunk of `LANES` rows, unpacked.
#[derive(Clone, Copy)]
pub(super) struct Strip<S: IntSimd> {
    /// Four to a lane.
    pub values: [S::I; CHUNK_LEN / 4],
    /// These two are numbered by span.
    pub scales: [S::F; CHUNK_LEN / 16],
    pub minimums: [S::F; CHUNK_LEN / 16],
}

/// The same stored block of `LANES` rows that are `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Source<S> {
    pub simd: S,
    pub start: *const u8,
    pub step: usize,
}

/// A format, compiled for one width of vectors.
#[derive(Clone, Copy)]
pub(super) struct Unpacker<S: IntSimd> {
    pub coding: Coding,
    /// Unpacks as many weights of each row as it is told: whole blocks, and at most a chunk, which
    /// the caller vouches for. If there is a stream, it fetches as many bytes as it reads.
    pub unpack: unsafe fn(Source<S>, usize, &mut Strip<S>, Option<&mut Stream>),
}

impl<S: IntSimd> Unpacker<S> {
    /// The one for a quantized `dtype`. With `thorough`, it may work harder to spare the kernel work.
    pub fn new(dtype: DType, thorough: bool) -> Self {
        match dtype {
            DType::Q1_0 => Self::of::<low_bits::Q1_0>(),
            DType::Q2_0 => Self::of::<low_bits::Q2_0>(),
            DType::Q4_0 => Self::of::<q4_0::Nibbles<4, false>>(),
            DType::Q4_1 => Self::of::<q4_0::Nibbles<4, true>>(),
            DType::Q5_0 => Self::of::<q4_0::Nibbles<5, false>>(),
            DType::Q5_1 => Self::of::<q4_0::Nibbles<5, true>>(),
            DType::Q8_0 => Self::of::<q8_0::Q8_0>(),
            DType::Q2_K => Self::of::<q2_k::Q2K>(),
            // Those values reach 128, which no signed byte does.
            DType::Q3_K if thorough && !S::IS_NEON => Self::of::<q3_k::Q3K<true>>(),
            DType::Q3_K => Self::of::<q3_k::Q3K<false>>(),
            DType::Q4_K => Self::of::<q4_k::AffineK<false>>(),
            DType::Q5_K => Self::of::<q4_k::AffineK<true>>(),
            DType::Q6_K => Self::of::<q6_k::Q6K>(),
            DType::IQ1_S => Self::of::<iq1::Iq1S>(),
            DType::IQ1_M => Self::of::<iq1::Iq1M>(),
            DType::IQ2_XXS => Self::of::<iq2::Iq2Xxs>(),
            DType::IQ2_XS => Self::of::<iq2::Iq2Xs>(),
            DType::IQ2_S => Self::of::<iq2::Iq2S>(),
            DType::IQ3_XXS => Self::of::<iq3::Iq3Xxs>(),
            DType::IQ3_S => Self::of::<iq3::Iq3S>(),
            DType::IQ4_NL => Self::of::<iq4::Iq4Nl>(),
            DType::IQ4_XS => Self::of::<iq4::Iq4Xs>(),
            DType::TQ1_0 => Self::of::<ternary::Tq1>(),
            DType::TQ2_0 => Self::of::<ternary::Tq2>(),
            DType::MXFP4 => Self::of::<fp4::Mxfp4>(),
            DType::NVFP4 => Self::of::<fp4::Nvfp4>(),
            DType::F32 | DType::F16 | DType::BF16 | DType::I32 | DType::I64 | DType::Bool => {
                unreachable!("{dtype} is not quantized")
            }
        }
    }

    fn of<F: Format>() -> Self {
        Self { coding: F::CODING, unpack: unpack::<S, F> }
    }
}

trait Format {
    const DTYPE: DType;
    const CODING: Coding;

    /// Unpacks one stored block of each row.
    fn unpack<S: IntSimd>(simd: S, from: Stored<S>, to: &mut Unpacked<'_, S>);
}

unsafe fn unpack<S: IntSimd, F: Format>(
    rows: Source<S>,
    len: usize,
    strip: &mut Strip<S>,
    stream: Option<&mut Stream>,
) {
    rows.simd.run(
        #[inline(always)]
        move || {
            let (weights, size) = const { (F::DTYPE.block_size(), F::DTYPE.type_size()) };
            let mut ahead = stream.as_deref().copied();
            for number in 0..len.min(CHUNK_LEN) / weights {
                let start = rows.start.wrapping_add(number * size);
                let first_span = number * weights / F::CODING.span;
                let mut to = Unpacked {
                    values: &mut strip.values[number * weights / 4..],
                    scales: &mut strip.scales[first_span..],
                    minimums: &mut strip.minimums[first_span..],
                    simd: rows.simd,
                    offset: F::CODING.offset,
                    ahead: ahead.as_mut(),
                    pace: S::LANES * size * 32 / weights,
                };
                F::unpack(rows.simd, Stored { rows: Source { start, ..rows }, size }, &mut to);
            }
            if let (Some(stream), Some(ahead)) = (stream, ahead) {
                *stream = ahead;
            }
        },
    );
}

/// A block of `size` bytes in each row, which the maker vouches for. Offsets into it are constants,
/// so checking them costs nothing.
#[derive(Clone, Copy)]
struct Stored<S> {
    rows: Source<S>,
    size: usize,
}

impl<S: IntSimd> Stored<S> {
    /// The 16 bytes at `offset`.
    #[inline(always)]
    fn four(self, offset: usize) -> [S::I; 4] {
        assert!(offset + 16 <= self.size);
        let Source { simd, start, step } = self.rows;
        // SAFETY: the bytes are inside the block.
        unsafe { simd.load_columns(start.add(offset), step) }
    }

    /// The 32 bytes at `offset`.
    #[inline(always)]
    fn eight(self, offset: usize) -> [S::I; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.four(offset), self.four(offset + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// The F16 that the block starts with.
    #[inline(always)]
    fn leading_half(self) -> S::F {
        self.rows.simd.float_of_half(self.four(0)[0])
    }

    /// The F16 that the block ends with.
    #[inline(always)]
    fn trailing_half(self) -> S::F {
        let simd = self.rows.simd;
        simd.float_of_half(simd.shift_right(self.four(self.size - 16)[3], 16))
    }
}

/// Where a stored block goes.
struct Unpacked<'a, S: IntSimd> {
    values: &'a mut [S::I],
    scales: &'a mut [S::F],
    minimums: &'a mut [S::F],
    simd: S,
    offset: u8,
    ahead: Option<&'a mut Stream>,
    /// The bytes that 32 weights of all rows take.
    pace: usize,
}

impl<S: IntSimd> Unpacked<'_, S> {
    /// Sets the 32 values of this `number`.
    #[inline(always)]
    fn set(&mut self, number: usize, values: [S::I; 8]) {
        let Self { simd, offset, .. } = *self;
        let values = vectors!(simd; 8; |i| simd.as_multiplied(values[i], offset));
        self.values[8 * number..][..8].copy_from_slice(&values);
        if let Some(ahead) = &mut self.ahead {
            ahead.fetch(self.pace);
        }
    }
}

/// An array of `$len` vectors. Unlike a closure, `$value` is sure to be inlined.
macro_rules! vectors {
    ($simd:ident; $len:literal; |$index:ident| $value:expr) => {{
        let mut all = [$simd.splat_int(0); $len];
        #[allow(clippy::needless_range_loop)]
        for $index in 0..$len {
            all[$index] = $value;
        }
        all
    }};
}
use vectors;

/// Runs `$body` for each span of a block that has 16. The compiler would keep a loop, and so shifts
/// by a variable.
macro_rules! for_each_half {
    (|$span:ident| $body:expr) => {
        for four in 0..4 {
            for byte in 0..4 {
                let $span: usize = 4 * four + byte;
                $body;
            }
        }
    };
}
use for_each_half;

/// Moves the bits of each lane right by `shift`, or left if it is negative, and keeps those of `mask`.
#[inline(always)]
fn field<S: IntSimd>(simd: S, lanes: S::I, shift: i32, mask: u32) -> S::I {
    let moved =
        if shift < 0 { simd.shift_left(lanes, -shift) } else { simd.shift_right(lanes, shift) };
    simd.and(moved, simd.splat_int(mask as i32))
}

/// [`field`] for each byte.
#[inline(always)]
fn bits<S: IntSimd>(simd: S, bytes: S::I, shift: i32, mask: u8) -> S::I {
    field(simd, bytes, shift, u32::from_le_bytes([mask; 4]))
}

/// A [`field`] as a float.
#[inline(always)]
fn number<S: IntSimd>(simd: S, lanes: S::I, shift: usize, mask: u32) -> S::F {
    simd.float(field(simd, lanes, shift as i32, mask))
}

/// The low nibbles of 16 bytes, then their high nibbles.
#[inline(always)]
fn nibbles<S: IntSimd>(simd: S, bytes: [S::I; 4]) -> [S::I; 8] {
    vectors!(simd; 8; |i| bits(simd, bytes[i % 4], if i < 4 { 0 } else { 4 }, 15))
}

/// Gives each byte one of the four bits from `first` on, as its bit `to`, which is at most 4.
#[inline(always)]
fn spread<S: IntSimd>(simd: S, lanes: S::I, first: usize, to: i32) -> S::I {
    let copies =
        simd.mul_int(field(simd, lanes, first as i32, 15), simd.splat_int(0x0020_4081 << to));
    bits(simd, copies, 0, 1 << to)
}

/// The four bytes that start `offset` bytes into `words`, where `offset` is even.
#[inline(always)]
fn word_at<S: IntSimd>(simd: S, words: &[S::I], offset: usize) -> S::I {
    match offset % 4 {
        0 => words[offset / 4],
        _ => simd.or(
            simd.shift_right(words[offset / 4], 16),
            simd.shift_left(words[offset / 4 + 1], 16),
        ),
    }
}
