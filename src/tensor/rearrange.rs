//! Ops that move elements about: reversing, rotating, padding, triangles and diagonals.

use super::args::{Ints, Number};
use super::{Int, PaddingMode, Scalar, Shape, Tensor, must, numel_within_limit};
use crate::layout::Dims;

impl Tensor {
    /// Reverses each of `dims`.
    #[track_caller]
    pub fn flip(&self, dims: impl Shape) -> Self {
        let (dims, mut x) = (dims.ints(), self.clone());
        if !dims.is_empty() {
            let flags = self.axis_flags("flip", &dims);
            for axis in (0..self.dim()).filter(|&axis| flags[axis] && self.sizes()[axis] > 1) {
                x = x.index_select(axis, &self.context.arange((self.sizes()[axis] - 1, -1, -1)));
            }
        }
        x
    }

    /// Moves the elements of each of `dims` forward by its shift, wrapping around at the end.
    ///
    /// With `()` for `dims`, one shift moves all elements in row-major order.
    #[track_caller]
    pub fn roll(&self, shifts: impl Shape, dims: impl Shape) -> Self {
        self.rolled(&shifts.ints(), &dims.ints())
    }

    #[track_caller]
    fn rolled(&self, shifts: &[i64], dims: &[i64]) -> Self {
        if dims.is_empty() && shifts.len() == 1 {
            return self.flat().rolled(shifts, &[0]).reshaped(self.sizes());
        }
        let fits = shifts.len() == dims.len() && !dims.is_empty();
        assert!(fits, "roll: shifts {shifts:?} do not pair with dimensions {dims:?}");
        if self.numel() == 0 {
            return self.clone();
        }
        let mut x = self.clone();
        for (&shift, &dim) in shifts.iter().zip(dims) {
            let axis = self.existing_axis("roll", dim);
            let size = self.sizes()[axis];
            let moved = shift.rem_euclid(size as i64) as usize;
            let parts = [x.sliced(axis, size - moved, moved), x.sliced(axis, 0, size - moved)];
            x = Self::cat(&parts, axis);
        }
        x
    }

    /// Repeats each slice of `dim` `count` times in a row.
    #[track_caller]
    pub fn repeat_interleave(&self, count: impl Int, dim: impl Int) -> Self {
        let (count, axis) = (count.int(), self.existing_axis("repeat_interleave", dim.int()));
        assert!(count >= 0, "repeat_interleave: cannot repeat a slice {count} times");
        let repeated = self.layout().insert(axis + 1, count as usize);
        must(numel_within_limit(&repeated.sizes));
        self.with_layout(repeated).flatten(axis, axis + 1)
    }

