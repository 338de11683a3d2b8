//! `chat`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use ggml_torch::model::{GenerateOptions, Model, Session, StopReason};
use ggml_torch::{CancelToken, Error};
use signal_hook::consts::SIGINT;

use crate::args::{ModelArg, TokenizerArg};
use crate::output;
use crate::runtime::RuntimeArgs;
use crate::sampling::{ChatArgs, GenerateArgs};

/// Talk with a model, one line for each message. Ctrl-C ends a reply
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    template: ChatArgs,
    #[command(flatten)]
    generate: GenerateArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let model = args.runtime.load(&checkpoint)?;
    let (tokenizer, opening) = args.template.start(args.tokenizer.of(&checkpoint)?)?;
    // A template that cannot work is reported before anyone types.
    tokenizer.render_chat(opening.clone().push("user", "Hello"))?;
    let mut session = args.runtime.session(&model, None)?;

    // Ctrl-C sets the flag, unless it is set already: then it ends the program, as usual.
    let idle = Arc::new(AtomicBool::new(true));
    signal_hook::flag::register_conditional_default(SIGINT, idle.clone())?;
    signal_hook::flag::register(SIGINT, idle.clone())?;
    let options = args
        .generate
        .options(Some(&tokenizer))
        .reply(true)
        .cancel_on(&CancelToken::from(idle.clone()));

    if io::stdin().is_terminal() {
        output::note("Ctrl-C ends a reply, /clear starts again, and /exit or Ctrl-D leaves.");
    }
    let mut chat = opening.clone();
    while let Some(message) = read_message()? {
        match message.trim() {
            "" => {}
            "/exit" => break,
            "/clear" => chat = opening.clone(),
            _ => {
                let mut longer = chat.clone();
                let prompt = tokenizer.encode_chat(longer.push("user", &message))?;
                idle.store(false, Ordering::SeqCst);
                let reply = reply(&mut session, &prompt, &options);
                idle.store(true, Ordering::SeqCst);
                if let Some((mut text, tokens)) = reply? {
                    if args.generate.special {
                        // The spellings that were shown would come back to the model as text.
                        text = args.generate.before_stop(&tokenizer.decode(&tokens)?).to_owned();
                    }
                    longer.push("assistant", &text);
                    chat = longer;
                }
            }
        }
    }
    Ok(())
}

/// A line of input, joined with the next wherever it ends with a backslash.
fn read_message() -> Result<Option<String>> {
    let mut message = String::new();
    if io::stdin().is_terminal() {
        output::text("\n> ")?;
    }
    for line in io::stdin().lines() {
        message += line.context("cannot read the message")?.trim_start_matches('\u{FEFF}');
        match message.strip_suffix('\\') {
            Some(start) => message = format!("{start}\n"),
            None => return Ok(Some(message)),
        }
    }
    Ok(Some(message).filter(|message| !message.is_empty()))
}

/// Prints the reply and returns as much as there was, as text and as tokens, or `None` if the turn
/// did not happen.
fn reply(
    session: &mut Session<&Model>,
    prompt: &[u32],
    options: &GenerateOptions,
) -> Result<Option<(String, Vec<u32>)>> {
    let mut generation = match session.generate(prompt, options) {
        Err(error @ Error::ContextFull { .. }) if io::stdin().is_terminal() => {
            output::note(format_args!("{error}: send less, or start again with /clear"));
            return Ok(None);
        }
        generation => generation?,
    };
    let (mut text, mut tokens) = (String::new(), Vec::new());
    for step in &mut generation {
        if matches!(step, Err(Error::Cancelled)) {
            output::text("\n")?;
            return Ok(Some((text, tokens)).filter(|(text, _)| !text.is_empty()));
        }
        let step = step?;
        output::text(&step.text)?;
        text += &step.text;
        tokens.extend(Some(step.token).filter(|_| step.stop != Some(StopReason::EndToken)));
    }
    output::text("\n")?;
    output::statistics(prompt.len(), &generation.finish()?);
    Ok(Some((text, tokens)))
}
