//! The short convolution of recurrent models.

use super::linear::initial;
use crate::nn::inspect::trace;
use crate::nn::{LayerCache, Module};
use crate::{Context, Tensor};

/// [`Tensor::causal_conv1d`] as a layer: each channel is filtered over the last few tokens.
///
/// ```
/// use ggml_torch::nn::{CausalConv1d, KvCache};
///
/// let (ctx, mut cache) = (ggml_torch::Context::cpu()?, KvCache::new());
/// let (conv, x) = (CausalConv1d::new(&ctx, 8, 4), ctx.randn((1, 5, 8)));
/// let whole = conv.forward(&x, KvCache::new().layer(0), 0);
/// conv.forward(&x.narrow(1, 0, 4), cache.layer(0), 0).eval()?;
/// let last = conv.forward(&x.narrow(1, 4, 1), cache.layer(0), 0);
/// approx::assert_abs_diff_eq!(last, whole.narrow(1, 4, 1), epsilon = 1e-6);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct CausalConv1d {
    /// `[channels, kernel_size]`: a depthwise `torch.nn.Conv1d`'s, without its middle dimension.
    pub weight: Tensor,
    /// `[channels]`.
    pub bias: Option<Tensor>,
}

impl CausalConv1d {
    /// A layer with a bias, initialised as in PyTorch.
    #[track_caller]
    pub fn new(ctx: &Context, channels: usize, kernel_size: usize) -> Self {
        assert!(kernel_size > 0, "CausalConv1d: the kernel is empty");
        let weight = initial(ctx, (channels, kernel_size), kernel_size);
        Self { weight, bias: Some(initial(ctx, channels, kernel_size)) }
    }

    /// Whether there is a bias.
    pub fn bias(self, bias: bool) -> Self {
        let [channels, taps] = self.weight.dims();
        let fresh = || initial(self.weight.context(), channels, taps);
        Self { bias: bias.then(|| self.bias.clone().unwrap_or_else(fresh)), ..self }
    }

    /// Filters `[batch, tokens, channels]`. The tokens before them are the state in `slot` of
    /// `cache`, which it brings up to date.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, cache: &mut LayerCache, slot: usize) -> Tensor {
        let [channels, taps] = self.weight.dims();
        let zeros = || x.context().zeros((x.size(0), taps - 1, channels));
        let before = cache.state(slot).unwrap_or_else(zeros);
        let (y, after) = x.causal_conv1d(&self.weight, self.bias.as_ref(), &before);
        cache.set_state(slot, after);
        trace::layer(self, x, y)
    }
}
