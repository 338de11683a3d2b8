//! The float products that attention and matmul are made of, on one thread.

// Loops over registers index several arrays at once, and must unroll.
#![allow(clippy::needless_range_loop)]

use super::{Element, MAX_LANES, Simd, Stream, prefetch_far};

/// The vectors in a row of the widest tile. Panels are packed to this width.
pub(crate) const PANEL_VECTORS: usize = 3;

/// Element `(i, j)` is `data[i * row_step + j * column_step]`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, E> {
    pub data: &'a [E],
    pub row_step: usize,
    pub column_step: usize,
}

/// Element `(i, j)` is `data[i * step + j]`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, E> {
    pub data: &'a [E],
    pub step: usize,
}

impl<'a, E> Rows<'a, E> {
    pub fn new(data: &'a [E], step: usize) -> Self {
        Self { data, step }
    }

    pub fn skip(self, rows: usize) -> Self {
        Self { data: &self.data[rows * self.step..], ..self }
    }

    pub fn row(self, row: usize, len: usize) -> &'a [E] {
        &self.data[row * self.step..][..len]
    }

    pub fn matrix(self) -> Matrix<'a, E> {
        Matrix { data: self.data, row_step: self.step, column_step: 1 }
    }

    pub fn transposed(self) -> Matrix<'a, E> {
        Matrix { data: self.data, row_step: 1, column_step: self.step }
    }

    fn holds(self, rows: usize, len: usize) -> bool {
        (rows - 1) * self.step + len <= self.data.len()
    }
}

/// `a @ b`, where `a` is `[rows, depth]` and `b` is `[depth, vectors * LANES]`. No size is 0.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a, E> {
    pub a: Matrix<'a, f32>,
    pub b: Rows<'a, E>,
    pub rows: usize,
    pub depth: usize,
    pub vectors: usize,
    /// Whether to add to the output.
    pub accumulate: bool,
    /// How many rows of `b` to prefetch ahead, if it is 16-bit and so read in place.
    pub ahead: usize,
}

impl<E: Element> Product<'_, E> {
    /// Computes the product into rows of `out` that are `step` apart.
    pub fn write<S: Simd>(&self, simd: S, out: &mut [f32], step: usize) {
        let Self { a, b, rows, depth, vectors, .. } = *self;
        assert!((rows - 1) * a.row_step + (depth - 1) * a.column_step < a.data.len());
        assert!(b.holds(depth, vectors * S::LANES));
        assert!(Rows::new(out, step).holds(rows, vectors * S::LANES));
        let tall = S::ROOMY && size_of::<E>() == 4;
        let mut row = 0;
        while row < rows {
            let height = if tall && rows - row >= 8 { 8 } else { (rows - row).min(4) };
            let widest = if height <= 3 || S::ROOMY && height == 4 { 4 } else { PANEL_VECTORS };
            let mut vector = 0;
            while vector < vectors {
                // Two tiles of two vectors keep more sums in flight than three and one.
                let left = vectors - vector;
                let width = if left == 4 && widest == 3 { 2 } else { left.min(widest) };
                let tile = match (height, width) {
                    (8, 3) if tall => Self::tile::<S, 8, 3>,
                    (8, 2) if tall => Self::tile::<S, 8, 2>,
                    (8, 1) if tall => Self::tile::<S, 8, 1>,
                    (4, 4) if S::ROOMY => Self::tile::<S, 4, 4>,
                    (4, 3) => Self::tile::<S, 4, 3>,
                    (4, _) => [Self::tile::<S, 4, 1>, Self::tile::<S, 4, 2>][width - 1],
                    (3, 4) => Self::tile::<S, 3, 4>,
                    (3, 3) => Self::tile::<S, 3, 3>,
                    (3, _) => [Self::tile::<S, 3, 1>, Self::tile::<S, 3, 2>][width - 1],
                    (2, 4) => Self::tile::<S, 2, 4>,
                    (2, 3) => Self::tile::<S, 2, 3>,
                    (2, _) => [Self::tile::<S, 2, 1>, Self::tile::<S, 2, 2>][width - 1],
                    (_, 4) => Self::tile::<S, 1, 4>,
                    (_, 3) => Self::tile::<S, 1, 3>,
                    (_, _) => [Self::tile::<S, 1, 1>, Self::tile::<S, 1, 2>][width - 1],
                };
                // SAFETY: the tile lies inside the three extents that were checked above.
                unsafe { tile(self, simd, [row, vector * S::LANES], out.as_mut_ptr(), step) };
                vector += width;
            }
            row += height;
        }
    }

    /// `H` rows by `W` vectors of the product, summed in registers.
    unsafe fn tile<S: Simd, const H: usize, const W: usize>(
        &self,
        simd: S,
        [row, column]: [usize; 2],
        out: *mut f32,
        step: usize,
    ) {
        simd.run(
            #[inline(always)]
            // SAFETY: the caller vouches for the extents.
            move || unsafe {
                let Self { a, b, depth, accumulate, ahead, .. } = *self;
                let mut left = [a.data.as_ptr(); H];
                for i in 0..H {
                    left[i] = left[i].add((row + i) * a.row_step);
                }
                // The compiler would otherwise step from row to row in the loop, with an addition each.
                let (left, mut at) = (if H > 4 { std::hint::black_box(left) } else { left }, 0);
                let mut right = b.data.as_ptr().add(column);
                let mut sums = [[simd.zero(); W]; H];
                for _ in 0..depth {
                    let mut vectors = [simd.zero(); W];
                    for j in 0..W {
                        vectors[j] = E::load(simd, right.add(j * S::LANES));
                        if size_of::<E>() == 2 && (j * S::LANES).is_multiple_of(32) {
                            prefetch_far(right, 2 * (ahead * b.step + j * S::LANES));
                        }
                    }
                    for i in 0..H {
                        let factor = *left[i].add(at);
                        for j in 0..W {
                            sums[i][j] = simd.fma_scalar(factor, vectors[j], sums[i][j]);
                        }
                    }
                    (at, right) = (at + a.column_step, right.wrapping_add(b.step));
                }
                for i in 0..H {
                    for j in 0..W {
                        let to = out.add((row + i) * step + column + j * S::LANES);
                        let old = if accumulate { simd.load(to) } else { simd.zero() };
                        simd.store(to, simd.add(old, sums[i][j]));
                    }
                }
            },
        );
    }
}

