//! [`TensorRule`]: how the values of one tensor become GGUF's.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::{Result, Tensor, fallible};

/// One entry of a [`TensorMap`](super::TensorMap). Its methods add steps, which run in order.
///
/// A bias takes only the steps on rows. Adapters follow the same steps as their layers' weights.
/// Dimensions of size 1 need no step: they are added and removed to fit the module.
#[derive(Clone, Debug)]
pub struct TensorRule {
    pub(super) from: String,
    pub(super) to: String,
    /// Whether the names are those of a layer, and go on with `.weight` or `.bias`.
    pub(super) is_layer: bool,
    pub(super) edits: Vec<Edit>,
}

impl TensorRule {
    /// Of every `period` rows, takes those that `order` lists. Quantized rows stay quantized.
    ///
    /// So `rows(2, [0])` takes the even rows, and `rows(2 * n, n..2 * n)` the second half of `2 * n`.
    ///
    /// # Panics
    /// If `order` is empty, or lists a row past `period`.
    #[track_caller]
    pub fn rows(&mut self, period: usize, order: impl IntoIterator<Item = usize>) -> &mut Self {
        self.then(Edit::Rows(Selection::new(period, order)))
    }

    /// Like [`rows`](Self::rows), along the last dimension.
    #[track_caller]
    pub fn columns(&mut self, period: usize, order: impl IntoIterator<Item = usize>) -> &mut Self {
        self.then(Edit::Columns(Selection::new(period, order)))
    }

    /// Swaps the last two dimensions.
    pub fn transpose(&mut self) -> &mut Self {
        self.then(Edit::Transpose)
    }

    /// Gives the elements other sizes.
    pub fn reshape(&mut self, sizes: &[usize]) -> &mut Self {
        self.then(Edit::Reshape(sizes.to_vec()))
    }

    /// Applies `function`, which must keep the shape.
    pub fn map(
        &mut self,
        function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static,
    ) -> &mut Self {
        self.then(Edit::Map(Arc::new(function)))
    }

    fn then(&mut self, edit: Edit) -> &mut Self {
        self.edits.push(edit);
        self
    }

    /// The steps for the tensor that ends up under `key`.
    pub(super) fn edits_for(&self, key: &str) -> Vec<Edit> {
        let for_bias = |edit: &Edit| match edit {
            Edit::Rows(selection) => Some(Edit::Columns(selection.clone())),
            _ => None,
        };
        match key.ends_with(".bias") {
            true => self.edits.iter().filter_map(for_bias).collect(),
            false => self.edits.clone(),
        }
    }
}

#[derive(Clone)]
pub(super) enum Edit {
    Rows(Selection),
    Columns(Selection),
    Transpose,
    Reshape(Vec<usize>),
    Map(Arc<dyn Fn(&Tensor) -> Tensor + Send + Sync>),
}

impl Edit {
    /// The dimension that it selects along, in a tensor of this rank. A vector's elements are rows.
    fn selection(&self, rank: usize) -> Option<(&Selection, usize)> {
        match self {
            Self::Rows(selection) => Some((selection, rank.saturating_sub(2))),
            Self::Columns(selection) => Some((selection, rank.saturating_sub(1))),
            _ => None,
        }
    }

    /// The sizes of the result, if the step can take a tensor of `sizes`.
    pub fn sizes_after(&self, mut sizes: Vec<usize>) -> Option<Vec<usize>> {
        if let Some((selection, dim)) = self.selection(sizes.len()) {
            let size = sizes.get_mut(dim).filter(|size| size.is_multiple_of(selection.period))?;
            *size = (*size / selection.period).checked_mul(selection.len())?;
        }
        match self {
            Self::Transpose => sizes.last_chunk_mut::<2>()?.reverse(),
            Self::Reshape(new) => return (numel(new)? == numel(&sizes)?).then(|| new.clone()),
            _ => {}
        }
        Some(sizes)
    }

