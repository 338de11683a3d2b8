//! Ops that pick or rearrange elements without computing anything.

use super::args::checked_sizes;
use super::{Int, Shape, Tensor, must, wrap};
use crate::layout::{Dims, Layout, checked_numel};
use crate::{Error, Result, fallible};

impl Tensor {
    /// The same elements in the same order with another shape, in which one size may be `-1`.
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Self {
        must(self.try_reshape(shape))
    }

    /// [`reshape`](Self::reshape), with an error in place of the panic.
    #[track_caller]
    pub fn try_reshape(&self, shape: impl Shape) -> Result<Self> {
        let shape = shape.ints();
        match infer_sizes(&shape, self.numel()) {
            Some(sizes) => Ok(self.reshaped(&sizes)),
            None => Err(Error::Shape(format!(
                "reshape: shape {:?} cannot become {shape:?}",
                self.sizes()
            ))),
        }
    }

    /// The same as [`reshape`](Self::reshape): tensors are immutable, so a copy cannot be told.
    #[track_caller]
    pub fn view(&self, shape: impl Shape) -> Self {
        self.reshape(shape)
    }

    /// Reshapes to the shape of `other`.
    #[track_caller]
    pub fn view_as(&self, other: &Self) -> Self {
        self.reshape(other.sizes())
    }

    /// `sizes` must hold as many elements.
    #[track_caller]
    pub(super) fn reshaped(&self, sizes: &[usize]) -> Self {
        match self.layout().reshape(sizes) {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous().reshaped(sizes),
        }
    }

    /// All elements as a vector.
    #[track_caller]
    pub(super) fn flat(&self) -> Self {
        self.reshaped(&[self.numel()])
    }

    /// Splits `dim` into dimensions of the given sizes, of which one may be `-1`.
    #[track_caller]
    pub fn unflatten(&self, dim: impl Int, sizes: impl Shape) -> Self {
        let (axis, own, sizes) =
            (self.existing_axis("unflatten", dim.int()), self.sizes(), sizes.ints());
        match infer_sizes(&sizes, own[axis]).filter(|parts| !parts.is_empty()) {
            Some(parts) => self.reshaped(&[&own[..axis], &parts, &own[axis + 1..]].concat()),
            None => panic!("unflatten: dimension {axis} of {own:?} cannot become {sizes:?}"),
        }
    }

    /// Merges the dimensions from `start` to `end`, both included. `flatten(0, -1)` merges all.
    #[track_caller]
    pub fn flatten(&self, start: impl Int, end: impl Int) -> Self {
        let (first, last) = (self.axis("flatten", start.int()), self.axis("flatten", end.int()));
        assert!(
            first <= last,
            "flatten: dimension {first} comes after {last} in shape {:?}",
            self.sizes()
        );
        let sizes = self.at_least_1d().layout().sizes.clone();
        self.reshaped(
            &[&sizes[..first], &[sizes[first..=last].iter().product()], &sizes[last + 1..]]
                .concat(),
        )
    }

    /// Removes those of the given dimensions that have size 1. `squeeze(..)` looks at all.
    #[track_caller]
    pub fn squeeze(&self, dims: impl super::Axes) -> Self {
        if dims.is_empty_list() {
            return self.clone();
        }
        let chosen = self.axis_flags("squeeze", &dims.axes().0);
        let removed = (0..self.dim()).rev().filter(|&dim| chosen[dim] && self.sizes()[dim] == 1);
        self.with_layout(removed.fold(self.layout().clone(), |layout, dim| layout.select(dim, 0)))
    }

    /// Inserts a dimension of size 1, so that it is at `dim` in the result.
    #[track_caller]
    pub fn unsqueeze(&self, dim: impl Int) -> Self {
        let at = wrap(dim.int(), self.dim() + 1)
            .ok_or_else(|| self.no_such_axis("unsqueeze", dim.int()));
        self.with_layout(self.layout().insert(must(at), 1))
    }

