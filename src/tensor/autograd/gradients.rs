//! The result of a backward pass.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;

use crate::{Result, Tensor};

/// A gradient for each leaf that [`Tensor::backward`] reached.
///
/// A leaf that is used several times, as a tied weight is, has the sum of its gradients.
///
/// ```
/// use ggml_torch::{Context, Gradients};
///
/// let ctx = Context::cpu()?;
/// let w = ctx.ones(2).requires_grad_(true);
/// let mut grads = Gradients::new();
/// for batch in [[3.0, 0.0], [0.0, 4.0]] {
///     grads.accumulate((&w * ctx.tensor(&batch, 2)?).sum(..).backward()?)?;
/// }
/// assert_eq!(grads[&w].to_vec::<f32>()?, [3.0, 4.0]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Gradients {
    /// By the serial number of the leaf.
    of_leaves: BTreeMap<u64, Tensor>,
    /// Losses and norms, which would cost a run of their own if they were read afterwards.
    by_products: Vec<Tensor>,
}

impl Gradients {
    /// No gradients yet, to [`accumulate`](Self::accumulate) into.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn of(loss: &Tensor, of_leaves: BTreeMap<u64, Tensor>) -> Self {
        Self { of_leaves, by_products: vec![loss.clone()] }
    }

    /// The gradient of `leaf`, unless it is no leaf or the loss does not depend on it.
    pub fn get(&self, leaf: &Tensor) -> Option<&Tensor> {
        self.of_leaves.get(&leaf.view.node.serial).filter(|_| leaf.is_leaf())
    }

    /// Computes the gradients and their loss in one run.
    pub fn eval(&self) -> Result<()> {
        self.eval_with(self.of_leaves.values())
    }

    /// Computes the loss in the same run as `tensors`, which follow from the gradients.
    pub(crate) fn eval_with<'a>(&'a self, tensors: impl Iterator<Item = &'a Tensor>) -> Result<()> {
        let all = Vec::from_iter(tensors.chain(&self.by_products));
        all.first().map_or(Ok(()), |first| first.context.eval(all.iter().copied()))
    }

    /// Adds the gradients of another batch, and computes the sums so that its graph can be freed.
    ///
    /// For a mean over `n` batches, divide each loss by `n`. After an error, `self` is unchanged.
    pub fn accumulate(&mut self, mut other: Self) -> Result<()> {
        for (&serial, own) in &self.of_leaves {
            let sum = other.of_leaves.get(&serial).map_or_else(|| own.clone(), |new| own + new);
            other.of_leaves.insert(serial, sum);
        }
        other.by_products.extend(self.by_products.iter().cloned());
        other.eval()?;
        *self = Self { of_leaves: other.of_leaves, by_products: Vec::new() };
        Ok(())
    }

    /// Scales the gradients down, if need be, so that together their 2-norm is at most `max_norm`.
    ///
    /// Returns the norm that they had, unless there are none.
    #[track_caller]
    pub fn clip_grad_norm_(&mut self, max_norm: f32) -> Option<Tensor> {
        assert!(max_norm >= 0.0, "clip_grad_norm_: the limit {max_norm} is not a norm");
        let squares = Vec::from_iter(self.of_leaves.values().map(|g| (g * g).sum(..)));
        let norm = squares.first().map(|_| Tensor::stack(&squares, 0).sum(..).sqrt())?;
        let factor = (max_norm / (&norm + 1e-6)).minimum(1.0);
        self.of_leaves.values_mut().for_each(|gradient| *gradient *= &factor);
        self.by_products.push(norm.clone());
        Some(norm)
    }

    /// Limits each element of each gradient to `-limit..=limit`.
    #[track_caller]
    pub fn clip_grad_value_(&mut self, limit: f32) {
        assert!(limit >= 0.0, "clip_grad_value_: the limit {limit} is not a magnitude");
        self.of_leaves.values_mut().for_each(|gradient| *gradient = gradient.clamp(-limit, limit));
    }
}

/// Panics where [`Gradients::get`] gives `None`.
impl Index<&Tensor> for Gradients {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, leaf: &Tensor) -> &Tensor {
        let why = if leaf.is_leaf() { "the loss does not depend on it" } else { "it is no leaf" };
        match self.get(leaf) {
            Some(gradient) => gradient,
            None => panic!("a tensor of shape {:?} has no gradient: {why}", leaf.sizes()),
        }
    }
}

/// Shows shapes, and evaluates nothing.
impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gradients ")?;
        f.debug_list().entries(self.of_leaves.values().map(Tensor::sizes)).finish()
    }
}
