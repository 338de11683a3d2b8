//! [`CausalLm`]: what generation needs of a module.

use crate::Tensor;
use crate::nn::{KvCache, Module};

/// A module that predicts each token from those before it.
pub trait CausalLm: Module {
    /// The hidden states `[batch, time, width]` of `tokens` at `positions`, which are both
    /// `[batch, time]`. The tokens follow those in `cache`, and are added to it.
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor;

    /// The logits `[batch, time, vocab_size]` of hidden states. It is apart from
    /// [`forward`](Self::forward) so that only the wanted positions pay for it.
    fn logits(&self, hidden: &Tensor) -> Tensor;

    /// How many tokens the model knows.
    fn vocab_size(&self) -> usize;

    /// The longest sequence that the model was trained for.
    fn context_length(&self) -> usize;

    /// The longest sequence that the model can take at all, as with a table of positions.
    fn max_length(&self) -> Option<usize> {
        None
    }

    /// For a model that treats a sequence differently once it is longer than some length, as
    /// Phi-3 does: that length. A longer sequence goes through
    /// [`forward_long`](Self::forward_long) from its first token.
    fn short_length(&self) -> Option<usize> {
        None
    }

    /// [`forward`](Self::forward) for a sequence longer than [`short_length`](Self::short_length).
    fn forward_long(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.forward(tokens, positions, cache)
    }
}
