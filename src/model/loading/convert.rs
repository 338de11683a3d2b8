//! Writing a model as a GGUF file that llama.cpp reads too.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use half::f16;

use super::FileType;
use super::file_type::Proportions;
use super::{Blueprint, Config};
use crate::checkpoint::{Array, Checkpoint, Entry, Metadata, Value, Writer};
use crate::nn::StateDict;
use crate::{Context, DType, Error, Result, Tensor, text};

/// Elements that are converted at once.
const PIECE: usize = 1 << 22;

/// Keys that this library follows, and that llama.cpp ignores for the built-in architectures.
const OURS_ALONE: [&str; 7] = [
    "attention.scale",
    "attention.scale_by_inverse_layer",
    "expert_weights_norm",
    "hidden_activation",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
];

/// What [`convert`] writes.
#[derive(Clone)]
#[must_use]
pub struct ConvertOptions {
    file_type: FileType,
    weights: Option<StateDict>,
    progress: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl ConvertOptions {
    /// The checkpoint's own weights, in this precision.
    pub fn new(file_type: FileType) -> Self {
        Self { file_type, weights: None, progress: Arc::new(|_, _| ()) }
    }

    /// Writes these weights in place of the checkpoint's: the state dict of a model that was loaded
    /// from it and then changed.
    pub fn weights(self, state: &StateDict) -> Self {
        Self { weights: Some(state.clone()), ..self }
    }

    /// Calls `report` now and then with the bytes of tensors written so far, and their total.
    pub fn progress(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }
}

impl fmt::Debug for ConvertOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConvertOptions").field("file_type", &self.file_type).finish_non_exhaustive()
    }
}

/// Writes a checkpoint of a built-in architecture to `path` as one GGUF file, with its tokenizer
/// and chat template.
///
/// One tensor is in memory at a time, and the file appears whole or not at all. It cannot replace
/// a file of the checkpoint. A setting that llama.cpp would not follow is kept, with a warning in
/// the `log`.
///
/// ```
/// use ggml_torch::checkpoint::Checkpoint;
/// use ggml_torch::model::{ConvertOptions, FileType, Model, convert};
///
/// let (ctx, scratch) = (ggml_torch::Context::cpu()?, tempfile::tempdir().unwrap());
/// let folder = Checkpoint::open("tests/data/checkpoints/qwen3")?;
/// let path = scratch.path().join("qwen3-Q8_0.gguf");
/// convert(&ctx, &folder, &path, &ConvertOptions::new(FileType::Q8_0))?;
/// assert_eq!(Model::open(&ctx, &path)?.module().vocab_size(), 48);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn convert(
    ctx: &Context,
    checkpoint: &Checkpoint,
    path: impl AsRef<Path>,
    options: &ConvertOptions,
) -> Result<()> {
    let path = path.as_ref();
    if checkpoint.includes(path) {
        let why =
            format!("{} is part of the model being converted: write another file", path.display());
        return Err(Error::InvalidArgument(why));
    }
    let mut blueprint = Blueprint::new(ctx, checkpoint)?;
    if let Some(state) = &options.weights {
        blueprint.replace_weights(state)?;
    }
    let metadata = metadata(checkpoint, &blueprint, options.file_type)?;
    let entries = entries(&blueprint, options.file_type);
    warn(&blueprint, &entries);

    let total = entries.iter().map(|entry| entry.nbytes() as u64).sum();
    let (mut writer, mut written) = (Writer::gguf(path, &metadata, &entries)?, 0);
    for (entry, (_, weight)) in entries.iter().zip(blueprint.weights.iter()) {
        let rows = weight.load(ctx)?.unsqueeze(0).flatten(0, -2);
        for piece in rows.split(PIECE.div_ceil(rows.size(1)), 0) {
            let bytes = write(&mut writer, &piece, entry)?;
            written += bytes as u64;
            (options.progress)(written, total);
        }
        weight.release();
    }
    writer.finish()
}

fn entries(Blueprint { config, weights, .. }: &Blueprint, file_type: FileType) -> Vec<Entry> {
    let experts = (0..config.layers).find_map(|layer| config.experts_in(layer));
    let proportions = Proportions {
        layers: config.layers,
        experts: experts.map_or(0, |experts| experts.count),
        is_tied: weights.get("output.weight").is_none(),
    };
    let entries = weights.iter().map(|(key, weight)| {
        let sizes = weight.sizes();
        Entry::new(key, file_type.dtype_of(key, &sizes, &proportions), &sizes)
    });
    entries.collect()
}

