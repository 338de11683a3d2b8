//! The flags that `generate` and `chat` share, spelled as in llama.cpp.

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{GenerateOptions, Sampling};
use ggml_torch::text::Tokenizer;

use crate::escape::EscapeArg;

#[derive(clap::Args)]
#[command(next_help_heading = "Generating")]
pub struct GenerateArgs {
    /// The most tokens to generate; -1 is until an end token or a full context
    #[arg(short = 'n', long, alias = "predict", value_name = "N", default_value = "-1")]
    n_predict: i64,

    /// Stop at this text, and leave it out; may be given several times
    #[arg(short = 'r', long, visible_alias = "reverse-prompt", value_name = "TEXT")]
    #[arg(allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Show control tokens in the text
    #[arg(long)]
    pub special: bool,

    /// Do not stop at end tokens
    #[arg(long)]
    ignore_eos: bool,

    /// Guess ahead where the text repeats the context: the same tokens, sooner
    #[arg(long)]
    speculate: bool,

    /// Sample as the checkpoint recommends, but for the flags that are given
    #[arg(long)]
    model_defaults: bool,

    #[command(flatten)]
    pub escape: EscapeArg,
    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// Temperature [default: 0, greedy; 0.8 with --top-k, --top-p, --min-p or --mirostat]
    #[arg(long, alias = "temperature", value_name = "N")]
    temp: Option<f32>,

    /// Keep the N likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "N")]
    top_k: Option<i64>,

    /// Keep the fewest tokens whose probabilities add up to N [default: 0.95]
    #[arg(long, value_name = "N")]
    top_p: Option<f32>,

    /// Keep tokens with at least N times the highest probability [default: 0.05]
    #[arg(long, value_name = "N")]
    min_p: Option<f32>,

    /// Penalize the last N tokens; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i64>,

    /// Divide the logits of recent tokens by N [default: 1]
    #[arg(long, value_name = "N")]
    repeat_penalty: Option<f32>,

    /// Subtract N from a logit for each recent use of its token [default: 0]
    #[arg(long, value_name = "N")]
    frequency_penalty: Option<f32>,

    /// Subtract N from the logits of recent tokens [default: 0]
    #[arg(long, value_name = "N")]
    presence_penalty: Option<f32>,

    /// Use Mirostat 1 or 2 in place of top-k, top-p and min-p [default: 0, none]
    #[arg(long, value_name = "N")]
    mirostat: Option<u8>,

    /// Mirostat's target entropy, tau [default: 5]
    #[arg(long, value_name = "N")]
    mirostat_ent: Option<f32>,

    /// Mirostat's learning rate, eta [default: 0.1]
    #[arg(long, value_name = "N")]
    mirostat_lr: Option<f32>,

    /// The seed of the draws; -1 is a new one each time
    #[arg(short, long, default_value = "-1")]
    seed: i128,
}

impl GenerateArgs {
    pub fn options(&self, sampling: Sampling, tokenizer: Option<&Tokenizer>) -> GenerateOptions {
        let options = GenerateOptions::new().sampling(sampling);
        let options = options.ignore_eos(self.ignore_eos).speculate(self.speculate);
        let tokenizer = tokenizer.map(|plain| plain.clone().show_control_tokens(self.special));
        let options = tokenizer.iter().fold(options, GenerateOptions::tokenizer);
        self.stop_strings().fold(options, GenerateOptions::stop_at).max_tokens(self.max_tokens())
    }

    pub fn max_tokens(&self) -> usize {
        self.n_predict.try_into().unwrap_or(usize::MAX)
    }

    /// `text` up to the first stop string.
    pub fn before_stop<'a>(&self, text: &'a str) -> &'a str {
        &text[..self.stop_strings().filter_map(|stop| text.find(&stop)).min().unwrap_or(text.len())]
    }

    fn stop_strings(&self) -> impl Iterator<Item = String> {
        self.stop.iter().filter(|stop| !stop.is_empty()).map(|stop| self.escape.apply(stop))
    }

    pub fn sampling(&self, checkpoint: &Checkpoint) -> Result<Sampling> {
        let SamplingArgs { top_k, top_p, min_p, mirostat, .. } = self.sampling;
        Ok(self.sampling.apply(if self.model_defaults {
            Sampling::random().checkpoint_defaults(checkpoint)?
        } else if top_k.is_some() || top_p.or(min_p).is_some() || mirostat > Some(0) {
            Sampling::random()
        } else {
            Sampling::greedy()
        }))
    }
}

impl SamplingArgs {
    /// `sampling` with the settings that were given.
    pub fn apply(&self, mut sampling: Sampling) -> Sampling {
        macro_rules! set {
            ($($setter:ident = $value:expr,)*) => {
                $(sampling = $value.into_iter().fold(sampling, Sampling::$setter);)*
            };
        }
        set! {
            temperature = self.temp,
            top_k = self.top_k.map(|count| count.try_into().unwrap_or(0)),
            top_p = self.top_p,
            min_p = self.min_p,
            repeat_last_n = self.repeat_last_n.map(|count| count.try_into().unwrap_or(usize::MAX)),
            repeat_penalty = self.repeat_penalty,
            frequency_penalty = self.frequency_penalty,
            presence_penalty = self.presence_penalty,
            mirostat = self.mirostat,
            mirostat_tau = self.mirostat_ent,
            mirostat_eta = self.mirostat_lr,
            seed = u64::try_from(self.seed).ok(),
        }
        sampling
    }
}