    pub(super) fn at_least_1d(&self) -> Self {
        if self.dim() == 0 { self.with_layout(self.layout().insert(0, 1)) } else { self.clone() }
    }

    /// Swaps two dimensions.
    #[track_caller]
    pub fn transpose(&self, dim0: impl Int, dim1: impl Int) -> Self {
        let (a, b) = (self.axis("transpose", dim0.int()), self.axis("transpose", dim1.int()));
        if a == b { self.clone() } else { self.with_layout(self.layout().transpose(a, b)) }
    }

    /// Transposes a matrix, and leaves a vector or a scalar as it is.
    #[track_caller]
    pub fn t(&self) -> Self {
        assert!(
            self.dim() <= 2,
            "t: expected at most 2 dimensions, but the shape is {:?}",
            self.sizes()
        );
        self.transpose(0, -1)
    }

    /// Reorders the dimensions: dimension `i` of the result is `dims[i]` of `self`.
    #[track_caller]
    pub fn permute(&self, dims: impl Shape) -> Self {
        self.permuted(&dims.ints())
    }

    #[track_caller]
    fn permuted(&self, dims: &[i64]) -> Self {
        let order: Dims = dims.iter().filter_map(|&dim| wrap(dim, self.dim())).collect();
        let is_complete =
            dims.len() == self.dim() && (0..self.dim()).all(|dim| order.contains(&dim));
        assert!(
            is_complete,
            "permute: {dims:?} is not an order of the dimensions of {:?}",
            self.sizes()
        );
        self.with_layout(self.layout().permute(&order))
    }

    /// Moves each of the `source` dimensions to its `destination`. The others keep their order.
    #[track_caller]
    pub fn movedim(&self, source: impl Shape, destination: impl Shape) -> Self {
        self.moved(&source.ints(), &destination.ints())
    }

    #[track_caller]
    fn moved(&self, source: &[i64], destination: &[i64]) -> Self {
        let fits = source.len() == destination.len();
        assert!(fits, "movedim: {source:?} does not pair with {destination:?}");
        if source.is_empty() {
            return self.clone();
        }
        let (left, taken) =
            (self.axis_flags("movedim", source), self.axis_flags("movedim", destination));
        let mut order = Dims::from_elem(0, self.dim().max(1));
        for (&from, &to) in source.iter().zip(destination) {
            order[self.axis("movedim", to)] = self.axis("movedim", from);
        }
        let others = (0..self.dim()).filter(|&from| !left[from]);
        (0..self.dim())
            .filter(|&to| !taken[to])
            .zip(others)
            .for_each(|(to, from)| order[to] = from);
        self.with_layout(self.layout().permute(&order[..self.dim()]))
    }

    /// `length` elements of `dim` from `start`, which counts from the end if it is negative.
    #[track_caller]
    pub fn narrow(&self, dim: impl Int, start: impl Int, length: impl Int) -> Self {
        must(self.try_narrow(dim, start, length))
    }

    /// [`narrow`](Self::narrow), with an error in place of the panic.
    pub fn try_narrow(&self, dim: impl Int, start: impl Int, length: impl Int) -> Result<Self> {
        self.narrowed(dim.int(), start.int(), length.int())
    }

    fn narrowed(&self, dim: i64, start: i64, length: i64) -> Result<Self> {
        let axis = wrap(dim, self.dim()).ok_or_else(|| self.no_such_axis("narrow", dim))?;
        let size = self.sizes()[axis] as i64;
        let first = if start < 0 { start + size } else { start };
        if first < 0 || length < 0 || length > size - first {
            let sizes = self.sizes();
            let reason = format!(
                "narrow: {length} elements from {start} do not fit dimension {dim} of {sizes:?}"
            );
            return Err(Error::Shape(reason));
        }
        Ok(self.sliced(axis, first as usize, length as usize))
    }

