//! Reading and writing by tensors of indices.
//!
//! Indices are I32 or I64. One that is negative or too large fails the evaluation.

use super::args::{Number, Value};
use super::promote::working_dtype;
use super::{Int, Tensor, TensorOrScalar};
use crate::DType;
use crate::graph::Op;
use crate::layout::{Dims, Layout};

impl Tensor {
    /// The slices of `dim` that the vector `index` names, in its order.
    ///
    /// A quantized tensor gives F32. An index out of range fails the evaluation.
    #[track_caller]
    pub fn index_select(&self, dim: impl Int, index: &Self) -> Self {
        let (axis, x) = (self.axis("index_select", dim.int()), self.at_least_1d());
        assert!(
            index.dim() <= 1,
            "index_select: the index has shape {:?}, not one dimension",
            index.sizes()
        );
        let dtype = if self.dtype().is_quantized() { DType::F32 } else { self.dtype() };
        let selected = x.take("index_select", axis, &index.along(axis, x.sizes()), dtype);
        if self.dim() == 0 { selected.reshape(()) } else { selected }
    }

    /// `F.embedding(self, table)`: for each index its row of `table`, as F32.
    #[track_caller]
    pub fn embedding(&self, table: &Self) -> Self {
        let &[_, width] = table.sizes() else {
            panic!("embedding: the table has shape {:?}, not two dimensions", table.sizes());
        };
        let index = self.reshaped(&[self.numel()]).along(0, table.sizes());
        table.take("embedding", 0, &index, DType::F32).reshaped(&[self.sizes(), &[width]].concat())
    }

    /// [`embedding`](Self::embedding), with no gradient for the row `padding_idx`, which counts
    /// from the end if it is negative.
    #[track_caller]
    pub fn embedding_with(&self, table: &Self, padding_idx: impl Int) -> Self {
        let (rows, index) = (self.embedding(table), padding_idx.int());
        let Some(row) = super::wrap(index, table.size(0)) else {
            panic!("embedding: padding_idx {index} is no row of shape {:?}", table.sizes());
        };
        if !rows.requires_grad() {
            return rows;
        }
        self.eq(row).unsqueeze(-1).if_else(rows.detach(), rows)
    }

    /// PyTorch's `gather`: for `dim` 1, `out[i][j] = self[i][index[i][j]]`.
    #[track_caller]
    pub fn gather(&self, dim: impl Int, index: &Self) -> Self {
        let (axis, x, at) =
            (self.axis("gather", dim.int()), self.unquantized().at_least_1d(), index.at_least_1d());
        if at.numel() > 0 {
            x.check_reach("gather", &at, Some(axis));
        }
        x.take("gather", axis, &at, x.dtype()).reshaped(index.sizes())
    }

    /// A copy with `source` written by index: for `dim` 1, `out[i][index[i][j]] = source[i][j]`.
    ///
    /// Of repeated indices the last wins.
    #[track_caller]
    pub fn scatter(&self, dim: impl Int, index: &Self, source: impl TensorOrScalar) -> Self {
        self.scatter_value("scatter", dim.int(), index, source.value(), false)
    }

    /// Like [`scatter`](Self::scatter), but adds `source` to what is there.
    #[track_caller]
    pub fn scatter_add(&self, dim: impl Int, index: &Self, source: &Self) -> Self {
        self.scatter_value("scatter_add", dim.int(), index, Value::Tensor(source.clone()), true)
    }

    /// A copy with slice `i` of `source` added to slice `index[i]`, both along `dim`.
    #[track_caller]
    pub fn index_add(&self, dim: impl Int, index: &Self, source: &Self) -> Self {
        self.put_slices("index_add", dim.int(), index, source, true)
    }

    /// A copy in which slice `index[i]` is slice `i` of `source`, both along `dim`.
    #[track_caller]
    pub fn index_copy(&self, dim: impl Int, index: &Self, source: &Self) -> Self {
        self.put_slices("index_copy", dim.int(), index, source, false)
    }

