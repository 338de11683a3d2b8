//! [`Session`]: one sequence on a shared model.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::beam_search::Search;
use super::draft_model::DraftModel;
use super::prefix_cache::PrefixCache;
use super::progress::Progress;
use super::stream::{Decoding, Strategy};
use super::{
    Completion, GenerateOptions, Generation, OwnedGeneration, Perplexity, engine, perplexity,
};
use crate::model::{Model, SoftTokens};
use crate::nn::KvCache;
use crate::text::Tokenizer;
use crate::{DType, Error, Result, Tensor};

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
    pub(super) model: M,
    pub(super) state: SessionState,
    capacity: usize,
}

/// All that a generation changes.
#[derive(Clone)]
pub(super) struct SessionState {
    pub tokens: Vec<u32>,
    /// Keeps those in `tokens` valid.
    pub soft_tokens: Vec<(usize, SoftTokens)>,
    /// What the encoder was given.
    pub input: Option<Tensor>,
    pub prefix: PrefixCache,
    pub draft_model: Option<DraftModel>,
}

impl<M: Deref<Target = Model>> Session<M> {
    /// An empty session, with an F16 cache and the model's context length as its capacity.
    pub fn new(model: M) -> Self {
        let (prefix, capacity) = (PrefixCache::new(KvCache::new()), model.capacity(None));
        let (tokens, soft_tokens, input, draft_model) = Default::default();
        let state = SessionState { tokens, soft_tokens, input, prefix, draft_model };
        Self { model, state, capacity }
    }

    /// Sets the most tokens that the session takes. Memory is used only as they arrive. It may
    /// pass the context length, but stops at the model's [`max_length`](crate::model::CausalLm::max_length).
    #[must_use]
    pub fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity: self.model.capacity(Some(capacity)), ..self }
    }

    /// Sets the type of the cache: F16, F32 or [Q8_0](KvCache::with_dtype).
    pub fn with_cache_dtype(mut self, dtype: DType) -> Result<Self> {
        self.state.prefix = PrefixCache::new(KvCache::with_dtype(dtype)?);
        if let Some(input) = &self.state.input {
            self.state.prefix = self.state.prefix.for_input(&self.model, input)?;
        }
        Ok(self)
    }

    /// Has a smaller model with the same vocabulary guess up to `max_tokens` ahead, which one pass
    /// of this one checks. The tokens are the same but for near-ties. Batches do not speculate.
    ///
    /// ```no_run
    /// use ggml_torch::model::{Model, Session};
    ///
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let (large, small) = (Model::open(&ctx, "large.gguf")?, Model::open(&ctx, "small.gguf")?);
    /// let session = Session::new(&large).with_draft_model(small, 8)?;
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn with_draft_model(
        mut self,
        model: impl Into<Arc<Model>>,
        max_tokens: usize,
    ) -> Result<Self> {
        let mut draft_model = DraftModel::new(model.into(), &self.model, max_tokens)?;
        self.state.input.iter().try_for_each(|input| draft_model.encode(input))?;
        self.state.draft_model = Some(draft_model);
        Ok(self)
    }

    /// The most tokens that the session takes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The sequence so far: the last prompt, and what was generated or fed after it.
    pub fn tokens(&self) -> &[u32] {
        &self.state.tokens
    }

    /// Forgets the sequence. What was [encoded](Self::encode) stays.
    pub fn reset(&mut self) {
        self.state.tokens.clear();
        self.state.soft_tokens.clear();
        self.state.prefix.reset();
    }

    /// Makes `prompt` the sequence and computes its cache, for later prompts to start with.
    pub fn prefill(&mut self, prompt: &[u32]) -> Result<()> {
        let soft_tokens = self.check(prompt)?;
        self.state.prefix.prefill(&self.model, prompt)?;
        prompt.clone_into(&mut self.state.tokens);
        self.state.soft_tokens = soft_tokens;
        Ok(())
    }

    /// Adds `tokens` to the sequence, and returns their logits as `[tokens, vocab_size]`.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let sequence = [&self.state.tokens, tokens].concat();
        let soft_tokens = self.check(&sequence)?;
        let logits = self.state.prefix.logits(&self.model, &sequence, tokens.len(), None)?;
        (self.state.tokens, self.state.soft_tokens) = (sequence, soft_tokens);
        self.model.context().tensor(&logits, (tokens.len(), self.model.module().vocab_size()))
    }

    /// Makes `prompt` the sequence, and continues it.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'_>> {
        let decoding = self.start(prompt, options)?;
        Ok(Generation::new(&self.model, &mut self.state, decoding))
    }

    /// [`generate`](Self::generate), for a generation that must outlive this scope, as one that is
    /// returned or sent to a thread does. If it fails the session is gone: clone it first to keep it.
    pub fn into_generation(
        mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<OwnedGeneration<M>> {
        let decoding = self.start(prompt, options)?;
        Ok(OwnedGeneration::new(self, decoding))
    }

    /// All the texts that the options' [`beams`](GenerateOptions::beams) find, best first: as many
    /// as there are beams, if so many can be written. The sequence becomes the best one.
    pub fn beam_search(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Vec<Completion>> {
        if options.beams.is_none() {
            return Err(Error::InvalidArgument("the options ask for no `beams`".into()));
        }
        self.start(prompt, options)?.finish(&self.model, &mut self.state)
    }

    /// Continues several prompts, of any lengths, together: each pass over the weights gives a
    /// token for every one. Each reuses what this session holds.
    ///
    /// With F32 weights and an F32 cache, a row comes out as it would alone, but for near-ties. With
    /// other types, rounding depends on the number of rows, so a row may part from its single run.
    ///
    /// With [`beams`](GenerateOptions::beams), the prompts are searched one after another.
    pub fn generate_batch(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Vec<Completion>> {
        if options.beams.is_some() {
            let search = |prompt: &[u32]| {
                let (model, state) = (&*self.model, self.state.clone());
                let mut fork = Session { model, state, capacity: self.capacity };
                fork.generate(prompt, options)?.finish()
            };
            return prompts.iter().map(AsRef::as_ref).map(search).collect();
        }
        engine::generate_batch(&self.model, &self.state.prefix, prompts, options, self.capacity)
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
        if window > self.capacity {
            return Err(Error::ContextFull { tokens: window, capacity: self.capacity });
        }
        perplexity::estimates(&self.model, &mut self.state.prefix, tokenizer, text, window)
    }

    fn start(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Strategy> {
        let each = GenerateOptions { beams: None, ..options.clone() };
        let progress = Progress::new(&self.model, prompt, &each, self.capacity)?;
        let soft_tokens = progress.soft_tokens.clone();
        let strategy = match options.beams {
            Some(beams) => Strategy::beams(Search::new(beams, progress, options)?),
            None => Strategy::single(Decoding::new(progress, options)),
        };
        prompt.clone_into(&mut self.state.tokens);
        self.state.soft_tokens = soft_tokens;
        Ok(strategy)
    }

    /// Gives its soft tokens, if the session can take it.
    pub(super) fn check(&self, sequence: &[u32]) -> Result<Vec<(usize, SoftTokens)>> {
        self.model.check_sequence(sequence, self.capacity)?;
        self.model.soft_tokens_in(sequence)
    }
}

impl<M> fmt::Debug for Session<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Session").field("tokens", &self.state.tokens.len()))
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
