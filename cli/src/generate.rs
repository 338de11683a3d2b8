//! `generate`.

use std::io::IsTerminal;

use anyhow::Result;
use ggml_torch::Error;
use ggml_torch::model::{Completion, Generation, StopReason};
use ggml_torch::text::Tokenizer;
use serde_json::{Value, json};

use crate::args::{ModelArg, TextArg, TokenIds, TokenizerArg};
use crate::output;
use crate::runtime::RuntimeArgs;
use crate::sampling::{ChatArgs, GenerateArgs};

/// Continue a prompt: the text goes to stdout, and statistics to stderr
#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_group("ChatArgs", |group| group.requires("chat")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    text: TextArg,

    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", group = "input")]
    tokens: Option<TokenIds>,

    /// Put the text to the model as a user's message, through its chat template
    #[arg(long, conflicts_with = "tokens")]
    chat: bool,

    /// Print one JSON object: prompt_tokens, tokens, text and stop
    #[arg(long)]
    json: bool,

    /// Add log-probabilities to the JSON: each token's, and the N likeliest tokens'
    #[arg(long, alias = "logprobs", value_name = "N", requires = "json")]
    n_probs: Option<usize>,

    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    generate: GenerateArgs,
    #[command(flatten)]
    template: ChatArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let model = args.runtime.load(&checkpoint)?;
    let (prompt, tokenizer) = match (&args.tokens, args.tokenizer.of(&checkpoint)) {
        (Some(ids), Err(Error::NoTokenizer)) => (ids.0.clone(), None),
        (Some(ids), Err(Error::Unsupported(why))) => {
            output::note(format_args!("warning: there will be ids and no text, because {why}"));
            (ids.0.clone(), None)
        }
        (Some(ids), tokenizer) => (ids.0.clone(), Some(tokenizer?)),
        (None, tokenizer) => {
            let tokenizer = tokenizer?;
            (encode(&args, &tokenizer)?, Some(tokenizer))
        }
    };
    drop(checkpoint);

    let options = args.generate.options(tokenizer.as_ref()).reply(args.chat);
    let options = args.n_probs.into_iter().fold(options, |options, n| options.log_probs(n));
    let mut session = args.runtime.session(&model, None)?;
    let mut generation = session.generate(&prompt, &options)?;
    if !args.json {
        stream(&mut generation, tokenizer.is_some())?;
    }
    let completion = generation.finish()?;
    if args.json {
        output::line(to_json(&prompt, &completion, args.n_probs.is_some()))?;
    }
    output::statistics(prompt.len(), &completion);
    Ok(())
}

fn encode(args: &Args, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    let text = args.text.read()?;
    if !args.chat {
        return Ok(tokenizer.encode(&text, true)?);
    }
    let (tokenizer, mut chat) = args.template.start(tokenizer.clone())?;
    Ok(tokenizer.encode_chat(chat.push("user", &text))?)
}

/// Prints the text, or the ids of a model that has no tokenizer.
fn stream(generation: &mut Generation, has_text: bool) -> Result<()> {
    for (index, step) in generation.enumerate() {
        let step = step?;
        if has_text {
            output::text(&step.text)?;
        } else if step.stop != Some(StopReason::EndToken) {
            output::text(&format!("{}{}", if index == 0 { "" } else { "," }, step.token))?;
        }
    }
    // A file or a pipe gets the continuation and nothing else.
    if std::io::stdout().is_terminal() {
        output::text("\n")?;
    }
    Ok(())
}

fn to_json(prompt: &[u32], completion: &Completion, log_probs: bool) -> Value {
    let stop = match completion.stop {
        StopReason::EndToken => "eos",
        StopReason::StopString => "stop",
        _ => "length",
    };
    let mut object = json!({
        "prompt_tokens": prompt, "tokens": completion.tokens, "text": completion.text, "stop": stop,
    });
    if log_probs {
        let each = || completion.log_probs.iter();
        object["logprobs"] = each().map(|entry| entry.chosen).collect();
        object["top_logprobs"] = each().map(|entry| json!(entry.likeliest)).collect();
    }
    object
}
