//! Python's `x[..]`: reading and assigning by numbers, slices, index tensors and masks.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};
use std::sync::Arc;

use super::args::Value;
use super::promote::common_sizes;
use super::{Int, Tensor, TensorOrScalar, must};
use crate::DType;
use crate::layout::Dims;

/// Lists the [`Indexer`]s of [`Tensor::index`] and [`Tensor::index_put`].
///
/// | Python | Here |
/// |---|---|
/// | `x[0, -1]` | `x.index(s![0, -1])` |
/// | `x[:, 1:-1]` | `x.index(s![.., 1..-1])` |
/// | `x[1::2]` | `x.index(s![1..;2])` |
/// | `x[..., None]` | `x.index(s![..., None])` |
/// | `x[ids, [0, 2]]` | `x.index(s![&ids, [0, 2]])` |
/// | `x[mask]` | `x.index(s![&mask])` |
#[macro_export]
macro_rules! s {
    (@[$($done:expr,)*]) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let indexers: [$crate::Indexer; _] = [$($done),*];
        indexers
    }};
    (@[$($done:expr,)*] ... $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::Indexer::ELLIPSIS,] $($($rest)*)?)
    };
    (@[$($done:expr,)*] None $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::Indexer::NEW_AXIS,] $($($rest)*)?)
    };
    (@[$($done:expr,)*] $item:expr $(; $step:expr)? $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::Indexer::from($item)$(.step($step))?,] $($($rest)*)?)
    };
    (@$($unknown:tt)*) => {
        compile_error!("expected numbers, ranges, `range;step`, `None`, `...`, lists or tensors")
    };
    ($($items:tt)*) => {
        $crate::s!(@[] $($items)*)
    };
}

/// One entry between the brackets of Python's `x[..]`. The macro [`s!`](crate::s) makes them.
///
/// To build a list at run time, convert an [`Int`], a range, a list of them or a tensor with `into`.
#[derive(Clone, Debug)]
pub struct Indexer(Entry);

#[derive(Clone, Debug)]
enum Entry {
    At(i64),
    Slice { start: i64, end: i64, step: usize },
    NewAxis,
    Ellipsis,
    List(Vec<i64>),
    Tensor(Tensor),
}

impl Indexer {
    /// Python's `None`: a new dimension of size 1.
    pub const NEW_AXIS: Self = Self(Entry::NewAxis);
    /// Python's `...`: all the dimensions that the other entries leave.
    pub const ELLIPSIS: Self = Self(Entry::Ellipsis);

    /// Takes every `step`-th element of a range. As in PyTorch, the step must be positive.
    #[track_caller]
    #[must_use]
    pub fn step(self, step: impl Int) -> Self {
        let step = step.int();
        assert!(step > 0, "index: the step is {step}, but must be positive; use flip to reverse");
        match self.0 {
            Entry::Slice { start, end, .. } => {
                Self(Entry::Slice { start, end, step: step as usize })
            }
            _ => panic!("index: only a range can have a step"),
        }
    }

    fn slice(start: i64, end: i64) -> Self {
        Self(Entry::Slice { start, end, step: 1 })
    }

    /// How many dimensions of the tensor it stands for.
    fn span(&self) -> usize {
        match &self.0 {
            Entry::NewAxis | Entry::Ellipsis => 0,
            Entry::Tensor(mask) if mask.dtype() == DType::Bool => mask.dim(),
            _ => 1,
        }
    }
}

macro_rules! conversions {
    ($([$($generics:tt)*] $from:ty => |$value:pat_param| $indexer:expr;)*) => {$(
        impl<$($generics)*> From<$from> for Indexer {
            fn from($value: $from) -> Self {
                $indexer
            }
        }
    )*};
}

conversions! {
    [I: Int] I => |at| Self(Entry::At(at.int()));
    [] RangeFull => |_| Self::slice(0, i64::MAX);
    [I: Int] Range<I> => |range| Self::slice(range.start.int(), range.end.int());
    [I: Int] RangeFrom<I> => |range| Self::slice(range.start.int(), i64::MAX);
    [I: Int] RangeTo<I> => |range| Self::slice(0, range.end.int());
    [I: Int] &[I] => |list| Self(Entry::List(list.iter().map(|at| at.int()).collect()));
    [I: Int] Vec<I> => |list| list[..].into();
    [I: Int, const N: usize] [I; N] => |list| list[..].into();
    [] Tensor => |tensor| Self(Entry::Tensor(tensor));
    [] &Tensor => |tensor| tensor.clone().into();
}

/// A dimension of a view, with the integer tensor that chooses from it.
type Choice = (usize, Tensor);