    #[track_caller]
    fn put_slices(&self, op: &str, dim: i64, index: &Self, source: &Self, add: bool) -> Self {
        let (axis, x, slices) = (self.axis(op, dim), self.at_least_1d(), source.at_least_1d());
        assert!(
            index.dim() <= 1 && index.along(axis, x.sizes()).sizes() == slices.sizes(),
            "{op}: an index of {:?} and a source of {:?} do not fit dimension {dim} of {:?}",
            index.sizes(),
            source.sizes(),
            self.sizes()
        );
        x.put(op, axis, &index.along(axis, x.sizes()), &slices, add).reshaped(self.sizes())
    }

    /// `F.one_hot`: I64 `[.., classes]`, with a 1 at each index and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(&self, classes: usize) -> Self {
        let zeros = self.context.zeros_of(DType::I64, &[self.sizes(), &[classes]].concat());
        zeros.scatter_value(
            "one_hot",
            -1,
            &self.unsqueeze(-1),
            Value::Scalar(Number::Int(1)),
            false,
        )
    }

    /// A copy in which row `indices[i]` of each matrix is row `i` of `rows`.
    ///
    /// `self` is `[.., count, width]`. `indices` broadcasts to `[.., n]` and `rows` to
    /// `[.., n, width]`. If nothing else holds `self`, its memory is reused and nothing is copied.
    /// Of the quantized types, only Q8_0 can be written to.
    ///
    /// ```
    /// # let ctx = ggml_torch::Context::cpu()?;
    /// let table = ctx.zeros((3, 2)).set_rows(&ctx.tensor(&[2], 1)?, &ctx.ones((1, 2)));
    /// assert_eq!(table.to_vec::<f32>()?, [0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn set_rows(&self, indices: &Self, rows: &Self) -> Self {
        let index = indices.at_least_1d().unsqueeze(-1);
        let fitted = self.dim().checked_sub(2).and_then(|dim| {
            let mut sizes = Dims::from_slice(self.sizes());
            sizes[dim] = index.sizes()[index.dim() - 2];
            Some((dim, index.layout().broadcast(&sizes)?, rows.layout().broadcast(&sizes)?))
        });
        let Some((dim, index_layout, rows_layout)) = fitted else {
            let (own, indices, rows) = (self.sizes(), indices.sizes(), rows.sizes());
            panic!("set_rows: indices {indices:?} and rows {rows:?} do not fit shape {own:?}");
        };
        let (index, rows) = (index.with_layout(index_layout), rows.with_layout(rows_layout));
        if self.dtype() != DType::Q8_0 || !self.has_whole_blocks() {
            return self.put("set_rows", dim, &index, &rows, false);
        }
        if index.numel() == 0 {
            return self.clone();
        }
        self.check_indices("set_rows", dim, &index);
        let is_encoded = rows.dtype() == self.dtype() && rows.has_whole_blocks();
        let rows = if is_encoded { rows } else { rows.float().contiguous_rows() };
        let op = Op::Scatter { dim, add: false };
        Self::apply(op, self.dtype(), self.sizes(), &[self, &index, &rows])
    }

    /// The value before the write that this tensor is still waiting for, if it is.
    ///
    /// A failed evaluation may already have written the new rows into it.
    pub(crate) fn before_pending_write(&self) -> Option<Self> {
        let node = &self.view.node;
        let base =
            matches!(node.op, Op::Scatter { .. }).then(|| node.inputs().into_iter().next())??;
        Some(Self { view: base, context: self.context.clone() })
    }

    /// A vector of indices as the index of `gather` or `scatter` along `dim` of `sizes`.
    pub(super) fn along(&self, dim: usize, sizes: &[usize]) -> Self {
        let vector = self.at_least_1d();
        let mut layout = Layout {
            sizes: sizes.into(),
            strides: Dims::from_elem(0, sizes.len()),
            offset: self.layout().offset,
        };
        (layout.sizes[dim], layout.strides[dim]) = (vector.sizes()[0], vector.layout().strides[0]);
        self.with_layout(layout)
    }

    /// Gathers as `dtype`, decoding only the chosen rows where that is possible.
    #[track_caller]
    fn take(&self, op: &str, dim: usize, index: &Self, dtype: DType) -> Self {
        if index.numel() == 0 {
            return self.context.zeros_of(dtype, index.sizes());
        }
        self.check_indices(op, dim, index);
        let decodes_rows = self.dtype().is_floating_point()
            && dim + 1 < self.dim()
            && self.size(-1) > 1
            && self.layout().has_contiguous_rows()
            && self.has_whole_blocks();
        if decodes_rows || self.dtype() == dtype {
            return Self::apply(Op::Gather { dim }, dtype, index.sizes(), &[self, index]);
        }
        let x = self.unquantized();
        Self::apply(Op::Gather { dim }, x.dtype(), index.sizes(), &[&x, index]).to(dtype)
    }

    #[track_caller]
    fn scatter_value(&self, op: &str, dim: i64, index: &Self, source: Value, add: bool) -> Self {
        let (axis, x, index) = (self.axis(op, dim), self.at_least_1d(), index.at_least_1d());
        if index.numel() == 0 {
            return self.clone();
        }
        x.check_reach(op, &index, Some(axis));
        let source = match source {
            Value::Scalar(number) => {
                self.context.scalar(number, working_dtype(self.dtype())).broadcast(index.sizes())
            }
            Value::Tensor(source) => source.leading_part(op, &index),
        };
        x.put(op, axis, &index, &source, add).reshaped(self.sizes())
    }

    /// As much of a source as `index` has places for.
    #[track_caller]
    pub(super) fn leading_part(&self, op: &str, index: &Self) -> Self {
        let source = self.at_least_1d();
        source.check_reach(op, index, None);
        source.with_layout(Layout { sizes: index.sizes().into(), ..source.layout().clone() })
    }

    /// Scatters `source`, which has the sizes of `index`.
    #[track_caller]
    pub(super) fn put(&self, op: &str, dim: usize, index: &Self, source: &Self, add: bool) -> Self {
        let dtype = self.dtype();
        assert!(!dtype.is_quantized(), "{op}: cannot write into a {dtype} tensor");
        if index.numel() == 0 {
            return self.clone();
        }
        self.check_indices(op, dim, index);
        let is_widened = add && dtype != DType::I32;
        let target = if is_widened { self.to(working_dtype(dtype)) } else { self.clone() };
        let is_converted_on_the_way = dtype.is_floating_point() && source.dtype() == DType::F32;
        let source =
            if is_converted_on_the_way { source.clone() } else { source.to(target.dtype()) };
        let written = Self::apply(
            Op::Scatter { dim, add },
            target.dtype(),
            self.sizes(),
            &[&target, index, &source],
        );
        if dtype.is_floating_point() { written } else { written.to(dtype) }
    }

    #[track_caller]
    pub(super) fn check_indices(&self, op: &str, dim: usize, index: &Self) {
        let dtype = index.dtype();
        assert!(
            matches!(dtype, DType::I32 | DType::I64),
            "{op}: indices are {dtype}, not integers"
        );
        assert!(
            self.sizes()[dim] > 0,
            "{op}: cannot index the empty dimension {dim} of {:?}",
            self.sizes()
        );
    }

    /// `index` must have as many dimensions and be no larger, except along `free`.
    #[track_caller]
    pub(super) fn check_reach(&self, op: &str, index: &Self, free: Option<usize>) {
        let (own, wanted) = (self.sizes(), index.sizes());
        let fits = own.len() == wanted.len()
            && (0..own.len()).all(|dim| Some(dim) == free || wanted[dim] <= own[dim]);
        assert!(fits, "{op}: an index of shape {wanted:?} does not fit shape {own:?}");
    }
}
