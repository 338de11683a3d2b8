//! [`BeamSearch`].

use crate::model::generation::sampling::setters;
use crate::{Error, Result};

/// Looks for the likeliest whole text, by following several at once. Its answers are transformers'.
///
/// Give it to [`GenerateOptions::beams`](crate::model::GenerateOptions::beams). A text's score is
/// the sum of its tokens' log-probabilities, over its length to the power of the length penalty.
///
/// ```
/// use ggml_torch::model::{BeamSearch, GenerateOptions, Model, Session};
///
/// let model = Model::open(&ggml_torch::Context::cpu()?, "tests/data/generation/model.gguf")?;
/// let options = GenerateOptions::new().max_tokens(8).beams(BeamSearch::new(4).length_penalty(0.6));
/// let mut session = Session::new(&model);
///
/// let best = session.generate(&[1, 42], &options)?.finish()?;
/// let all = session.beam_search(&[1, 42], &options)?;
/// assert_eq!((all.len(), &all[0].tokens), (4, &best.tokens));
/// assert!(all[0].score > all[1].score);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BeamSearch {
    pub(super) width: usize,
    pub(super) length_penalty: f32,
    pub(super) early_stopping: EarlyStopping,
}

/// When a [`BeamSearch`] ends, once it has as many finished texts as beams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EarlyStopping {
    /// When the best running beam, scored at its present length, beats none of them. This is
    /// transformers' `False`.
    #[default]
    Heuristic,
    /// At once. This is transformers' `True`.
    Always,
    /// Only when no running beam can beat one of them. This is transformers' `"never"`.
    Never,
}

impl BeamSearch {
    /// Follows `num_beams` texts, with a length penalty of 1.
    pub fn new(num_beams: usize) -> Self {
        Self { width: num_beams, length_penalty: 1.0, early_stopping: EarlyStopping::Heuristic }
    }

    setters! {
        /// The power of a text's length that its score is divided by. More favours longer texts.
        length_penalty: f32,
        /// When the search ends.
        early_stopping: EarlyStopping,
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse = |why: &str| Err(Error::InvalidArgument(why.into()));
        match self {
            Self { width: 0, .. } => refuse("a beam search needs 1 beam or more"),
            _ if !self.length_penalty.is_finite() => refuse("the length penalty must be finite"),
            _ => Ok(()),
        }
    }

    pub(super) fn score(&self, log_prob: f32, length: usize) -> f32 {
        (f64::from(log_prob) / (length as f64).powf(self.length_penalty.into())) as f32
    }
}
