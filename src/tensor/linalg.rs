//! Matrix products.

use super::promote::promote;
use super::{Tensor, must};
use crate::graph::Op;
use crate::layout::{Dims, broadcast_sizes, checked_numel};
use crate::{DType, Error, Result};

impl Tensor {
    /// PyTorch's `matmul`: vectors, matrices, and batches of them that broadcast.
    ///
    /// Floats of any storage type give F32. A quantized matrix is used as it is when its blocks
    /// run along the summed dimension, as in `x.matmul(&weight.t())`; the other operand is then
    /// rounded to 8 bits in blocks. A large product with an F16 or BF16 matrix is computed in 16
    /// bits, with a relative error near 1e-4. For the exact product, convert the matrix to F32 first.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        must(self.try_matmul(other))
    }

    /// [`matmul`](Self::matmul), with an error in place of the panic.
    #[track_caller]
    pub fn try_matmul(&self, other: &Self) -> Result<Self> {
        self.product("matmul", other)
    }

    /// The product of two matrices.
    #[track_caller]
    pub fn mm(&self, other: &Self) -> Self {
        let (a, b) = (self.sizes(), other.sizes());
        assert!(a.len() == 2 && b.len() == 2, "mm: shapes {a:?} and {b:?} are not both matrices");
        must(self.product("mm", other))
    }

    /// `self + a.mm(b)`, where `self` broadcasts to the product.
    #[track_caller]
    pub fn addmm(&self, a: &Self, b: &Self) -> Self {
        self.add_to_product("addmm", a.mm(b))
    }

    /// The products of two batches of matrices, `[b, m, k]` and `[b, k, n]`.
    #[track_caller]
    pub fn bmm(&self, other: &Self) -> Self {
        let (a, b) = (self.sizes(), other.sizes());
        let fits = a.len() == 3 && b.len() == 3 && a[0] == b[0];
        assert!(fits, "bmm: shapes {a:?} and {b:?} are not equal batches of matrices");
        must(self.product("bmm", other))
    }

    /// `self + a.bmm(b)`, where `self` broadcasts to the product.
    #[track_caller]
    pub fn baddbmm(&self, a: &Self, b: &Self) -> Self {
        self.add_to_product("baddbmm", a.bmm(b))
    }

    /// The inner product of two vectors.
    #[track_caller]
    pub fn dot(&self, other: &Self) -> Self {
        self.check_vectors("dot", other);
        must(self.product("dot", other))
    }

    /// The matrix of the products of each element of one vector with each of another.
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Self {
        self.check_vectors("outer", other);
        self.unsqueeze(1) * other
    }

    #[track_caller]
    fn check_vectors(&self, op: &str, other: &Self) {
        let (a, b) = (self.sizes(), other.sizes());
        assert!(a.len() == 1 && b.len() == 1, "{op}: shapes {a:?} and {b:?} are not both vectors");
    }

    /// `F.linear`: `self` times the transposed `weight`, which is `[out, in]`, plus `bias`.
    #[track_caller]
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Self {
        let fits = matches!(weight.dim(), 1 | 2) && self.sizes().last() == weight.sizes().last();
        assert!(
            fits,
            "linear: an input of shape {:?} does not fit a weight of {:?}",
            self.sizes(),
            weight.sizes()
        );
        // The usual case skips the general rules, since a model comes here hundreds of times a token.
        let is_usual =
            self.dtype() == DType::F32 && weight.dtype().is_floating_point() && weight.dim() == 2;
        let product = if is_usual && self.numel() > 0 && weight.numel() > 0 {
            let (mut sizes, [n, k]) = (Dims::from_slice(self.sizes()), weight.dims());
            sizes[self.dim() - 1] = n;
            let rows = self.reshaped(&[self.numel() / k, k]);
            Self::apply(
                Op::MatMul,
                DType::F32,
                &[rows.size(0), n],
                &[&rows, &weight.whole_blocks()],
            )
            .reshaped(&sizes)
        } else {
            must(self.product("linear", &weight.t()))
        };
        match bias {
            Some(bias) => bias.add_to_product("linear", product),
            None => product,
        }
    }

    /// Like [`linear`](Self::linear), with each row's weight chosen from a stack of `experts`.
    ///
    /// `experts` is `[count, out, in]` and `ids` is `[.., used]`. `self` is `[.., used, in]`, or
    /// `[.., 1, in]` to give every chosen expert the same row. The result is `[.., used, out]`.
    /// An id out of range fails the evaluation.
    #[track_caller]
    pub fn expert_linear(&self, experts: &Self, ids: &Self) -> Self {
        let fitted = match (experts.sizes(), ids.sizes().last()) {
            (&[count, out, width], Some(&used))
                if count > 0 && self.sizes().last() == Some(&width) =>
            {
                let sizes = [ids.sizes(), &[width]].concat();
                self.layout().broadcast(&sizes).map(|_| (sizes, out, width, used))
            }
            _ => None,
        };
        let Some((sizes, out, width, used)) = fitted else {
            let (own, experts, ids) = (self.sizes(), experts.sizes(), ids.sizes());
            panic!(
                "expert_linear: an input of shape {own:?} does not fit experts {experts:?} and ids {ids:?}"
            );
        };
        assert!(
            matches!(ids.dtype(), DType::I32 | DType::I64),
            "expert_linear: ids are {}, not integers",
            ids.dtype()
        );
        let result_sizes = [ids.sizes(), &[out]].concat();
        if ids.numel() == 0 || width == 0 {
            return self.context.zeros_of(DType::F32, &result_sizes);
        }
        let tokens = ids.numel() / used;
        let rows =
            self.floats_only("expert_linear").broadcast(&sizes).reshaped(&[tokens, used, width]);
        let inputs =
            [&rows, &experts.as_weight().contiguous_rows(), &ids.reshaped(&[tokens, used])];
        Self::apply(Op::ExpertMatMul, DType::F32, &[tokens, used, out], &inputs)
            .reshaped(&result_sizes)
    }

    #[track_caller]
    pub(super) fn add_to_product(&self, op: &str, product: Self) -> Self {
        let fits = self.layout().broadcast(product.sizes()).is_some();
        assert!(
            fits,
            "{op}: shape {:?} does not broadcast to the product's {:?}",
            self.sizes(),
            product.sizes()
        );
        product + self
    }

    /// The values in a form that can be the second input of a float product.
    #[track_caller]
    fn as_weight(&self) -> Self {
        if self.dtype().is_floating_point() { self.whole_blocks() } else { self.float() }
    }

    #[track_caller]
    pub(super) fn product(&self, op: &str, other: &Self) -> Result<Self> {
        other.check_context(&self.context)?;
        let mismatch = || {
            Error::Shape(format!(
                "{op}: shapes {:?} and {:?} cannot be multiplied",
                self.sizes(),
                other.sizes()
            ))
        };
        let x = if self.dim() == 1 { self.unsqueeze(0) } else { self.clone() };
        let w = if other.dim() == 1 {
            other.unsqueeze(0)
        } else {
            other.transpose(-1, other.dim().saturating_sub(2))
        };
        let (&[ref x_batch @ .., m, k], &[ref w_batch @ .., n, w_k]) = (x.sizes(), w.sizes())
        else {
            return Err(mismatch());
        };
        let batch = broadcast_sizes(x_batch, w_batch).filter(|_| k == w_k).ok_or_else(mismatch)?;
        for tail in [[m, n], [m, k], [n, k]] {
            checked_numel(&[&batch[..], &tail].concat()).ok_or_else(mismatch)?;
        }
        let dtype = promote(x.dtype(), w.dtype());
        if dtype == DType::Bool || x.dtype().is_floating_point() != w.dtype().is_floating_point() {
            return Err(Error::Shape(format!(
                "{op}: cannot multiply {} by {}",
                x.dtype(),
                w.dtype()
            )));
        }
        let mut sizes = batch.clone();
        sizes.extend(
            (self.dim() > 1).then_some(m).into_iter().chain((other.dim() > 1).then_some(n)),
        );
        if x.numel() == 0 || w.numel() == 0 {
            return Ok(self.context.zeros_of(dtype, &sizes));
        }
        // Only the second input of the op stays in a storage type.
        let product = if x.dtype() != dtype && w.dtype() == DType::F32 && x.has_whole_blocks() {
            w.times_transposed(&x, &batch).transpose(-1, -2)
        } else {
            x.times_transposed(&w, &batch)
        };
        Ok(product.reshaped(&sizes).to(dtype))
    }

    /// `[.., m, k]` and `[.., n, k]` give `[batch.., m, n]`.
    #[track_caller]
    fn times_transposed(&self, w: &Self, batch: &[usize]) -> Self {
        let (m, n, k) = (self.size(-2), w.size(-2), w.size(-1));
        let (mut x, mut w) = match self.dtype().is_floating_point() {
            true => (self.float(), w.as_weight()),
            false => (self.to(DType::I64), w.to(DType::I64)),
        };
        if w.numel() == n * k {
            // One weight for all: the batch is just more rows.
            (x, w) = (x.reshaped(&[x.numel() / k, k]), w.reshaped(&[n, k]));
        } else {
            let (outer, inner) = batch.split_at(batch.len() - 1);
            let fold = |rows: usize| {
                ([batch, &[rows, k]].concat(), [outer.iter().product(), inner[0], rows, k])
            };
            let ((x_full, x_folded), (w_full, w_folded)) = (fold(m), fold(n));
            (x, w) = (
                x.broadcast(&x_full).reshaped(&x_folded),
                w.broadcast(&w_full).reshaped(&w_folded),
            );
        }
        let sizes = [&x.sizes()[..x.dim() - 1], &[n]].concat();
        Self::apply(Op::MatMul, x.dtype(), &sizes, &[&x, &w]).reshaped(&[batch, &[m, n]].concat())
    }
}
