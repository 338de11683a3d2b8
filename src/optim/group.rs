//! Settings for some of the parameters.

use std::fmt;
use std::sync::Arc;

use super::non_negative;
use super::state::Filter;
use crate::Tensor;

/// Parameters with a learning rate or a weight decay of their own.
///
/// ```
/// use ggml_torch::optim::{AdamW, Optimizer, ParamGroup};
///
/// let optimizer = AdamW::new(1e-3)
///     .param_group(ParamGroup::new(|key, _| key.starts_with("backbone.")).lr_scale(0.1))
///     .param_group(ParamGroup::new(|_, weight| weight.dim() < 2).weight_decay(0.0));
/// ```
#[derive(Clone)]
#[must_use]
pub struct ParamGroup {
    pub(super) holds: Arc<Filter>,
    pub(super) lr_scale: Option<f64>,
    pub(super) weight_decay: Option<f64>,
}

impl ParamGroup {
    /// The parameters that `filter` accepts, by key and value.
    pub fn new(filter: impl Fn(&str, &Tensor) -> bool + Send + Sync + 'static) -> Self {
        Self { holds: Arc::new(filter), lr_scale: None, weight_decay: None }
    }

    /// Their learning rate as a multiple of the optimizer's, so that it follows a schedule.
    #[track_caller]
    pub fn lr_scale(self, scale: f64) -> Self {
        Self { lr_scale: Some(non_negative("the scale of the learning rate", scale)), ..self }
    }

    /// Their weight decay, in place of the optimizer's.
    #[track_caller]
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { weight_decay: Some(non_negative("the weight decay", decay)), ..self }
    }
}

impl fmt::Debug for ParamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParamGroup")
            .field("lr_scale", &self.lr_scale)
            .field("weight_decay", &self.weight_decay)
            .finish_non_exhaustive()
    }
}