    pub(super) fn sliced(&self, dim: usize, start: usize, length: usize) -> Self {
        self.with_layout(self.layout().slice(dim, start, length, 1))
    }

    /// The slice at `index` of `dim`, without that dimension.
    #[track_caller]
    pub fn select(&self, dim: impl Int, index: impl Int) -> Self {
        let (axis, index) = (self.existing_axis("select", dim.int()), index.int());
        match wrap(index, self.sizes()[axis]) {
            Some(at) => self.with_layout(self.layout().select(axis, at)),
            None => panic!(
                "select: index {index} is out of range for dimension {axis} of {:?}",
                self.sizes()
            ),
        }
    }

    /// Every slice of `dim`, without that dimension.
    #[track_caller]
    pub fn unbind(&self, dim: impl Int) -> Vec<Self> {
        let axis = self.existing_axis("unbind", dim.int());
        let slice = |at| self.with_layout(self.layout().select(axis, at));
        must(fallible::collect((0..self.sizes()[axis]).map(slice)))
    }

    /// At most `chunks` pieces along `dim`, of equal size but for a smaller last one.
    #[track_caller]
    pub fn chunk(&self, chunks: impl Int, dim: impl Int) -> Vec<Self> {
        let (chunks, size) = (chunks.int(), self.sizes()[self.existing_axis("chunk", dim.int())]);
        assert!(chunks > 0, "chunk: cannot make {chunks} chunks of shape {:?}", self.sizes());
        match size {
            0 => must(fallible::collect(std::iter::repeat_n(self.clone(), chunks as usize))),
            _ => self.split(size.div_ceil(chunks as usize), dim),
        }
    }

    /// Pieces of `size` elements along `dim`. The last may be smaller.
    #[track_caller]
    pub fn split(&self, size: impl Int, dim: impl Int) -> Vec<Self> {
        let (size, axis) = (size.int(), self.existing_axis("split", dim.int()));
        let total = self.sizes()[axis];
        assert!(
            size > 0 || size == 0 && total == 0,
            "split: cannot cut {:?} into pieces of {size}",
            self.sizes()
        );
        let starts = (0..total.max(1)).step_by(size.max(1) as usize);
        let piece = |start| self.sliced(axis, start, (total - start).min(size as usize));
        must(fallible::collect(starts.map(piece)))
    }

