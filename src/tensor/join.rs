//! Joining tensors.

use std::borrow::Borrow;

use super::promote::promote;
use super::{Int, Tensor, must, numel_within_limit, wrap};
use crate::graph::{MAX_INPUTS, Op};
use crate::layout::Dims;
use crate::{DType, Error, Result};

impl Tensor {
    /// Joins tensors along an existing dimension. Different dtypes are promoted.
    ///
    /// ```
    /// use ggml_torch::{Context, Tensor};
    ///
    /// let ctx = Context::cpu()?;
    /// let (a, b) = (ctx.ones((2, 3)), ctx.zeros((2, 1)));
    /// assert_eq!(Tensor::cat(&[&a, &b], -1).sizes(), [2, 4]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn cat(tensors: &[impl Borrow<Self>], dim: impl Int) -> Self {
        must(Self::try_cat(tensors, dim))
    }

    /// Another name for [`cat`](Self::cat), as in PyTorch.
    #[track_caller]
    pub fn concat(tensors: &[impl Borrow<Self>], dim: impl Int) -> Self {
        Self::cat(tensors, dim)
    }

    /// [`cat`](Self::cat), with an error in place of the panic.
    #[track_caller]
    pub fn try_cat(tensors: &[impl Borrow<Self>], dim: impl Int) -> Result<Self> {
        join("cat", tensors.iter().map(|tensor| tensor.borrow().clone()).collect(), dim.int())
    }

    /// [`cat`](Self::cat) of single rows, with no copy if they are evenly spaced in one value.
    #[track_caller]
    pub(crate) fn cat_rows(rows: &[Self]) -> Self {
        let mut layout = rows[0].layout().clone();
        layout.sizes[0] = rows.len();
        layout.strides[0] = rows[1 % rows.len()].layout().offset.saturating_sub(layout.offset);
        let is_in_place = |(at, row): (usize, &Self)| {
            let (own, wanted) = (row.layout(), layout.slice(0, at, 1, 1));
            row.view.node.serial == rows[0].view.node.serial
                && (own.offset, &own.sizes) == (wanted.offset, &wanted.sizes)
                && own.strides[1..] == wanted.strides[1..]
        };
        match rows.iter().enumerate().all(is_in_place) {
            true => rows[0].with_layout(layout),
            false => Self::cat(rows, 0),
        }
    }

    /// Joins tensors of one shape along a new dimension.
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Self>], dim: impl Int) -> Self {
        let mut parts = Vec::with_capacity(tensors.len());
        for tensor in tensors {
            let (first, tensor) = (tensors[0].borrow().sizes(), tensor.borrow());
            assert!(
                tensor.sizes() == first,
                "stack: shapes {first:?} and {:?} differ",
                tensor.sizes()
            );
            parts.push(tensor.unsqueeze(dim));
        }
        must(join("stack", parts, dim.int()))
    }
}

#[track_caller]
fn join(op: &str, mut parts: Vec<Tensor>, dim: i64) -> Result<Tensor> {
    let first =
        parts.first().ok_or_else(|| Error::Shape(format!("{op}: no tensors were given")))?.clone();
    let mut dtype = first.dtype();
    for part in &parts {
        part.check_context(&first.context)?;
        if part.dtype() != first.dtype() || !part.has_whole_blocks() {
            dtype = promote(dtype, part.dtype());
        }
    }
    // PyTorch lets a tensor of shape `[0]` stand beside any other.
    parts.retain(|part| part.sizes() != [0]);
    let Some(model) = parts.first().cloned() else {
        return Ok(first.context.zeros_of(dtype, &[0]));
    };
    let axis = wrap(dim, model.dim()).ok_or_else(|| model.no_such_axis(op, dim))?;
    let mut sizes = Dims::from_slice(model.sizes());
    sizes[axis] = 0;
    for part in &parts {
        let (a, b) = (model.sizes(), part.sizes());
        if a.len() != b.len() || (0..a.len()).any(|dim| dim != axis && a[dim] != b[dim]) {
            return Err(Error::Shape(format!(
                "{op}: shapes {a:?} and {b:?} differ outside dimension {dim}"
            )));
        }
        sizes[axis] = sizes[axis].saturating_add(b[axis]);
    }
    if numel_within_limit(&sizes)? == 0 {
        return Ok(first.context.zeros_of(dtype, &sizes));
    }
    parts.retain(|part| part.numel() > 0);
    for part in &mut parts {
        *part = part.to(dtype);
    }
    // A node has few inputs, so many parts join as a tree.
    while parts.len() > 1 {
        let mut joined = Vec::new();
        for group in parts.chunks(MAX_INPUTS) {
            joined.push(join_few(group, axis, dtype));
        }
        parts = joined;
    }
    Ok(parts.swap_remove(0))
}

#[track_caller]
fn join_few(parts: &[Tensor], dim: usize, dtype: DType) -> Tensor {
    if let [only] = parts {
        return only.clone();
    }
    let mut sizes = Dims::from_slice(parts[0].sizes());
    sizes[dim] = parts.iter().map(|part| part.sizes()[dim]).sum();
    Tensor::apply(Op::Concat { dim }, dtype, &sizes, &Vec::from_iter(parts))
}