/// `a @ b.T` for an `a` of few rows, where `a` is `[rows, depth]` and `b` is `[columns, depth]`.
#[derive(Clone, Copy)]
pub(crate) struct Dots<'a, E> {
    pub a: Rows<'a, f32>,
    pub b: Rows<'a, E>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How many rows of `b` to prefetch ahead.
    pub ahead: usize,
}

impl<E: Element> Dots<'_, E> {
    /// Computes the product into rows of `out` that are `step` apart.
    pub fn write<S: Simd>(&self, simd: S, out: &mut [f32], step: usize) {
        assert!(self.a.holds(self.rows, self.depth) && self.b.holds(self.columns, self.depth));
        let tallest = if S::ROOMY { 4 } else { 3 };
        let height = self.rows.div_ceil(self.rows.div_ceil(tallest));
        // With several passes, each takes few enough columns that the next finds them in cache.
        let width = if height == self.rows { self.columns } else { 4 };
        for column in (0..self.columns).step_by(width) {
            let (b, columns) = (self.b.skip(column), width.min(self.columns - column));
            for row in (0..self.rows).step_by(height) {
                let strip = match height.min(self.rows - row) {
                    4 if S::ROOMY => Self::strip::<S, 4>,
                    3 => Self::strip::<S, 3>,
                    2 => Self::strip::<S, 2>,
                    _ => Self::strip::<S, 1>,
                };
                let part = Self { a: self.a.skip(row), b, columns, ..*self };
                // SAFETY: the strip lies inside the extents that were checked above.
                unsafe { strip(&part, simd, &mut out[row * step + column..], step) };
            }
        }
    }

    /// The first `H` rows of the product, four columns at a time.
    unsafe fn strip<S: Simd, const H: usize>(&self, simd: S, out: &mut [f32], step: usize) {
        simd.run(
            #[inline(always)]
            // SAFETY: the caller vouches for the extents of `a` and `b`.
            move || unsafe {
                let Self { a, b, columns, depth, ahead, .. } = *self;
                let (left, whole) = (a.data.as_ptr(), depth - depth % S::LANES);
                let ahead = ahead * b.step * size_of::<E>();
                for column in (0..columns).step_by(4) {
                    let mut right = [b.data.as_ptr(); 4];
                    for j in 0..4 {
                        right[j] = right[j].add((column + j).min(columns - 1) * b.step);
                    }
                    let mut stream = Stream::after(right[0], 4 * b.step * size_of::<E>());
                    let mut sums = [[simd.zero(); 4]; H];
                    for vector in 0..depth / S::LANES {
                        let at = vector * S::LANES;
                        let mut factors = [simd.zero(); H];
                        for i in 0..H {
                            factors[i] = simd.load(left.add(i * a.step + at));
                        }
                        if b.step == depth {
                            stream.fetch(4 * S::LANES * size_of::<E>());
                        } else if (at * size_of::<E>()).is_multiple_of(64) {
                            for j in 0..4 {
                                prefetch_far(right[j].add(at), ahead);
                            }
                        }
                        for j in 0..4 {
                            let values = E::load(simd, right[j].add(at));
                            for i in 0..H {
                                sums[i][j] = simd.fma(factors[i], values, sums[i][j]);
                            }
                        }
                    }
                    let mut totals = [[0.0; 4]; H];
                    for i in 0..H {
                        totals[i] = simd.sums(sums[i]);
                    }
                    if whole == depth && column + 4 <= columns {
                        for i in 0..H {
                            out[i * step + column..][..4].copy_from_slice(&totals[i]);
                        }
                    } else {
                        self.finish_edge(&{ totals }, column, whole, out, step);
                    }
                }
            },
        );
    }

    /// Writes the `totals` of a tile that lacks columns, or the terms from `done` on.
    #[inline(never)]
    fn finish_edge(
        &self,
        totals: &[[f32; 4]],
        first: usize,
        done: usize,
        out: &mut [f32],
        step: usize,
    ) {
        for (row, totals) in totals.iter().enumerate() {
            for (column, total) in (first..self.columns).zip(totals) {
                let (a, b) = (self.a.row(row, self.depth), self.b.row(column, self.depth));
                let rest = a[done..].iter().zip(&b[done..]).map(|(&a, &b)| a * b.into());
                out[row * step + column] = total + rest.sum::<f32>();
            }
        }
    }
}

