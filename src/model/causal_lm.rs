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

    /// Hidden states after the last norm, if [`logits`](Self::logits) begins with one: what
    /// transformers calls `last_hidden_state`. Embeddings are pooled from it.
    fn last_hidden_state(&self, hidden: &Tensor) -> Tensor {
        hidden.clone()
    }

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

    /// For an encoder-decoder, whose decoder is [`forward`](Self::forward): runs the encoder on
    /// `input`, and gives each layer of `cache` its keys and values with
    /// [`set_cross`](crate::nn::LayerCache::set_cross).
    /// [`Session::encode`](super::Session::encode) calls it.
    ///
    /// ```
    /// use ggml_torch::model::{CausalLm, GenerateOptions, Model, Session};
    /// use ggml_torch::nn::{Embedding, Forward, KvCache, Module, MultiheadAttention};
    /// use ggml_torch::{AttentionOptions, Context, Tensor};
    ///
    /// #[derive(Module)]
    /// struct Captioner {
    ///     embed: Embedding,
    ///     own: MultiheadAttention,
    ///     cross: MultiheadAttention,
    /// }
    ///
    /// impl CausalLm for Captioner {
    ///     fn encode(&self, patches: &Tensor, cache: &mut KvCache) {
    ///         self.cross.set_cross(&patches.tanh(), cache.layer(0));
    ///     }
    ///     fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
    ///         let (mut x, plain) = (self.embed.forward(tokens), AttentionOptions::new());
    ///         x += self.own.forward_cached(&x, positions, cache.layer(0), &plain);
    ///         &x + self.cross.forward_cross(&x, positions, cache.layer(0), &plain)
    ///     }
    ///     fn logits(&self, hidden: &Tensor) -> Tensor { hidden.linear(&self.embed.weight, None) }
    ///     fn vocab_size(&self) -> usize { 10 }
    ///     fn context_length(&self) -> usize { 64 }
    /// }
    ///
    /// let ctx = Context::cpu()?;
    /// let [own, cross] = [(); 2].map(|()| MultiheadAttention::new(&ctx, 16, 2));
    /// let model = Model::new(&ctx, Captioner { embed: Embedding::new(&ctx, 10, 16), own, cross });
    ///
    /// let mut session = Session::new(&model);
    /// session.encode(&ctx.randn((1, 49, 16)))?;
    /// let caption = session.generate(&[0], &GenerateOptions::new().max_tokens(5))?.finish()?;
    /// assert_eq!(caption.tokens.len(), 5);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    fn encode(&self, _input: &Tensor, _cache: &mut KvCache) {}

    /// The embeddings `[batch, time, width]` of `tokens`, as transformers' `get_input_embeddings()`
    /// gives them. With [`forward_embeddings`](Self::forward_embeddings), it lets a prompt hold
    /// [`SoftTokens`](super::SoftTokens).
    fn input_embeddings(&self, _tokens: &Tensor) -> Option<Tensor> {
        None
    }

    /// [`forward`](Self::forward) from [`input_embeddings`](Self::input_embeddings), some of which
    /// have been replaced. For those, `tokens` has 0.
    fn forward_embeddings(
        &self,
        _embeddings: &Tensor,
        _tokens: &Tensor,
        _positions: &Tensor,
        _cache: &mut KvCache,
    ) -> Option<Tensor> {
        None
    }

    /// [`forward_embeddings`](Self::forward_embeddings) for a sequence longer than
    /// [`short_length`](Self::short_length).
    fn forward_embeddings_long(
        &self,
        embeddings: &Tensor,
        tokens: &Tensor,
        positions: &Tensor,
        cache: &mut KvCache,
    ) -> Option<Tensor> {
        self.forward_embeddings(embeddings, tokens, positions, cache)
    }
}
