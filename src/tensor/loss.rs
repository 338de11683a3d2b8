//! Loss functions.

use super::promote::common_sizes;
use super::{Int, Tensor};

/// How the losses of single elements become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, which is the default.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They stay apart.
    None,
    /// Their sum, divided by the size of the first dimension.
    BatchMean,
}

/// The options of [`Tensor::cross_entropy_with`] and [`Tensor::nll_loss_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyOptions {
    weight: Option<Tensor>,
    ignore_index: i64,
    label_smoothing: f32,
    reduction: Reduction,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self { weight: None, ignore_index: -100, label_smoothing: 0.0, reduction: Reduction::Mean }
    }
}

impl CrossEntropyOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A weight for each class.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// The target that counts for nothing. The default is -100.
    pub fn ignore_index(self, index: impl Int) -> Self {
        Self { ignore_index: index.int(), ..self }
    }

    /// The share of each target that is spread evenly over all classes. The default is 0.
    #[track_caller]
    pub fn label_smoothing(self, share: f32) -> Self {
        assert!((0.0..=1.0).contains(&share), "label_smoothing is {share}, not within [0, 1]");
        Self { label_smoothing: share, ..self }
    }

    /// How the losses are combined. The default is their mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Tensor {
    /// The mean cross-entropy of the logits `[classes]` or `[batch, classes, ..]`.
    ///
    /// `target` holds class numbers, of which -100 is ignored, or probabilities in the shape of the
    /// logits. A class out of range fails the evaluation.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let loss = ctx.zeros((2, 4)).cross_entropy(&ctx.tensor(&[3, -100], 2)?);
    /// approx::assert_relative_eq!(loss.item::<f32>()?, 4f32.ln());
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(&self, target: &Self) -> Self {
        self.cross_entropy_with(target, &CrossEntropyOptions::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with class weights, smoothing or another reduction.
    #[track_caller]
    pub fn cross_entropy_with(&self, target: &Self, options: &CrossEntropyOptions) -> Self {
        self.class_loss("cross_entropy", true, target, options)
    }

    /// [`cross_entropy`](Self::cross_entropy) of log-probabilities, for a `target` of class numbers.
    #[track_caller]
    pub fn nll_loss(&self, target: &Self) -> Self {
        self.nll_loss_with(target, &CrossEntropyOptions::new())
    }

    /// [`nll_loss`](Self::nll_loss) with class weights or another reduction.
    #[track_caller]
    pub fn nll_loss_with(&self, target: &Self, options: &CrossEntropyOptions) -> Self {
        let dtype = target.dtype();
        assert!(!dtype.is_floating_point(), "nll_loss: the target is {dtype}, not class numbers");
        self.class_loss("nll_loss", false, target, options)
    }

    #[track_caller]
    fn class_loss(
        &self,
        op: &str,
        of_logits: bool,
        target: &Self,
        options: &CrossEntropyOptions,
    ) -> Self {
        let axis = self.existing_axis(op, (self.dim() > 1).into());
        let (classes, is_soft) = (self.sizes()[axis], target.dtype().is_floating_point());
        let positions = self.layout().select(axis, 0).sizes;
        assert!(
            target.sizes() == if is_soft { self.sizes() } else { &positions },
            "{op}: a {} target of shape {:?} does not fit logits of {:?}",
            target.dtype(),
            target.sizes(),
            self.sizes()
        );
        let mut terms = self.floats_only(op).movedim(axis, -1);
        if of_logits {
            terms = terms.log_softmax(-1);
        }
        if let Some(weight) = &options.weight {
            let sizes = weight.sizes();
            assert!(sizes == [classes], "{op}: weights {sizes:?} for {classes} classes");
            terms *= weight;
        }
        let smoothed = |losses: Self| match options.label_smoothing {
            0.0 => losses,
            share => losses * (1.0 - share) - terms.mean(-1) * share,
        };
        if is_soft {
            return smoothed(-(&terms * target.movedim(axis, -1)).sum(-1))
                .reduced(options.reduction);
        }
        let ignored = target.eq(options.ignore_index);
        let target = target.masked_fill(&ignored, 0);
        let losses = smoothed(-terms.gather(-1, &target.unsqueeze(-1)).select(-1, 0));
        let losses = losses.masked_fill(&ignored, 0);
        if options.reduction != Reduction::Mean {
            return losses.reduced(options.reduction);
        }
        let weights = match &options.weight {
            Some(weight) => weight.index_select(0, &target.flat()).view_as(&target),
            None => self.context.ones(()),
        };
        losses.sum(..) / weights.masked_fill(&ignored, 0).sum(..)
    }

    /// The mean of the squared differences from `target`.
    #[track_caller]
    pub fn mse_loss(&self, target: &Self) -> Self {
        self.mse_loss_with(target, Reduction::Mean)
    }

    /// The squared differences from `target`, combined by `reduction`.
    #[track_caller]
    pub fn mse_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        let sizes = common_sizes("mse_loss", self.sizes(), target.sizes());
        (self.float().broadcast(&sizes) - target).square().reduced(reduction)
    }

    #[track_caller]
    pub(super) fn reduced(self, reduction: Reduction) -> Self {
        match reduction {
            Reduction::Mean => self.mean(..),
            Reduction::Sum => self.sum(..),
            Reduction::None => self,
            Reduction::BatchMean => self.sum(..) / self.sizes().first().copied().unwrap_or(1),
        }
    }
}