/// The view that numbers and ranges give, and what is left for tensors to choose from it.
struct Subscript {
    view: Tensor,
    choices: Vec<Choice>,
    /// Tensors of rank 0, for the last dimensions of the view. PyTorch takes them as numbers, which
    /// do not join the other tensors.
    picks: Vec<Tensor>,
}

impl Tensor {
    /// Python's `self[..]`, with PyTorch's rules. See [`s!`](crate::s) for the spelling.
    ///
    /// Numbers and ranges give a view. An index tensor with a value out of range fails the
    /// evaluation. A Bool mask is **evaluated at this call**, since the shape depends on it, and a
    /// failure of that panics.
    ///
    /// ```
    /// use ggml_torch::{Context, s};
    ///
    /// let x = Context::cpu()?.arange(12).reshape((3, 4));
    /// assert_eq!(x.index(s![-1, 1..;2]).to_vec::<i64>()?, [9, 11]);
    /// assert_eq!(x.index(s![..., None, ..-1]).sizes(), [3, 1, 3]);
    /// assert_eq!(x.index(s![[0, 2], [1, -1]]).to_vec::<i64>()?, [1, 11]);
    /// assert_eq!(x.index(s![x.gt(9)]).to_vec::<i64>()?, [10, 11]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn index(&self, indexers: impl AsRef<[Indexer]>) -> Self {
        let Subscript { mut view, choices, picks } = self.subscript(indexers.as_ref());
        for pick in picks.into_iter().rev() {
            view = view.chosen(&[(view.dim() - 1, pick)]);
        }
        view.chosen(&choices)
    }

    /// A copy after Python's `self[..] = value`. Of repeated indices the last wins.
    ///
    /// ```
    /// use ggml_torch::{Context, s};
    ///
    /// let x = Context::cpu()?.arange(6).index_put(s![1..;4], 9);
    /// assert_eq!(x.to_vec::<i64>()?, [0, 9, 2, 3, 4, 9]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn index_put(&self, indexers: impl AsRef<[Indexer]>, value: impl TensorOrScalar) -> Self {
        self.assigned(indexers.as_ref(), value.value())
    }

    #[track_caller]
    fn assigned(&self, indexers: &[Indexer], value: Value) -> Self {
        let x = self.unquantized();
        let places = self.numbers_of(indexers);
        let mut value = value.conform(x.dtype(), value.sizes(), self);
        while value.dim() > places.dim() && value.sizes()[0] == 1 {
            value = value.select(0, 0);
        }
        assert!(
            value.layout().broadcast(places.sizes()).is_some(),
            "index_put: a value of shape {:?} does not broadcast to the chosen {:?}",
            value.sizes(),
            places.sizes()
        );
        if Arc::ptr_eq(&value.view.node, &x.view.node) {
            // Read during the write, it would force a copy of all of `x`.
            value = value.deep_clone();
        }
        let values = value.broadcast(places.sizes()).flat();
        x.flat().put("index_put", 0, &places.flat(), &values, false).reshaped(self.sizes())
    }

    #[track_caller]
    fn subscript(&self, indexers: &[Indexer]) -> Subscript {
        let named: usize = indexers.iter().map(Indexer::span).sum();
        assert!(named <= self.dim(), "index: {named} indices for shape {:?}", self.sizes());
        let ellipses = indexers.iter().filter(|indexer| matches!(indexer.0, Entry::Ellipsis));
        assert!(ellipses.count() <= 1, "index: `...` can stand only once");
        let (mut view, mut choices, mut dim) = (self.clone(), Vec::new(), 0);
        let mut picks = Vec::new();
        for Indexer(entry) in indexers {
            match entry {
                Entry::At(at) => view = view.select(dim, *at),
                Entry::Ellipsis => dim += self.dim() - named,
                Entry::NewAxis => (view, dim) = (view.unsqueeze(dim), dim + 1),
                &Entry::Slice { start, end, step } => {
                    let size = view.sizes()[dim] as i64;
                    let [start, end] = [start, end]
                        .map(|at| (if at < 0 { at + size } else { at }).clamp(0, size) as usize);
                    let count = end.saturating_sub(start).div_ceil(step);
                    view = view.with_layout(view.layout().slice(dim, start, count, step));
                    dim += 1;
                }
                Entry::List(list) => {
                    choices.push((dim, must(self.context.tensor(list, list.len()))));
                    dim += 1;
                }
                Entry::Tensor(mask) if mask.dtype() == DType::Bool => {
                    if mask.dim() == 0 {
                        view = view.unsqueeze(dim);
                    }
                    let mask = mask.at_least_1d();
                    assert!(
                        view.sizes()[dim..].starts_with(mask.sizes()),
                        "index: a mask of shape {:?} does not fit shape {:?}",
                        mask.sizes(),
                        self.sizes()
                    );
                    choices.extend((dim..).zip(must(mask.nonzero()).unbind(1)));
                    dim += mask.dim();
                }
                Entry::Tensor(indices) => {
                    let dtype = indices.dtype();
                    assert!(!dtype.is_floating_point(), "index: indices are {dtype}, not integers");
                    if indices.dim() == 0 {
                        view = view.movedim(dim, -1);
                        picks.push(indices.clone());
                    } else {
                        choices.push((dim, indices.clone()));
                        dim += 1;
                    }
                }
            }
        }
        Subscript { view, choices, picks }
    }

    /// The indices broadcast together, and their shape replaces the chosen dimensions.
    #[track_caller]
    fn chosen(&self, choices: &[Choice]) -> Self {
        let Some((at, shape)) = arrangement(choices) else {
            return self.clone();
        };
        let dims: Vec<usize> = choices.iter().map(|(dim, _)| *dim).collect();
        let x = self.movedim(&dims, Vec::from_iter(at..at + dims.len()));
        let sizes = [&x.sizes()[..at], &shape, &x.sizes()[at + dims.len()..]].concat();

        let mut merged: Option<Self> = None;
        for (dim, indices) in choices {
            let size = self.sizes()[*dim];
            // Once merged, an index past its own dimension could not be told from a valid one.
            let places = match choices.len() > 1 && !shape.contains(&0) {
                true => indices.wrapped(size).checked_below(size),
                false => indices.wrapped(size),
            };
            merged = Some(match merged {
                Some(outer) => outer * size + places,
                None => places,
            });
        }
        let merged = merged.expect("there is a first choice").flat();
        x.flatten(at, at + dims.len() - 1).index_select(at, &merged).reshaped(&sizes)
    }

    /// The row-major number of each element that `indexers` choose, in time that follows theirs.
    #[track_caller]
    fn numbers_of(&self, indexers: &[Indexer]) -> Self {
        // Only the layout of this stand-in is used.
        let dense = self.context.zeros_of(DType::I64, self.sizes());
        let Subscript { view, choices, picks } = dense.subscript(indexers);
        let (layout, first_pick) = (view.layout(), view.dim() - picks.len());
        let is_free = |dim: &usize| choices.iter().all(|(chosen, _)| chosen != dim);
        let free = Vec::from_iter((0..first_pick).filter(is_free));
        let (at, shape) = arrangement(&choices).unwrap_or_default();
        let mut sizes = Dims::from_iter(free.iter().map(|&dim| layout.sizes[dim]));
        sizes.insert_from_slice(at, &shape);
        if sizes.contains(&0) {
            return self.context.zeros_of(DType::I64, &sizes);
        }

        // The terms come innermost first, so that only the last sum has all the elements.
        let with_ones = |x: Self, after: usize| x.reshaped(&[x.sizes(), &vec![1; after]].concat());
        let mut places = self.context.full((), layout.offset);
        for (position, &dim) in free.iter().enumerate().rev() {
            let (size, stride) = (layout.sizes[dim], layout.strides[dim]);
            if size > 1 {
                let after = free.len() - 1 - position + if position < at { shape.len() } else { 0 };
                places += with_ones(self.context.arange((0, size * stride, stride)), after);
            }
        }
        for (dim, indices) in choices.into_iter().chain((first_pick..).zip(picks)) {
            let (size, stride) = (layout.sizes[dim], layout.strides[dim]);
            let steps = indices.wrapped(size).checked_below(size) * stride;
            places += with_ones(steps, free.len() - at);
        }
        places.broadcast(&sizes)
    }

    /// These indices as I64, with the negative ones counted from the end of `size`.
    #[track_caller]
    fn wrapped(&self, size: usize) -> Self {
        let (size, indices) = (size as i64, self.to(DType::I64));
        (indices.lt(0) & indices.ge(-size)).if_else(&indices + size, &indices)
    }

    /// The same indices, whose evaluation fails unless all are in `0..size`.
    #[track_caller]
    fn checked_below(&self, size: usize) -> Self {
        self + self.context.full(size, 0).index_select(0, &self.flat()).view_as(self)
    }
}

/// Where the shape that the indices broadcast to stands among the other dimensions, and that shape.
///
/// It takes the place of the chosen dimensions if those are neighbours, and otherwise comes first.
#[track_caller]
fn arrangement(choices: &[Choice]) -> Option<(usize, Dims)> {
    let (first, last) = (choices.first()?.0, choices.last()?.0);
    let mut shape = Dims::new();
    for (_, indices) in choices {
        shape = common_sizes("index", &shape, indices.sizes());
    }
    Some((if last - first < choices.len() { first } else { 0 }, shape))
}
