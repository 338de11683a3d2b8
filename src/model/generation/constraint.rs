//! [`Constraint`]: a rule for which tokens may come next.

use std::fmt;
use std::sync::Arc;

use crate::Result;

/// Restricts one sequence, and follows it token by token.
///
/// Give it to [`GenerateOptions::constraint`](super::GenerateOptions::constraint). An error from
/// it ends that sequence alone.
///
/// ```
/// use ggml_torch::model::{Constraint, GenerateOptions, Model, Session};
///
/// /// Allows only these tokens, each once.
/// #[derive(Clone)]
/// struct Shuffle(Vec<u32>);
///
/// impl Constraint for Shuffle {
///     fn mask(&mut self, logits: &mut [f32]) -> ggml_torch::Result<()> {
///         let others = (0..).zip(logits).filter(|(token, _)| !self.0.contains(token));
///         others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
///         Ok(())
///     }
///     fn accept(&mut self, token: u32) -> ggml_torch::Result<()> {
///         self.0.retain(|&left| left != token);
///         Ok(())
///     }
///     fn is_complete(&self) -> bool {
///         self.0.is_empty()
///     }
/// }
///
/// let model = Model::open(&ggml_torch::Context::cpu()?, "tests/data/generation/model.gguf")?;
/// let options = GenerateOptions::new().constraint(Shuffle(vec![20, 21, 22]));
/// let mut tokens = Session::new(&model).generate(&[1], &options)?.finish()?.tokens;
/// tokens.sort();
/// assert_eq!(tokens, [20, 21, 22]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub trait Constraint: Send + Sync {
    /// Sets the logit of each token that may not come next to -inf, end tokens included. It runs
    /// after the processors and penalties of [`Sampling`](super::Sampling).
    fn mask(&mut self, logits: &mut [f32]) -> Result<()>;

    /// A quick test of one token, for a constraint whose mask takes long. As in llama.cpp, a token
    /// is first chosen freely, and only if this is false is it chosen again under the mask.
    fn surely_allows(&mut self, _token: u32) -> bool {
        false
    }

    /// A token to take the place of the chosen `token`, after which only `remaining` more may come,
    /// so that the text can still be completed. The generation then ends with its limit as the
    /// [reason](super::StopReason), even if it is complete.
    fn steer(&mut self, _token: u32, _remaining: usize) -> Option<u32> {
        None
    }

    /// Moves past the token that was chosen.
    fn accept(&mut self, token: u32) -> Result<()>;

    /// Whether nothing may follow the last token. The generation then ends with
    /// [`StopReason::Complete`](super::StopReason::Complete).
    fn is_complete(&self) -> bool {
        false
    }
}

/// A constraint that can be cloned in its box, for a sequence that forks.
pub(super) trait Forkable: Constraint {
    fn fork(&self) -> Box<dyn Forkable>;
}

impl<C: Constraint + Clone + 'static> Forkable for C {
    fn fork(&self) -> Box<dyn Forkable> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn Forkable> {
    fn clone(&self) -> Self {
        (**self).fork()
    }
}

/// Makes each sequence's own copy of a constraint.
#[derive(Clone)]
pub(super) struct ConstraintSource(Arc<dyn Forkable>);

impl ConstraintSource {
    pub fn new(constraint: impl Constraint + Clone + 'static) -> Self {
        Self(Arc::new(constraint))
    }

    pub fn start(&self) -> Box<dyn Forkable> {
        self.0.fork()
    }
}

impl fmt::Debug for ConstraintSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}
