//! State dicts to and from files.

use std::path::Path;

use indexmap::IndexMap;

use super::{Checkpoint, Entry, Gguf, Metadata, StoredTensor, Writer};
use crate::nn::StateDict;
use crate::{Context, DType, Result, Tensor};

impl Checkpoint {
    /// Every tensor under its name in the file, in its stored type. Nothing is copied unless
    /// [`with_mmap`](Self::with_mmap) says so.
    pub fn state_dict(&self, ctx: &Context) -> Result<StateDict> {
        self.require_weights()?;
        load(ctx, self.tensors())
    }
}

impl Gguf {
    /// As [`Checkpoint::state_dict`].
    pub fn state_dict(&self, ctx: &Context) -> Result<StateDict> {
        load(ctx, self.tensors())
    }
}

fn load<'a>(ctx: &Context, tensors: impl Iterator<Item = &'a StoredTensor>) -> Result<StateDict> {
    let (mut state, mut aliases) = (StateDict::new(), Vec::new());
    for stored in tensors {
        let tensor = stored.load(ctx)?;
        aliases.extend(stored.aliases.iter().map(|alias| (alias, tensor.clone())));
        state.insert(stored.name(), tensor);
    }
    aliases.retain(|(alias, _)| state.get(alias).is_none());
    state.extend(aliases);
    Ok(state)
}

/// Writes a GGUF file, with each tensor in its own dtype. The file appears whole or not at all.
///
/// A tied tensor is stored once, under the first of its keys, and comes back under all of them.
///
/// ```
/// use ggml_torch::checkpoint::{Gguf, Metadata, save_gguf};
/// use ggml_torch::nn::{Linear, Module};
///
/// let (ctx, folder) = (ggml_torch::Context::cpu()?, tempfile::tempdir().unwrap());
/// let (saved, mut loaded) = (Linear::new(&ctx, 4, 2), Linear::new(&ctx, 4, 2));
/// let path = folder.path().join("linear.gguf");
///
/// save_gguf(&path, &Metadata::new(), &saved.state_dict())?;
/// loaded.load_state_dict(&Gguf::open(&path)?.state_dict(&ctx)?)?;
/// assert_eq!(loaded.weight, saved.weight);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn save_gguf(path: impl AsRef<Path>, metadata: &Metadata, state: &StateDict) -> Result<()> {
    save(state, Tensor::contiguous, |entries| Writer::gguf(path.as_ref(), metadata, entries))
}

/// As [`save_gguf`], for a safetensors file. It has no quantized types, so those become F32.
pub fn save_safetensors(path: impl AsRef<Path>, state: &StateDict) -> Result<()> {
    let plain = |tensor: &Tensor| match tensor.dtype().is_quantized() {
        true => tensor.to(DType::F32),
        false => tensor.clone(),
    };
    save(state, plain, |entries| Writer::safetensors(path.as_ref(), entries))
}

fn save(
    state: &StateDict,
    storable: impl Fn(&Tensor) -> Tensor,
    create: impl FnOnce(&[Entry]) -> Result<Writer>,
) -> Result<()> {
    let mut distinct = IndexMap::<_, (Entry, Tensor)>::new();
    for (key, tensor) in state.iter() {
        let first = || {
            let tensor = storable(&tensor.detach());
            (Entry::new(key, tensor.dtype(), tensor.sizes()), tensor)
        };
        let known = distinct.entry(tensor.identity());
        known.and_modify(|(entry, _)| entry.aliases.push(key.into())).or_insert_with(first);
    }
    let (entries, tensors): (Vec<_>, Vec<_>) = distinct.into_values().unzip();
    let mut writer = create(&entries)?;
    tensors.into_iter().try_for_each(|tensor| writer.write(&tensor.bytes()?))?;
    writer.finish()
}
