//! Flags that several subcommands share.

use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::text::Tokenizer;

/// No context holds a text near this size.
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// `-m` or `-hf`. They are in the group `source`, which a subcommand may add to.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct ModelArg {
    /// A GGUF file, a Hugging Face folder, or a hub id such as OWNER/NAME or OWNER/NAME:Q4_K_M
    #[arg(short, long, group = "source")]
    model: Option<PathBuf>,

    /// A hub id, even if a local path has that name (also -hf)
    #[arg(long, value_name = "OWNER/NAME[:TYPE]", group = "source")]
    hf_repo: Option<String>,

    /// One GGUF file of that repository (also -hff)
    #[arg(long, value_name = "FILE", requires = "hf_repo", conflicts_with = "model")]
    hf_file: Option<String>,
}

impl ModelArg {
    /// The model's file or folder, downloaded if need be.
    pub fn path(&self) -> Result<PathBuf> {
        Ok(ggml_torch_hub::resolve(self.address()?)?)
    }

    /// As [`path`](Self::path), but a folder may lack the weights.
    pub fn tokenizer_path(&self) -> Result<PathBuf> {
        Ok(ggml_torch_hub::resolve_tokenizer(self.address()?)?)
    }

    /// A hub id, or the last part of a path.
    pub fn name(&self) -> String {
        let Some(path) = &self.model else { return self.hf_repo.clone().unwrap_or_default() };
        let whole = path.canonicalize().ok().filter(|_| path.file_name().is_none());
        let last = whole.as_ref().unwrap_or(path).file_name().filter(|_| path.exists());
        last.unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
    }

    fn address(&self) -> Result<PathBuf> {
        let Some(repo) = &self.hf_repo else { return self.model.clone().context("name a model") };
        let repo = repo.trim_start_matches("hf://").trim_start_matches("https://huggingface.co/");
        let id = repo.split(':').next().unwrap_or(repo);
        ensure!(id.matches('/').count() == 1, "-hf takes OWNER/NAME, unlike {repo:?}");
        Ok(match &self.hf_file {
            Some(file) => format!("hf://{id}:{file}").into(),
            None => format!("hf://{repo}").into(),
        })
    }
}

/// The value of `-t`. As in llama.cpp, -1 is one for each core.
#[derive(Clone, Copy)]
pub struct Threads(pub Option<usize>);

impl FromStr for Threads {
    type Err = std::num::ParseIntError;

    fn from_str(count: &str) -> Result<Self, Self::Err> {
        Ok(Self(if count == "-1" { None } else { Some(count.parse::<NonZeroUsize>()?.get()) }))
    }
}

/// `--tokenizer`.
#[derive(clap::Args)]
pub struct TokenizerArg {
    /// A tokenizer.json to use in place of the model's vocabulary
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
}

impl TokenizerArg {
    pub fn open(&self, model: &Path) -> ggml_torch::Result<Tokenizer> {
        match &self.tokenizer {
            Some(json) => Tokenizer::open_with(model, json),
            None => Tokenizer::open(model),
        }
    }

    /// As [`open`](Self::open), without reading a GGUF file's header again.
    pub fn of(&self, checkpoint: &Checkpoint) -> ggml_torch::Result<Tokenizer> {
        match checkpoint.gguf().filter(|_| self.tokenizer.is_none()) {
            Some(file) => Tokenizer::from_metadata(file.metadata()),
            None => self.open(checkpoint.path()),
        }
    }
}

/// `-p` or `-f`. They are in the group `input`, which a subcommand may add to.
#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct TextArg {
    /// The text
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// A file that holds the text, or - for standard input
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,
}

impl TextArg {
    pub fn read(&self) -> Result<String> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(text.clone()),
            (None, Some(file)) => read_text(file),
            (None, None) => bail!("give a text with -p or -f"),
        }
    }
}

/// The value of `--tokens`: at least one id. What `tokenize` prints is taken too.
#[derive(Clone)]
pub struct TokenIds(pub Vec<u32>);

impl FromStr for TokenIds {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let ids = list.split([',', ' ', '\r', '\n', '[', ']']).filter(|id| !id.is_empty());
        let parse = |id: &str| id.parse().with_context(|| format!("{id:?} is not a token id"));
        let ids: Vec<u32> = ids.map(parse).collect::<Result<_>>()?;
        ensure!(!ids.is_empty(), "the list is empty");
        Ok(Self(ids))
    }
}

/// Whether anything is at `path` but an empty file, such as `mktemp` makes.
pub fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0)
}

/// The text of a file, or of standard input for `-`: UTF-8, or what its byte order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let source: Box<dyn Read> = match path.to_str() {
            Some("-") => Box::new(std::io::stdin()),
            _ => Box::new(std::fs::File::open(path)?),
        };
        let mut bytes = Vec::new();
        source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is over {} MiB", MAX_TEXT_BYTES >> 20);
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed, "it is not valid {}: save it as UTF-8", encoding.name());
        Ok(text.into_owned())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
