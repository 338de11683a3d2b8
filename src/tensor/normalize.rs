//! Softmax and normalization.

use super::{Int, Shape, Tensor, keepdim};
use crate::DType;
use crate::graph::Op;

impl Tensor {
    /// `e^x` scaled to add up to 1 along `dim`.
    #[track_caller]
    pub fn softmax(&self, dim: impl Int) -> Self {
        self.softmax_along("softmax", dim.int(), false)
    }

    /// The logarithm of [`softmax`](Self::softmax), computed without underflow.
    #[track_caller]
    pub fn log_softmax(&self, dim: impl Int) -> Self {
        self.softmax_along("log_softmax", dim.int(), true)
    }

    #[track_caller]
    fn softmax_along(&self, op: &str, dim: i64, log: bool) -> Self {
        let axis = self.axis(op, dim);
        let rows = self.floats_only(op).at_least_1d().transpose(axis, -1).contiguous_rows();
        Self::apply(Op::Softmax { log }, DType::F32, rows.sizes(), &[&rows])
            .transpose(axis, -1)
            .reshaped(self.sizes())
    }

    /// `F.layer_norm`: zero mean and unit variance over the last dimensions, whose sizes are
    /// `shape`, then times `weight` and plus `bias`.
    #[track_caller]
    pub fn layer_norm(
        &self,
        shape: impl Shape,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Self {
        self.normalized(
            "layer_norm",
            Op::Normalize { centered: true, eps },
            &shape.ints(),
            weight,
            bias,
        )
    }

    /// `F.rms_norm`: unit mean square over the last dimensions, whose sizes are `shape`, then
    /// times `weight`.
    #[track_caller]
    pub fn rms_norm(&self, shape: impl Shape, weight: Option<&Self>, eps: f32) -> Self {
        self.normalized(
            "rms_norm",
            Op::Normalize { centered: false, eps },
            &shape.ints(),
            weight,
            None,
        )
    }

    /// `F.group_norm` of `[batch, channels, ..]`: zero mean and unit variance within each group of
    /// channels, then times `weight` and plus `bias`, which have one value for each channel.
    #[track_caller]
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Self {
        let (op, sizes) = ("group_norm", self.sizes());
        let fits = sizes.len() >= 2 && groups > 0 && sizes[1].is_multiple_of(groups);
        assert!(fits, "{op}: the channels of shape {sizes:?} do not make {groups} groups");
        let width = sizes[1..].iter().product::<usize>() / groups;
        let rows = self.floats_only(op).reshaped(&[sizes[0], groups, width]);
        let mut result = rows.layer_norm(width, None, None, eps).reshaped(sizes);
        if let Some(weight) = weight {
            result *= weight.per_channel(op, sizes);
        }
        if let Some(bias) = bias {
            result += bias.per_channel(op, sizes);
        }
        result
    }

    /// `F.instance_norm` of `[batch, channels, ..]` without running statistics:
    /// [`group_norm`](Self::group_norm) with a group for each channel.
    #[track_caller]
    pub fn instance_norm(&self, weight: Option<&Self>, bias: Option<&Self>, eps: f32) -> Self {
        let sizes = self.sizes();
        let fits = sizes.len() > 2 && sizes[2..].iter().any(|&size| size != 1);
        assert!(fits, "instance_norm: shape {sizes:?} has only one value in each channel");
        self.floats_only("instance_norm").group_norm(sizes[1].max(1), weight, bias, eps)
    }

    /// `torch._weight_norm(self, lengths, dim)`: scales each slice of `dim` to its length. As in
    /// PyTorch, a `dim` of -1 means that the whole tensor has one length.
    ///
    /// `lengths` has size 1 in the other dimensions.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let (v, g) = (ctx.tensor(&[3.0, 4.0], (1, 2))?, ctx.full((1, 1), 10.0));
    /// assert_eq!(v.weight_norm(&g, 0).to_vec::<f32>()?, [6.0, 8.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn weight_norm(&self, lengths: &Self, dim: impl Int) -> Self {
        let (op, dim) = ("weight_norm", dim.int());
        let kept = if dim == -1 { None } else { Some(self.existing_axis(op, dim)) };
        let others = Vec::from_iter((0..self.dim()).filter(|&dim| Some(dim) != kept));
        let x = self.floats_only(op);
        let norms = if others.is_empty() { x.abs() } else { x.norm(2, keepdim(others)) };
        assert!(
            lengths.layout().broadcast(norms.sizes()).is_some(),
            "{op}: lengths of shape {:?} do not fit dimension {dim} of {:?}",
            lengths.sizes(),
            self.sizes()
        );
        x * (lengths / norms)
    }

    /// `F.batch_norm` of `[batch, channels, ..]` at inference, with a given mean and variance.
    #[track_caller]
    pub fn batch_norm(
        &self,
        mean: &Self,
        var: &Self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Self {
        let (op, sizes) = ("batch_norm", self.sizes());
        assert!(sizes.len() >= 2, "{op}: shape {sizes:?} is not [batch, channels, ..]");
        let mut scale = (var.per_channel(op, sizes) + eps).rsqrt();
        if let Some(weight) = weight {
            scale *= weight.per_channel(op, sizes);
        }
        let mut shift = -(mean.per_channel(op, sizes) * &scale);
        if let Some(bias) = bias {
            shift += bias.per_channel(op, sizes);
        }
        self.floats_only(op) * scale + shift
    }

    #[track_caller]
    fn normalized(
        &self,
        name: &str,
        op: Op,
        shape: &[i64],
        weight: Option<&Self>,
        bias: Option<&Self>,
    ) -> Self {
        let (outer, inner) = self.sizes().split_at(self.dim().saturating_sub(shape.len()));
        let fits =
            !shape.is_empty() && inner.iter().map(|&size| size as i64).eq(shape.iter().copied());
        assert!(fits, "{name}: shape {:?} does not end in {shape:?}", self.sizes());
        for affine in weight.into_iter().chain(bias) {
            assert!(
                affine.sizes() == inner,
                "{name}: a weight or bias has shape {:?}, not {shape:?}",
                affine.sizes()
            );
        }
        let rows = self
            .floats_only(name)
            .reshaped(&[outer, &[inner.iter().product()]].concat())
            .contiguous_rows();
        let mut result = Self::apply(op, DType::F32, rows.sizes(), &[&rows]).reshaped(self.sizes());
        if let Some(weight) = weight {
            result *= weight;
        }
        if let Some(bias) = bias {
            result += bias;
        }
        result
    }
}