fn write(writer: &mut Writer, piece: &Tensor, Entry { name, dtype, .. }: &Entry) -> Result<usize> {
    let refuse = |why| Error::InvalidArgument(format!("{name} cannot be stored as {dtype}: {why}"));
    let bytes = piece.detach().to(*dtype).bytes().map_err(|error| match error {
        Error::InvalidArgument(why) => refuse(why),
        other => other,
    })?;
    let is_narrowed = *dtype == DType::F16 && piece.dtype() != DType::F16;
    if is_narrowed && bytemuck::cast_slice::<_, f16>(&bytes).iter().any(|x| x.is_infinite()) {
        return Err(refuse("it has values past 65504, which bf16 can hold".into()));
    }
    writer.write(&bytes).map(|()| bytes.len())
}

fn metadata(source: &Checkpoint, blueprint: &Blueprint, file_type: FileType) -> Result<Metadata> {
    let Config { architecture, vocab_size, .. } = blueprint.config;
    let mut out = Metadata::new();
    for (key, value) in blueprint.metadata.iter() {
        if matches!(value, Value::Array(Array::Array(_))) {
            log::warn!("{key:?} is left out, because llama.cpp cannot read nested lists");
        } else if key.starts_with(&format!("{architecture}.")) || key.starts_with("tokenizer.") {
            out.insert(key, in_32_bits(&blueprint.metadata, key).unwrap_or_else(|| value.clone()));
        } else if key != "general.alignment" && !key.starts_with("quantize.") {
            out.insert(key, value.clone());
        }
    }
    out.insert("general.file_type", file_type.gguf_id());
    out.insert("general.quantization_version", 2_u32);
    out.insert(format!("{architecture}.vocab_size"), vocab_size as u32);
    if let Some(folder) = source.folder() {
        out.insert("general.name", name_of(folder));
        out.merge(text::gguf_metadata(folder, vocab_size)?);
    }
    Ok(out)
}

/// The value in the one width that llama.cpp takes, if it is a number.
fn in_32_bits(metadata: &Metadata, key: &str) -> Option<Value> {
    let whole = metadata.get::<u32>(key).ok().flatten().map(Value::from);
    whole.or_else(|| match metadata.value(key)? {
        Value::F64(number) => Some(Value::F32(*number as f32)),
        _ => None,
    })
}

/// In the hub's cache, a model is at `models--OWNER--NAME/snapshots/COMMIT`.
fn name_of(folder: &Path) -> String {
    let folder = std::path::absolute(folder).unwrap_or_default();
    let names = Vec::from_iter(folder.iter().map(|name| name.to_string_lossy()));
    match &names[..] {
        [.., model, parent, _] if parent == "snapshots" => model.rsplit("--").take(1).collect(),
        _ => names.last().map(|name| name.to_string()).unwrap_or_default(),
    }
}

fn warn(Blueprint { metadata, config, weights, .. }: &Blueprint, entries: &[Entry]) {
    let Config { architecture, layers, context_length, .. } = *config;
    let is_set = |key: &&str| metadata.value(&format!("{architecture}.{key}")).is_some();
    let mut ignored = Vec::from_iter(OURS_ALONE.into_iter().filter(is_set));
    let slides = |layer| config.window(layer).is_some_and(|size| size < context_length);
    if architecture != "gemma3" && (0..layers).any(slides) {
        ignored.push("attention.sliding_window");
    }
    for key in ignored {
        log::warn!("llama.cpp ignores {architecture}.{key}, so its answers may differ");
    }
    if architecture != "llama" && weights.get("rope_freqs.weight").is_some() {
        log::warn!("llama.cpp will refuse Llama 3's RoPE scaling in a {architecture} file");
    }
    let sparse = (0..layers).filter_map(|layer| config.experts_in(layer)).count();
    if sparse != layers && metadata.value(&format!("{architecture}.expert_count")).is_some() {
        log::warn!("llama.cpp will refuse a {architecture} file in which a layer has no experts");
    }
    let mut changes = weights.iter().zip(entries).map(|((_, old), new)| (old.dtype(), new.dtype));
    if changes.any(|(old, new)| old != new && old.is_quantized() && new.is_quantized()) {
        log::warn!("the weights are quantized already: converting the original would lose less");
    }
}
