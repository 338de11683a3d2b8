//! The flags for speculative decoding with a draft model.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ggml_torch::model::{Model, Session};
use ggml_torch::text::Tokenizer;

use crate::runtime::RuntimeArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct DraftArgs {
    /// A smaller model of the same vocabulary that guesses ahead: the same tokens, sooner (also -md)
    #[arg(long, visible_alias = "model-draft", alias = "spec-draft-model", value_name = "MODEL")]
    draft: Option<PathBuf>,

    /// The most tokens that it guesses at a time
    #[arg(long, aliases = ["draft-n", "spec-draft-n-max"], value_name = "N", default_value = "8")]
    draft_max: usize,
}

impl DraftArgs {
    /// `session`, which is one of `model`, with the draft model if there is one.
    pub fn apply<'a>(
        &self,
        session: Session<&'a Model>,
        model: &Model,
        tokenizer: Option<&Tokenizer>,
        runtime: &RuntimeArgs,
    ) -> Result<Session<&'a Model>> {
        let Some(name) = &self.draft else { return Ok(session) };
        // llama.cpp has had a flag of this name for the count.
        if !name.exists() && name.to_str().is_some_and(|name| name.parse::<usize>().is_ok()) {
            bail!("--draft takes a model, and --draft-max the number of tokens");
        }
        let load = || {
            let path = ggml_torch_hub::resolve(name)?;
            let small = runtime.load_beside(model, &runtime.open(&path)?)?;
            if let (Some(wanted), Ok(own)) = (tokenizer, Tokenizer::open(&path)) {
                // Their control tokens, which have no bytes, may differ.
                let differs = |&id: &u32| {
                    let [a, b] = [wanted, &own].map(|tokenizer| tokenizer.token_bytes(id));
                    a != b && !a.is_empty() && !b.is_empty()
                };
                let mut ids = (0..).take(small.module().vocab_size());
                ensure!(ids.find(differs).is_none(), "it has another vocabulary");
            }
            Ok(session.with_draft_model(small, self.draft_max)?)
        };
        load().with_context(|| format!("cannot draft with {}", name.display()))
    }
}