    /// Pieces of the given sizes along `dim`, which they must cover.
    #[track_caller]
    pub fn split_with_sizes(&self, sizes: impl Shape, dim: impl Int) -> Vec<Self> {
        let (sizes, axis) = (sizes.ints(), self.existing_axis("split_with_sizes", dim.int()));
        let total =
            sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size.try_into().ok()?));
        assert!(
            total == Some(self.sizes()[axis]),
            "split_with_sizes: {sizes:?} does not add up to dimension {axis} of {:?}",
            self.sizes()
        );
        let mut end = 0;
        let piece = |&size: &i64| {
            end += size as usize;
            self.sliced(axis, end - size as usize, size as usize)
        };
        sizes.iter().map(piece).collect()
    }

    /// Repeats dimensions of size 1, and adds leading ones, without copying. `-1` keeps a size.
    #[track_caller]
    pub fn expand(&self, shape: impl Shape) -> Self {
        self.expanded(&shape.ints())
    }

    /// Expands to the shape of `other`.
    #[track_caller]
    pub fn expand_as(&self, other: &Self) -> Self {
        self.expand(other.sizes())
    }

    /// Another name for [`expand`](Self::expand), as in PyTorch.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Self {
        self.expand(shape)
    }

    #[track_caller]
    fn expanded(&self, shape: &[i64]) -> Self {
        let mut wanted = shape.to_vec();
        for (size, &own) in wanted.iter_mut().rev().zip(self.sizes().iter().rev()) {
            *size = if *size == -1 { own as i64 } else { *size };
        }
        match self.layout().broadcast(&must(checked_sizes("expand", &wanted))) {
            Some(layout) => self.with_layout(layout),
            None => panic!("expand: shape {:?} cannot expand to {shape:?}", self.sizes()),
        }
    }

    /// `sizes` must be ones that `self` broadcasts to.
    #[track_caller]
    pub(super) fn broadcast(&self, sizes: &[usize]) -> Self {
        must(super::numel_within_limit(sizes));
        self.with_layout(self.layout().broadcast(sizes).expect("the sizes were checked"))
    }

    /// Tiles the tensor `repeats[i]` times along dimension `i`, adding leading ones as needed.
    #[track_caller]
    pub fn repeat(&self, repeats: impl Shape) -> Self {
        self.tiled(&must(checked_sizes("repeat", &repeats.ints())))
    }

    /// [`repeat`](Self::repeat), where a list that is too short is for the last dimensions.
    #[track_caller]
    pub fn tile(&self, repeats: impl Shape) -> Self {
        let mut repeats = must(checked_sizes("tile", &repeats.ints()));
        repeats.insert_many(0, (repeats.len()..self.dim()).map(|_| 1));
        self.tiled(&repeats)
    }

    /// Tiles the tensor to the shape of `other`, each of whose sizes must be a multiple.
    #[track_caller]
    pub fn repeat_like(&self, other: &Self) -> Self {
        let mut repeats = Dims::from_slice(other.sizes());
        let mut fits = other.dim() >= self.dim();
        for (repeat, &own) in repeats.iter_mut().rev().zip(self.sizes().iter().rev()) {
            fits &= repeat.is_multiple_of(own);
            *repeat /= own.max(1);
        }
        assert!(fits, "repeat_like: shape {:?} does not tile {:?}", self.sizes(), other.sizes());
        self.tiled(&repeats)
    }

    #[track_caller]
    fn tiled(&self, repeats: &[usize]) -> Self {
        assert!(
            repeats.len() >= self.dim(),
            "repeat: {repeats:?} is too short for shape {:?}",
            self.sizes()
        );
        let own: Layout = (self.dim()..repeats.len())
            .fold(self.layout().clone(), |layout, _| layout.insert(0, 1));
        let sizes: Dims = own
            .sizes
            .iter()
            .zip(repeats)
            .map(|(size, &count)| size.saturating_mul(count))
            .collect();
        must(super::numel_within_limit(&sizes));
        let tiles = repeats
            .iter()
            .enumerate()
            .rev()
            .fold(own, |layout, (dim, &count)| layout.insert(dim, count));
        self.with_layout(tiles).reshaped(&sizes)
    }

    /// For each dimension, whether `dims` names it. An empty list names all.
    #[track_caller]
    pub(super) fn axis_flags(&self, op: &str, dims: &[i64]) -> Vec<bool> {
        assert!(self.dim() <= 64, "{op}: as in PyTorch, it takes at most 64 dimensions");
        let mut flags = vec![dims.is_empty(); self.dim().max(1)];
        for &dim in dims {
            let was_named = std::mem::replace(&mut flags[self.axis(op, dim)], true);
            assert!(!was_named, "{op}: {dims:?} names a dimension of {:?} twice", self.sizes());
        }
        flags.truncate(self.dim());
        flags
    }
}

/// `shape` with its `-1` filled in, if it can hold `numel` elements in just one way.
pub(super) fn infer_sizes(shape: &[i64], numel: usize) -> Option<Dims> {
    let open = shape.iter().position(|&size| size == -1);
    let size = |(dim, &size): (usize, &i64)| {
        if Some(dim) == open { Some(1) } else { size.try_into().ok() }
    };
    let mut sizes: Dims = shape.iter().enumerate().map(size).collect::<Option<_>>()?;
    if let Some(dim) = open {
        sizes[dim] = numel.checked_div(checked_numel(&sizes)?)?;
    }
    (checked_numel(&sizes)? == numel).then_some(sizes)
}