    /// `F.pad` with a constant. `amounts` are pairs of before and after, from the **last**
    /// dimension to earlier ones. A negative amount crops.
    ///
    /// ```
    /// let x = ggml_torch::Context::cpu()?.arange(1..4);
    /// assert_eq!(x.pad((2, -1), 0).to_vec::<i64>()?, [0, 0, 1, 2]);
    /// assert_eq!(x.pad_reflect((2, 1)).to_vec::<i64>()?, [3, 2, 1, 2, 3, 2]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(&self, amounts: impl Shape, value: impl Scalar) -> Self {
        let mut x = self.unquantized();
        for (axis, amounts) in self.paddings("pad", &amounts.ints()) {
            x = x.padded(axis, amounts, value.number());
        }
        x
    }

    #[track_caller]
    pub(super) fn padded(&self, axis: usize, amounts: [i64; 2], value: Number) -> Self {
        let [front, back] = amounts.map(|amount| amount.min(0).unsigned_abs() as usize);
        let Some(kept) = self.sizes()[axis].checked_sub(front.saturating_add(back)) else {
            panic!("pad: {amounts:?} crops more than dimension {axis} of {:?}", self.sizes());
        };
        let (value, mut sizes) =
            (self.context.scalar(value, self.dtype()), Dims::from_slice(self.sizes()));
        sizes[axis] = amounts[0].max(0) as usize;
        let before = value.broadcast(&sizes);
        sizes[axis] = amounts[1].max(0) as usize;
        Self::cat(&[before, self.sliced(axis, front, kept), value.broadcast(&sizes)], axis)
    }

    /// [`pad`](Self::pad) with `mode="reflect"`: mirrors about the first and last elements.
    #[track_caller]
    pub fn pad_reflect(&self, amounts: impl Shape) -> Self {
        let mut x = self.clone();
        for (axis, [before, after]) in self.paddings("pad_reflect", &amounts.ints()) {
            let last = self.sizes()[axis] as i64 - 1;
            assert!(
                before.max(after) <= last && before.saturating_add(after) >= -last,
                "pad_reflect: ({before}, {after}) does not fit dimension {axis} of {:?}",
                self.sizes()
            );
            let distance = self.context.arange(-before..last + after + 1).abs();
            x = x.index_select(axis, &distance.minimum(&(2 * last - &distance)));
        }
        x
    }

    /// [`pad`](Self::pad) with `mode="replicate"`: repeats the first and last elements.
    ///
    /// ```
    /// let x = ggml_torch::Context::cpu()?.arange(1..4);
    /// assert_eq!(x.pad_replicate((2, 1)).to_vec::<i64>()?, [1, 1, 1, 2, 3, 3]);
    /// assert_eq!(x.pad_circular((2, 1)).to_vec::<i64>()?, [2, 3, 1, 2, 3, 1]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn pad_replicate(&self, amounts: impl Shape) -> Self {
        let mut x = self.clone();
        for (axis, [before, after]) in self.paddings("pad_replicate", &amounts.ints()) {
            let size = self.sizes()[axis] as i64;
            let (start, end) = (before.saturating_neg(), size.saturating_add(after));
            assert!(
                size > 0 && start < end,
                "pad_replicate: ({before}, {after}) does not fit dimension {axis} of {:?}",
                self.sizes()
            );
            x = x.index_select(axis, &self.context.arange(start..end).clamp(0, size - 1));
        }
        x
    }

    /// [`pad`](Self::pad) with `mode="circular"`: wraps around, at most once, after any cropping.
    #[track_caller]
    pub fn pad_circular(&self, amounts: impl Shape) -> Self {
        let mut x = self.unquantized();
        for (axis, amounts) in self.paddings("pad_circular", &amounts.ints()) {
            let kept = x.padded(axis, amounts.map(|amount| amount.min(0)), Number::Int(0));
            let [before, after] = amounts.map(|amount| amount.max(0) as usize);
            let size = kept.sizes()[axis];
            assert!(
                before.max(after) <= size,
                "pad_circular: {amounts:?} wraps around dimension {axis} of {:?} more than once",
                self.sizes()
            );
            let (tail, head) =
                (kept.sliced(axis, size - before, before), kept.sliced(axis, 0, after));
            x = Self::cat(&[tail, kept, head], axis);
        }
        x
    }

    #[track_caller]
    pub(super) fn pad_as(&self, mode: PaddingMode, amounts: &[usize]) -> Self {
        match mode {
            PaddingMode::Zeros => self.pad(amounts, 0),
            PaddingMode::Reflect => self.pad_reflect(amounts),
            PaddingMode::Replicate => self.pad_replicate(amounts),
            PaddingMode::Circular => self.pad_circular(amounts),
        }
    }

    /// Each dimension that `amounts` changes, with its pair.
    #[track_caller]
    fn paddings(&self, op: &str, amounts: &Ints) -> Vec<(usize, [i64; 2])> {
        let (pairs, odd) = amounts.as_chunks();
        assert!(
            odd.is_empty() && pairs.len() <= self.dim(),
            "{op}: {amounts:?} are not pairs for the last dimensions of {:?}",
            self.sizes()
        );
        (0..self.dim())
            .rev()
            .zip(pairs.iter().copied())
            .filter(|(_, pair)| *pair != [0; 2])
            .collect()
    }

    /// Zeros above the given diagonal of each matrix. 0 is the main one, and 1 the next above.
    #[track_caller]
    pub fn tril(&self, diagonal: impl Int) -> Self {
        self.masked_fill(&self.above_diagonal("tril", diagonal.int()), 0)
    }

    /// Zeros below the given diagonal of each matrix. 0 is the main one, and 1 the next above.
    #[track_caller]
    pub fn triu(&self, diagonal: impl Int) -> Self {
        self.masked_fill(&!self.above_diagonal("triu", diagonal.int().saturating_sub(1)), 0)
    }

    /// The given diagonal of a matrix, or the square matrix that has a vector on that diagonal.
    #[track_caller]
    pub fn diag(&self, diagonal: impl Int) -> Self {
        let offset = diagonal.int().unsigned_abs() as usize;
        let [row, column] = if diagonal.int() < 0 { [offset, 0] } else { [0, offset] };
        match *self.sizes() {
            [_, _] => self.diagonal(diagonal, 0, 1),
            [len] => {
                let (x, size) = (self.unquantized(), len.saturating_add(offset));
                let zeros = self.context.zeros_of(x.dtype(), &[size, size]).flat();
                let places = self.context.arange(len) * (size + 1) + (row * size + column);
                zeros.put("diag", 0, &places, &x, false).reshaped(&[size, size])
            }
            _ => panic!("diag: shape {:?} is neither a vector nor a matrix", self.sizes()),
        }
    }

    /// The diagonals of the matrices in `dim1` and `dim2`, as a new last dimension in place of those.
    ///
    /// An `offset` of 0 is the main diagonal, and 1 the next above.
    #[track_caller]
    pub fn diagonal(&self, offset: impl Int, dim1: impl Int, dim2: impl Int) -> Self {
        let (down, across) = (self.axis("diagonal", dim1.int()), self.axis("diagonal", dim2.int()));
        assert!(down != across, "diagonal: both dimensions are {down} of {:?}", self.sizes());
        let (rows, columns) = (self.sizes()[down], self.sizes()[across]);
        let [row, column] =
            [offset.int().min(0), offset.int().max(0)].map(|skip| skip.unsigned_abs() as usize);
        let len = rows.saturating_sub(row).min(columns.saturating_sub(column));
        let square = self.sliced(down, row.min(rows), len).sliced(across, column.min(columns), len);
        square.movedim((down, across), (-2, -1)).main_diagonal(self.dim() - 2, self.dim() - 1)
    }

    /// The view in which `kept` runs along both of two dimensions of equal size.
    pub(super) fn main_diagonal(&self, kept: usize, removed: usize) -> Self {
        let mut layout = self.layout().clone();
        layout.strides[kept] += layout.strides[removed];
        self.with_layout(layout.select(removed, 0))
    }
}
