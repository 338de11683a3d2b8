//! [`Model`]: a language model that is ready to generate.

use std::fmt;

use super::{CausalLm, GenerateOptions, Origin, Session, StopReason, soft_tokens};
use crate::{Context, Error, Result};

/// A [`CausalLm`] with its context and its end tokens.
///
/// Generating never changes it: all that does change is in a [`Session`], so threads can share
/// one model.
pub struct Model {
    context: Context,
    module: Box<dyn CausalLm>,
    end_tokens: Vec<u32>,
    pub(super) soft_tokens: soft_tokens::Registry,
    pub(crate) origin: Origin,
}

impl Model {
    /// A model with no end tokens. `module`'s tensors must belong to `context`.
    ///
    /// The module is put in inference mode: see [`Module::train`](crate::nn::Module::train).
    pub fn new(context: &Context, module: impl CausalLm) -> Self {
        Self::from_box(context, Box::new(module))
    }

    pub(crate) fn from_box(context: &Context, mut module: Box<dyn CausalLm>) -> Self {
        module.eval();
        let (end_tokens, soft_tokens, origin) = Default::default();
        Self { context: context.clone(), module, end_tokens, soft_tokens, origin }
    }

    /// The context that the model computes in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The module. Cast it to `&dyn Any` to get back its own type.
    pub fn module(&self) -> &dyn CausalLm {
        &*self.module
    }

    /// The module, for changing its weights.
    pub fn module_mut(&mut self) -> &mut dyn CausalLm {
        &mut *self.module
    }

    /// The tokens at which a generation ends. Loading a checkpoint sets those that it declares.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Replaces the [`end_tokens`](Self::end_tokens).
    pub fn set_end_tokens(&mut self, tokens: impl Into<Vec<u32>>) {
        self.end_tokens = tokens.into();
    }

    /// The `count` greedy tokens that follow `prompt`, or fewer if an end token comes first.
    /// A [`Session`] streams, samples and keeps its cache.
    pub fn generate(&self, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
        let mut session = Session::new(self);
        let done = session.generate(prompt, &GenerateOptions::new().max_tokens(count))?.finish()?;
        if done.stop == StopReason::ContextFull {
            let tokens = prompt.len().saturating_add(count);
            return Err(Error::ContextFull { tokens, capacity: session.capacity() });
        }
        Ok(done.tokens)
    }

    /// The most tokens in a sequence, if `wanted` are asked for.
    pub(super) fn capacity(&self, wanted: Option<usize>) -> usize {
        let most = self.module.max_length().unwrap_or(usize::MAX);
        wanted.map_or_else(|| self.module.context_length(), |wanted| wanted.min(most))
    }

    pub(super) fn check_sequence(&self, sequence: &[u32], capacity: usize) -> Result<()> {
        if sequence.len() > capacity {
            return Err(Error::ContextFull { tokens: sequence.len(), capacity });
        }
        self.check_tokens(sequence)
    }

    pub(super) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        self.soft_tokens_in(tokens).map(drop)
    }

    /// Whether a sequence of this length goes through [`CausalLm::forward_long`].
    pub(super) fn is_long(&self, length: usize) -> bool {
        self.module.short_length().is_some_and(|short| length > short)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Model").field("vocab_size", &self.module.vocab_size()))
            .field("context_length", &self.module.context_length())
            .field("end_tokens", &self.end_tokens)
            .finish_non_exhaustive()
    }
}
