//! The dropout layer.

use crate::Tensor;
use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};

/// While training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.
///
/// As in PyTorch it starts in training mode, and after [`Module::eval`] it changes nothing. The
/// masks follow [`Context::manual_seed`](crate::Context::manual_seed).
///
/// ```
/// use ggml_torch::nn::{Dropout, Forward, Module};
///
/// let x = ggml_torch::Context::cpu()?.ones(100);
/// let mut dropout = Dropout::new(0.5);
/// assert!(dropout.forward(&x).to_vec::<f32>()?.iter().all(|y| [0.0, 2.0].contains(y)));
/// dropout.eval();
/// assert_eq!(dropout.forward(&x), x);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct Dropout {
    p: f32,
    #[module(skip)]
    pub(in crate::nn) training: bool,
}

impl Dropout {
    /// A layer that drops a share `p` of the elements.
    #[track_caller]
    pub fn new(p: f32) -> Self {
        assert!((0.0..=1.0).contains(&p), "Dropout: {p} is not a probability");
        Self { p, training: true }
    }

    /// The probability that an element is dropped.
    pub fn p(&self) -> f32 {
        self.p
    }

    /// Whether it is in training mode.
    pub fn training(&self) -> bool {
        self.training
    }

    /// The probability in the mode that it is in.
    pub(super) fn current_p(&self) -> f32 {
        if self.training { self.p } else { 0.0 }
    }
}

/// PyTorch's probability of 0.5.
impl Default for Dropout {
    fn default() -> Self {
        Self::new(0.5)
    }
}

impl Forward for Dropout {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.dropped(self.current_p()))
    }
}