    /// The sizes that would give a result of `sizes`, as far as they can be told.
    pub fn sizes_before(&self, mut sizes: Vec<usize>) -> Vec<usize> {
        if let Some((selection, dim)) = self.selection(sizes.len())
            && let Some(size) = sizes.get_mut(dim)
        {
            *size = (*size / selection.len()).saturating_mul(selection.period);
        }
        if let (Self::Transpose, Some(last)) = (self, sizes.last_chunk_mut::<2>()) {
            last.reverse();
        }
        sizes
    }

    /// The caller has checked the sizes of `x`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        if let Some((selection, dim)) = self.selection(x.dim()) {
            return selection.take(x, dim);
        }
        match self {
            Self::Transpose => Ok(x.transpose(-1, -2)),
            Self::Reshape(sizes) => Ok(x.reshape(&sizes[..])),
            Self::Map(function) => Ok(function(x)),
            Self::Rows(_) | Self::Columns(_) => unreachable!("selections are taken above"),
        }
    }
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rows(_) => "rows",
            Self::Columns(_) => "columns",
            Self::Transpose => "transpose",
            Self::Reshape(_) => "reshape",
            Self::Map(_) => "map",
        })
    }
}

fn numel(sizes: &[usize]) -> Option<usize> {
    sizes.iter().try_fold(1, |product: usize, &size| product.checked_mul(size))
}

/// Some of every `period` indices, in an order.
#[derive(Clone)]
pub(super) struct Selection {
    period: usize,
    runs: Arc<[Range<usize>]>,
}

impl Selection {
    #[track_caller]
    pub fn new(period: usize, order: impl IntoIterator<Item = usize>) -> Self {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for index in order {
            assert!(index < period, "TensorRule: {index} is past the period of {period}");
            match runs.last_mut() {
                Some(run) if run.end == index => run.end += 1,
                _ => runs.push(index..index + 1),
            }
        }
        assert!(!runs.is_empty(), "TensorRule: nothing is taken");
        Self { period, runs: runs.into() }
    }

    fn len(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// What is taken of `size` indices, if that is one run.
    pub fn one_run_of(&self, size: usize) -> Option<Range<usize>> {
        (self.runs.len() == 1 && size == self.period).then(|| self.runs[0].clone())
    }

    /// The runs that are taken from `periods` periods.
    fn runs(&self, periods: usize) -> impl Iterator<Item = Range<usize>> {
        (0..periods)
            .map(|number| number * self.period)
            .flat_map(|start| self.runs.iter().map(move |run| start + run.start..start + run.end))
    }

    /// Copies bytes, so that the type stays what it is.
    fn take(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let splits_blocks = x.dtype().is_quantized() && dim + 1 == x.dim();
        let x = if splits_blocks { x.float() } else { x.detach().contiguous() };
        let (source, dtype, mut sizes) = (x.bytes()?, x.dtype(), x.sizes().to_vec());
        let stride = dtype.bytes(sizes[dim + 1..].iter().product());
        let periods = sizes[..=dim].iter().product::<usize>() / self.period;
        sizes[dim] = sizes[dim] / self.period * self.len();

        let mut bytes = fallible::with_capacity(periods * self.len() * stride)?;
        for run in self.runs(periods) {
            bytes.extend_from_slice(&source[run.start * stride..run.end * stride]);
        }
        x.context().tensor_from_bytes(dtype, &sizes, bytes.into())
    }

    /// The inverse of taking from a matrix, with zeros for all that was left out.
    pub fn put_back(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let (periods, mut sizes) = (x.size(dim) / self.len(), x.sizes().to_vec());
        let places = Vec::from_iter(self.runs(periods).flatten().map(|index| index as i64));
        sizes[dim] = periods * self.period;
        let places = x.context().tensor(&places, x.size(dim))?;
        Ok(x.context().zeros(sizes).index_add(dim, &places, &x.detach().float()))
    }
}
