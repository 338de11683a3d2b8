//! [`Session`]: one sequence on a shared model.

use std::fmt;
use std::ops::Deref;

use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use super::{Completion, GenerateOptions, Generation, Perplexity, batch, perplexity};
use crate::model::Model;
use crate::nn::KvCache;
use crate::text::Tokenizer;
use crate::{DType, Error, Result, Tensor, fallible};

/// A sequence of tokens and its KV cache. `M` is how the session holds its model, such as `&Model`
/// or `Arc<Model>`; any number of sessions, on any threads, can share one.
///
/// A prompt is always the whole sequence. The session computes only the part that differs from
/// what it holds, so a conversation costs each turn once. A clone shares the cache until one of
/// the two adds to it. An error leaves the session usable. All of this holds for a model with
/// recurrent state too, which replays from the nearest of a few snapshots.
///
/// ```no_run
/// use ggml_torch::model::{GenerateOptions, Model, Sampling, Session};
/// use ggml_torch::{Context, text::Tokenizer};
///
/// let model = Model::open(&Context::cpu()?, "model.gguf")?;
/// let tokenizer = Tokenizer::open("model.gguf")?;
/// let options = GenerateOptions::new().tokenizer(&tokenizer).sampling(Sampling::random());
///
/// let mut session = Session::new(&model);
/// for step in session.generate(&tokenizer.encode("Once upon a time", true)?, &options)? {
///     print!("{}", step?.text);
/// }
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone)]
pub struct Session<M> {
    model: M,
    tokens: Vec<u32>,
    prefix: PrefixCache,
    capacity: usize,
}

impl<M: Deref<Target = Model>> Session<M> {
    /// An empty session, with an F16 cache and the model's context length as its capacity.
    pub fn new(model: M) -> Self {
        let (prefix, capacity) =
            (PrefixCache::new(KvCache::new()), model.module().context_length());
        Self { model, tokens: Vec::new(), prefix, capacity }
    }

    /// Sets the most tokens that the session takes. Memory is used only as they arrive. It may
    /// pass the context length, but stops at the model's [`max_length`](crate::model::CausalLm::max_length).
    #[must_use]
    pub fn with_capacity(self, capacity: usize) -> Self {
        let capacity = capacity.min(self.model.module().max_length().unwrap_or(capacity));
        Self { capacity, ..self }
    }

    /// Sets the type of the cache, F16 or F32.
    pub fn with_cache_dtype(self, dtype: DType) -> Result<Self> {
        Ok(Self { prefix: PrefixCache::new(KvCache::with_dtype(dtype)?), ..self })
    }

    /// The most tokens that the session takes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The sequence so far: the last prompt, and what was generated or fed after it.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets the sequence.
    pub fn reset(&mut self) {
        self.tokens.clear();
        self.prefix.reset();
    }

    /// Makes `prompt` the sequence and computes its cache, for later prompts to start with.
    pub fn prefill(&mut self, prompt: &[u32]) -> Result<()> {
        self.check(prompt)?;
        self.prefix.prefill(&self.model, prompt)?;
        prompt.clone_into(&mut self.tokens);
        Ok(())
    }

    /// Adds `tokens` to the sequence, and returns their logits as `[tokens, vocab_size]`.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let sequence = [&self.tokens, tokens].concat();
        self.check(&sequence)?;
        let logits = self.prefix.logits(&self.model, &sequence, tokens.len(), None)?;
        self.tokens = sequence;
        self.model.context().tensor(&logits, (tokens.len(), self.model.module().vocab_size()))
    }

    /// Makes `prompt` the sequence, and continues it.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let progress = self.start(prompt, options)?;
        prompt.clone_into(&mut self.tokens);
        Ok(Generation::new(&self.model, &mut self.prefix, &mut self.tokens, progress, options))
    }

    /// Continues several prompts, of any lengths, together: each pass over the weights gives a
    /// token for every one. Each reuses what this session holds.
    ///
    /// With F32 weights and an F32 cache, a row comes out as it would alone, but for near-ties. With
    /// other types, rounding depends on the number of rows, so a row may part from its single run.
    pub fn generate_batch(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Vec<Completion>> {
        /// More than a sequence takes outside its tokens and its tensors.
        const BOOKKEEPING: usize = 4 << 10;
        let bytes = |prompt: &[u32]| size_of_val(prompt) + BOOKKEEPING;
        fallible::probe(
            prompts.iter().map(AsRef::as_ref).map(bytes).fold(0, usize::saturating_add),
        )?;
        let row = |prompt: &[u32]| Ok((prompt.to_vec(), self.start(prompt, options)?));
        let rows = prompts.iter().map(AsRef::as_ref).map(row).collect::<Result<_>>()?;
        batch::generate(&self.model, &self.prefix, rows, options.cancel.as_ref())
    }

    /// The perplexity of `text`, as `llama-perplexity` measures it: the text is cut into windows
    /// of `window` tokens, and the second half of each is scored. Each item is the estimate after
    /// one more window, so the last is the result.
    pub fn perplexity<'a>(
        &'a mut self,
        tokenizer: &Tokenizer,
        text: &str,
        window: usize,
    ) -> Result<impl ExactSizeIterator<Item = Result<Perplexity>> + use<'a, M>> {
        self.check_length(window)?;
        perplexity::estimates(&self.model, &mut self.prefix, tokenizer, text, window)
    }

    fn start(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Progress> {
        if prompt.is_empty() {
            return Err(Error::InvalidArgument("the prompt is empty".into()));
        }
        self.check(prompt)?;
        // The last token is never fed back, so it needs no room.
        Progress::new(&self.model, options, (self.capacity - prompt.len()).saturating_add(1))
    }

    fn check(&self, sequence: &[u32]) -> Result<()> {
        self.check_length(sequence.len())?;
        self.model.check_tokens(sequence)
    }

    fn check_length(&self, tokens: usize) -> Result<()> {
        let capacity = self.capacity;
        if tokens > capacity { Err(Error::ContextFull { tokens, capacity }) } else { Ok(()) }
    }
}

impl<M> fmt::Debug for Session<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Session").field("tokens", &self.tokens.len()))
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
