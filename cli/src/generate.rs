//! `generate`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ggml_torch::Error;
use ggml_torch::model::{Completion, Generation, StopReason};
use ggml_torch::text::{ReplyFormat, Tokenizer};
use serde_json::{Value, json};

use crate::args::{ModelArg, TextArg, TokenIds, TokenizerArg, has_content};
use crate::constraint::ConstraintArgs;
use crate::draft::DraftArgs;
use crate::output;
use crate::reply::{self, Printer};
use crate::runtime::RuntimeArgs;
use crate::sampling::GenerateArgs;
use crate::template::{SystemArgs, TemplateArgs};

/// Continue a prompt: the text goes to stdout, and statistics to stderr
#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_group("SystemArgs", |group| group.requires("chat")))]
#[command(mut_group("TemplateArgs", |group| group.requires("chat")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    text: TextArg,

    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", group = "input")]
    tokens: Option<TokenIds>,

    /// Put the text to the model as a user's message, through its chat template
    #[arg(long, alias = "conversation", conflicts_with = "tokens")]
    chat: bool,

    /// There is never another turn
    #[arg(long, hide = true)]
    single_turn: bool,

    /// Reuse what FILE holds of the prompt, if it exists, and save the new cache there
    #[arg(long, visible_alias = "prompt-cache", value_name = "FILE")]
    session: Option<PathBuf>,

    /// Leave that file as it is
    #[arg(long, requires = "session")]
    prompt_cache_ro: bool,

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
    draft: DraftArgs,
    #[command(flatten)]
    constraint: ConstraintArgs,
    #[command(flatten)]
    system: SystemArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut constraint = args.constraint.read()?;
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let model = args.runtime.load(&checkpoint)?;
    let ((prompt, format), tokenizer) = match (&args.tokens, args.tokenizer.of(&checkpoint)) {
        (Some(ids), Err(Error::NoTokenizer)) => ((ids.0.clone(), None), None),
        (Some(ids), Err(Error::Unsupported(why))) => {
            output::note(format_args!("warning: there will be ids and no text, because {why}"));
            ((ids.0.clone(), None), None)
        }
        (Some(ids), tokenizer) => ((ids.0.clone(), None), Some(tokenizer?)),
        (None, tokenizer) => {
            let tokenizer = tokenizer?;
            (encode(&args, &tokenizer)?, Some(tokenizer))
        }
    };
    let tokenizer = format.as_ref().map(ReplyFormat::tokenizer).or(tokenizer.as_ref());
    let options = args.generate.options(args.generate.sampling(&checkpoint)?, tokenizer);
    let options = constraint.apply(options.reply(args.chat), tokenizer, format.as_ref())?;
    let options = args.n_probs.into_iter().fold(options, |options, n| options.log_probs(n));
    let format = format.as_ref().filter(|_| !args.generate.special);
    drop(checkpoint);

    let session = args.runtime.session(&model, None)?;
    let mut session = args.draft.apply(session, &model, tokenizer, &args.runtime)?;
    if let Some(path) = args.session.as_ref().filter(|path| has_content(path)) {
        session.load(path).context("cannot resume the session")?;
    }
    let mut generation = session.generate(&prompt, &options)?;
    if !args.json {
        stream(&mut generation, tokenizer.map(|_| Printer::new(format)))?;
    }
    let completion = generation.finish()?;
    if args.json {
        output::line(to_json(&prompt, &completion, format, args.n_probs.is_some()))?;
    }
    output::statistics(prompt.len(), &completion);
    if let Some(path) = args.session.filter(|_| !args.prompt_cache_ro) {
        session.save(path).context("cannot save the session")?;
    }
    Ok(())
}

/// The prompt, and the format that its reply must be parsed in, if any.
fn encode(args: &Args, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Option<ReplyFormat>)> {
    let text = args.generate.escape.apply(&args.text.read()?);
    if !args.chat {
        return Ok((tokenizer.encode(&text, true)?, None));
    }
    let (tokenizer, mut chat) = args.template.apply(tokenizer.clone())?;
    if let Some(prompt) = args.system.read(&args.generate.escape)? {
        chat.push("system", &prompt);
    }
    chat.push("user", &text);
    Ok((tokenizer.encode_chat(&chat)?, reply::hidden_format(&tokenizer, &chat)))
}

/// Prints the text, or the ids of a model that has no tokenizer.
fn stream(generation: &mut Generation, mut printer: Option<Printer>) -> Result<()> {
    for (index, step) in generation.enumerate() {
        let step = step?;
        if let Some(printer) = &mut printer {
            printer.push(&step.text)?;
        } else if step.stop != Some(StopReason::EndToken) {
            output::text(&format!("{}{}", if index == 0 { "" } else { "," }, step.token))?;
        }
    }
    printer.as_mut().map(Printer::finish).transpose()?;
    // A file or a pipe gets the continuation and nothing else.
    if std::io::stdout().is_terminal() {
        output::text("\n")?;
    }
    Ok(())
}

fn to_json(
    prompt: &[u32],
    completion: &Completion,
    format: Option<&ReplyFormat>,
    log_probs: bool,
) -> Value {
    let stop = match completion.stop {
        StopReason::EndToken | StopReason::Complete => "eos",
        StopReason::StopString => "stop",
        _ => "length",
    };
    let mut object = json!({
        "prompt_tokens": prompt, "tokens": completion.tokens, "text": completion.text, "stop": stop,
    });
    if let Some(reply) = format.map(|format| format.parse(&completion.text)) {
        object["text"] = reply::answer(&reply).into();
        object["reasoning"] = reply.reasoning.into();
    }
    if log_probs {
        let each = || completion.log_probs.iter();
        object["logprobs"] = each().map(|entry| entry.chosen).collect();
        object["top_logprobs"] = each().map(|entry| json!(entry.likeliest)).collect();
    }
    object
}