/// Copies `[rows, len]` elements to rows of floats that are `step` apart, padded with zeros to
/// whole vectors.
pub(crate) fn widen<S: Simd, E: Element>(
    simd: S,
    from: Rows<'_, E>,
    [rows, len]: [usize; 2],
    to: &mut [f32],
    step: usize,
) {
    simd.run(
        #[inline(always)]
        move || {
            for row in 0..rows {
                let mut from = from.row(row, len).chunks_exact(S::LANES);
                let mut to = to[row * step..].chunks_exact_mut(S::LANES);
                for (from, to) in from.by_ref().zip(to.by_ref()) {
                    simd.write(to, load_some(simd, from));
                }
                if !len.is_multiple_of(S::LANES) {
                    let last = to.next().expect("room for whole vectors");
                    simd.write(last, load_some(simd, from.remainder()));
                }
            }
        },
    );
}

/// Writes element `j` of `row(i)` to `to[j * step + i]`, for `[rows, len]` elements. The results
/// are padded to whole vectors with copies of the last row.
#[inline(always)]
pub(crate) fn transpose<'a, S: Simd, E: Element>(
    simd: S,
    row: impl Fn(usize) -> &'a [E],
    [rows, len]: [usize; 2],
    to: &mut [f32],
    step: usize,
) {
    assert!(Rows::new(to, step).holds(len, rows.next_multiple_of(S::LANES)));
    simd.run(
        #[inline(always)]
        move || {
            for first in (0..rows).step_by(S::LANES) {
                let mut starts = [std::ptr::null(); MAX_LANES];
                for i in 0..S::LANES {
                    starts[i] = row((first + i).min(rows - 1))[..len].as_ptr();
                }
                // The last square overlaps the one before, so that it too is whole.
                let Some(last) = len.checked_sub(S::LANES) else {
                    for (j, i) in (0..len).flat_map(|j| (0..S::LANES).map(move |i| (j, i))) {
                        // SAFETY: each row has `len` elements.
                        to[j * step + first + i] = unsafe { *starts[i].add(j) }.into();
                    }
                    continue;
                };
                for at in (0..len).step_by(S::LANES).map(|at| at.min(last)) {
                    let mut square = [simd.zero(); MAX_LANES];
                    for i in 0..S::LANES {
                        // SAFETY: each row has `len` elements, and `at + LANES <= len`.
                        square[i] = unsafe { E::load(simd, starts[i].add(at)) };
                    }
                    simd.transpose(&mut square);
                    for j in 0..S::LANES {
                        // SAFETY: the extent of `to` was checked above.
                        unsafe {
                            simd.store(to.as_mut_ptr().add((at + j) * step + first), square[j])
                        };
                    }
                }
            }
        },
    );
}

/// The first `LANES` elements of `from`, or all of them and then zeros.
#[inline(always)]
pub(crate) fn load_some<S: Simd, E: Element>(simd: S, from: &[E]) -> S::F {
    let mut padded = [E::zeroed(); MAX_LANES];
    let whole = if from.len() >= S::LANES {
        from
    } else {
        padded[..from.len()].copy_from_slice(from);
        &padded
    };
    // SAFETY: `whole` has at least `LANES` elements.
    unsafe { E::load(simd, whole.as_ptr()) }
}
