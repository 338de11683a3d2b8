//! Giving an encoder-decoder its input.

use std::ops::Deref;

use super::Session;
use super::prefix_cache::PrefixCache;
use crate::model::Model;
use crate::{Error, Result, Tensor, no_grad};

impl<M: Deref<Target = Model>> Session<M> {
    /// Runs the encoder of an encoder-decoder on `input`, a batch of one, and forgets the sequence.
    ///
    /// Prompts are then the decoder's, and start with its start token. All of them, in forks,
    /// batches and beams too, read this input until the next call. After an error the session is as
    /// it was. [`CausalLm::encode`](crate::model::CausalLm::encode) has an example.
    pub fn encode(&mut self, input: &Tensor) -> Result<()> {
        let input = input.detach();
        input.check_context(self.model.context())?;
        input.eval()?;
        let prefix = self.state.prefix.for_input(&self.model, &input)?;
        if !prefix.cache.has_cross() {
            return Err(Error::Unsupported(
                "the model has no encoder: its `CausalLm::encode` calls no `set_cross`".into(),
            ));
        }
        self.state.draft_model.iter_mut().try_for_each(|draft| draft.encode(&input))?;
        self.reset();
        (self.state.prefix, self.state.input) = (prefix, Some(input));
        Ok(())
    }
}

impl PrefixCache {
    /// An empty one of the same type, with what the encoder makes of `input`, if there is one.
    pub fn for_input(&self, model: &Model, input: &Tensor) -> Result<Self> {
        let mut cache = self.cache.blank();
        no_grad(|| model.module().encode(input, &mut cache));
        if let Some(other) = cache.cross_tensors().find(|tensor| tensor.size(0) != 1) {
            let batch = other.size(0);
            return Err(Error::Shape(format!(
                "a session encodes one input, not a batch of {batch}"
            )));
        }
        model.context().eval(cache.cross_tensors())?;
        Ok(Self::new(cache))
    }
}
