//! Writing a model as a GGUF file that llama.cpp reads too.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use half::f16;

use super::architecture::Registry;
use super::blueprint::{Blueprint, Purpose};
use super::file_type::Proportions;
use super::sampling_defaults::sampling_keys;
use super::{Architecture, FileType, GgufConfig};
use crate::checkpoint::{Array, Checkpoint, Entry, Metadata, Value, Writer};
use crate::model::embedding::Settings;
use crate::nn::StateDict;
use crate::{Context, DType, Error, Result, Tensor, text};

/// Elements that are converted at once.
const PIECE: usize = 1 << 22;

/// What [`convert`] writes.
#[derive(Clone)]
#[must_use]
pub struct ConvertOptions {
    file_type: FileType,
    registry: Registry,
    weights: Option<StateDict>,
    progress: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl ConvertOptions {
    /// The checkpoint's own weights, in this precision.
    pub fn new(file_type: FileType) -> Self {
        let (registry, progress) = (Registry::default(), Arc::new(|_, _| ()));
        Self { file_type, registry, weights: None, progress }
    }

    /// Adds an architecture of your own, in place of any built-in one with the same names.
    pub fn register(mut self, architecture: impl Architecture) -> Self {
        self.registry.add(architecture);
        self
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

/// Writes a checkpoint of a built-in or [registered](ConvertOptions::register) architecture to
/// `path` as one GGUF file, with its tokenizer and chat template.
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
    let Blueprint { config, module, .. } = Blueprint::new(
        ctx,
        checkpoint,
        &options.registry,
        options.weights.as_ref(),
        Purpose::Convert,
    )?;
    let metadata = metadata(checkpoint, &config, module.vocab_size(), options.file_type)?;
    let entries = entries(&config, options.file_type)?;
    warn(&config, &entries);

    let total = entries.iter().map(|entry| entry.nbytes() as u64).sum();
    let (mut writer, mut written) = (Writer::gguf(path, &metadata, &entries)?, 0);
    for (entry, (_, weight)) in entries.iter().zip(config.weights.iter()) {
        let rows = weight.values(ctx)?.unsqueeze(0).flatten(0, -2);
        for piece in rows.split(PIECE.div_ceil(rows.size(1)), 0) {
            let bytes = write(&mut writer, &piece, entry)?;
            written += bytes as u64;
            (options.progress)(written, total);
        }
        weight.release();
    }
    writer.finish()
}

fn entries(config: &GgufConfig, file_type: FileType) -> Result<Vec<Entry>> {
    let proportions = Proportions {
        layers: config.optional_count("block_count")?.unwrap_or(0),
        experts: config.optional_count("expert_count")?.unwrap_or(0),
        is_tied: !config.has("output.weight"),
    };
    let entries = config.weights.iter().map(|(key, weight)| {
        let sizes = weight.sizes().expect("the sizes were checked");
        let dtype = match (weight.stored_dtype(), file_type.dtype_of(key, &sizes, &proportions)) {
            // The model was trained in it, so more bits gain nothing and other blocks lose.
            (DType::MXFP4, wanted) if wanted.is_quantized() => DType::MXFP4,
            (_, wanted) => wanted,
        };
        Entry::new(key, dtype, &sizes)
    });
    Ok(entries.collect())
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

fn metadata(
    source: &Checkpoint,
    config: &GgufConfig,
    vocab_size: usize,
    file_type: FileType,
) -> Result<Metadata> {
    let mut all = Metadata::new();
    if let Some(file) = source.gguf().filter(|file| !file.is_pretrained()) {
        let own = format!("{}.", source.architecture()?);
        let is_kept = |key: &str| {
            key != "general.alignment" && !key.starts_with("quantize.") && !key.starts_with(&own)
        };
        for (key, value) in file.metadata().iter().filter(|(key, _)| is_kept(key)) {
            all.insert(key, value.clone());
        }
    }
    all.insert("general.architecture", config.name());
    all.merge(config.keys.clone());

    let mut out = Metadata::new();
    for (key, value) in all.iter() {
        if matches!(value, Value::Array(Array::Array(_))) {
            log::warn!("{key:?} is left out, because llama.cpp cannot read nested lists");
        } else if config.keys.value(key).is_some() || key.starts_with("tokenizer.") {
            out.insert(key, in_32_bits(&all, key).unwrap_or_else(|| value.clone()));
        } else {
            out.insert(key, value.clone());
        }
    }
    out.insert("general.file_type", file_type.gguf_id());
    out.insert("general.quantization_version", 2_u32);
    out.insert(config.whole("vocab_size"), vocab_size as u32);
    if let Some(file) = source.gguf().filter(|file| file.is_pretrained()) {
        out.merge(text::gguf_metadata_of_whole(file.metadata(), vocab_size)?);
    }
    if let Some(folder) = source.folder() {
        out.insert("general.name", name_of(folder));
        out.merge(text::gguf_metadata(folder, vocab_size)?);
        match sampling_keys(source) {
            Ok(keys) => out.merge(keys),
            Err(error) => log::warn!("the file will not recommend a sampling: {error}"),
        }
        match Settings::of_folder(folder) {
            Ok(None) => {}
            Ok(Some(settings)) => settings.write(&mut out, config.name()),
            Err(error) => log::warn!("the file will not give the model's embeddings: {error}"),
        }
    }
    if let Some(&[types, _]) = config.tensor_sizes("token_types.weight").as_deref() {
        out.insert("tokenizer.ggml.token_type_count", types as u32);
    }
    Ok(out)
}

/// The value in the one width that llama.cpp takes, if it is a number.
fn in_32_bits(metadata: &Metadata, key: &str) -> Option<Value> {
    // A list of one repeated count becomes that count, unless it must stay a list.
    let whole = metadata.get::<u32>(key).ok().flatten().map(Value::from);
    let whole = whole.filter(|_| !key.ends_with("rope.dimension_sections"));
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

fn warn(config: &GgufConfig, entries: &[Entry]) {
    config.caveats().iter().for_each(|caveat| log::warn!("{caveat}"));
    let weights = config.weights.iter().map(|(_, weight)| weight.stored_dtype());
    let mut changes = weights.zip(entries.iter().map(|entry| entry.dtype));
    if changes.any(|(old, new)| old != new && old.is_quantized() && new.is_quantized()) {
        log::warn!("the weights are quantized already: converting the original would lose less");
    }
}
