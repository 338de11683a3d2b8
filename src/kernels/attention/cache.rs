//! The keys or the values of one head, read in the type that they are stored in.

use std::ops::Range;

use half::f16;

use crate::DType;
use crate::kernels::View;
use crate::kernels::q8_0::{self, Block};
use crate::kernels::simd::tiles::{Dots, Product, Rows, widen};
use crate::kernels::simd::{Simd, prefetch_bytes};

/// The rows that are fetched before they are needed.
const AHEAD: usize = 32;
/// Rows that must be decoded are taken so few at a time that they stay in the first-level cache.
const DECODED_ROWS: usize = 16;

#[derive(Clone, Copy)]
enum Stored<'a> {
    F32(Rows<'a, f32>),
    F16(Rows<'a, f16>),
    Q8_0(Rows<'a, Block>),
}

/// A row for each key.
#[derive(Clone, Copy)]
pub(super) struct Head<'a> {
    rows: Stored<'a>,
    width: usize,
}

impl<'a> Head<'a> {
    /// Of a view `[batch, heads, keys, width]`.
    pub fn new(view: View<'a>, batch: usize, head: usize) -> Self {
        fn rows<E: bytemuck::Pod>(view: View<'_>, first: usize) -> Rows<'_, E> {
            let block = view.dtype.block_size();
            Rows::new(&view.elements()[first / block..], view.layout.strides[2] / block)
        }
        let first = view.start(&[batch, head]);
        let rows = match view.dtype {
            DType::F16 => Stored::F16(rows(view, first)),
            DType::Q8_0 => Stored::Q8_0(rows(view, first)),
            _ => Stored::F32(rows(view, first)),
        };
        Self { rows, width: view.layout.sizes[3] }
    }

    /// The distance between rows of floats: whole vectors, and an odd number of cache lines so that
    /// a column does not crowd one set of the cache.
    pub fn step(self) -> usize {
        self.width.div_ceil(16) / 2 * 32 + 16
    }

    /// The floats that [`score`](Self::score) and [`mix`](Self::mix) need.
    pub fn scratch_len(self) -> usize {
        DECODED_ROWS * self.step()
    }

    /// Asks for the first few of `keys`.
    pub fn prefetch(self, keys: Range<usize>) {
        fn fetch<E>(rows: Rows<'_, E>, key: usize, len: usize) {
            prefetch_bytes(rows.data.as_ptr().wrapping_add(key * rows.step), len * size_of::<E>());
        }
        keys.take(AHEAD).for_each(|key| match self.rows {
            Stored::F32(rows) => fetch(rows, key, self.width),
            Stored::F16(rows) => fetch(rows, key, self.width),
            Stored::Q8_0(rows) => fetch(rows, key, self.width / q8_0::LEN),
        });
    }

    /// Writes the rows of `keys` as floats, padded with zeros to whole vectors.
    pub fn decode<'b, S: Simd>(
        self,
        simd: S,
        keys: Range<usize>,
        to: &'b mut [f32],
    ) -> Rows<'b, f32> {
        let (sizes, step) = ([keys.len(), self.width], self.step());
        match self.rows {
            Stored::F32(rows) => widen(simd, rows.skip(keys.start), sizes, to, step),
            Stored::F16(rows) => widen(simd, rows.skip(keys.start), sizes, to, step),
            Stored::Q8_0(rows) => q8_0::decode(simd, rows.skip(keys.start), sizes, to, step),
        }
        Rows::new(to, step)
    }

    /// Writes the products of the first `rows` of `queries` with `keys`, in rows `step` apart.
    pub fn score<S: Simd>(
        self,
        simd: S,
        (queries, rows): (Rows<'_, f32>, usize),
        keys: Range<usize>,
        (scores, step): (&mut [f32], usize),
        scratch: &mut [f32],
    ) {
        let (a, columns, depth, ahead) = (queries, keys.len(), self.width, AHEAD);
        match self.rows {
            Stored::F32(b) => Dots { a, b: b.skip(keys.start), rows, columns, depth, ahead }
                .write(simd, scores, step),
            Stored::F16(b) => Dots { a, b: b.skip(keys.start), rows, columns, depth, ahead }
                .write(simd, scores, step),
            Stored::Q8_0(_) => {
                for (done, part) in parts(keys) {
                    let (columns, b) = (part.len(), self.decode(simd, part, scratch));
                    let dots = Dots { a, b, rows, columns, depth, ahead: 0 };
                    dots.write(simd, &mut scores[done..], step);
                }
            }
        }
    }

    /// Adds the rows of `keys`, times the first `rows` of `weights`, to rows that are `step` apart.
    pub fn mix<S: Simd>(
        self,
        simd: S,
        (weights, rows): (Rows<'_, f32>, usize),
        keys: Range<usize>,
        (sums, step): (&mut [f32], usize),
        scratch: &mut [f32],
    ) {
        let (a, depth, vectors) = (weights.matrix(), keys.len(), self.width.div_ceil(S::LANES));
        let (is_whole, accumulate, ahead) = (self.width.is_multiple_of(S::LANES), true, AHEAD);
        match self.rows {
            Stored::F32(b) if is_whole => {
                Product { a, b: b.skip(keys.start), rows, depth, vectors, accumulate, ahead }
                    .write(simd, sums, step)
            }
            Stored::F16(b) if is_whole => {
                Product { a, b: b.skip(keys.start), rows, depth, vectors, accumulate, ahead }
                    .write(simd, sums, step)
            }
            _ => {
                for (done, part) in parts(keys) {
                    let a = Rows::new(&weights.data[done..], weights.step).matrix();
                    let (depth, b) = (part.len(), self.decode(simd, part, scratch));
                    Product { a, b, rows, depth, vectors, accumulate, ahead }
                        .write(simd, sums, step);
                }
            }
        }
    }
}

/// The runs of `keys` that are decoded together, each after the number of keys before it.
fn parts(keys: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = keys;
    keys.step_by(DECODED_ROWS).map(move |at| (at - start, at..end.min(at + DECODED_ROWS)))
}
