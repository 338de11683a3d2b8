//! Putting a module's tensors on devices.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::load::trained_like;
use super::slots;
use crate::device::BufferUsage;
use crate::nn::Module;
use crate::nn::derived::MemberMut;
use crate::{Backend, BackendBuffer, Result, Tensor};

/// Moves each tensor to the backend that `resolve` gives for its key.
pub(super) fn place(root: MemberMut<'_>, resolve: &dyn Fn(&str) -> Option<Backend>) -> Result<()> {
    let mut moved = HashMap::new();
    for slot in slots(root) {
        let Some(backend) = resolve(&slot.key) else { continue };
        let key = (slot.tensor.identity(), backend.name().to_owned());
        let sent = match moved.entry(key) {
            Entry::Occupied(earlier) => earlier.into_mut(),
            Entry::Vacant(first) => {
                let sent = slot.tensor.sent_to(&backend)?;
                first.insert(trained_like(sent, slot.tensor))
            }
        };
        *slot.tensor = sent.clone();
    }
    Ok(())
}

impl BackendBuffer {
    /// A buffer of just the size for the parameters and buffers of `module`, which move into it.
    pub fn for_module(backend: &Backend, module: &dyn Module) -> Result<Self> {
        let tensors = [module.parameters(), module.buffers()].concat();
        let bases: Vec<_> = tensors.iter().map(Tensor::whole).collect();
        Self::for_tensors(backend, &bases, BufferUsage::Weights)
    }
}
