//! `chat`.

mod conversation;
mod input;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use conversation::{Conversation, Prompter, Turn};
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session, StopReason};
use ggml_torch::text::ReplyFormat;
use ggml_torch::{CancelToken, Error};
use input::Input;
use signal_hook::consts::SIGINT;

use crate::args::{ModelArg, TokenizerArg, has_content};
use crate::constraint::{Constraint, ConstraintArgs};
use crate::draft::DraftArgs;
use crate::output;
use crate::reply::{self, Printer};
use crate::runtime::RuntimeArgs;
use crate::sampling::GenerateArgs;
use crate::template::{SystemArgs, TemplateArgs};

const HELP: &str = "\
/clear       start again
/save FILE   save the conversation
/load FILE   resume a saved one
/exit        leave, as Ctrl-D does
Ctrl-C ends a reply. A line that ends with \\ goes on in the next, and a paste is one message.
The arrow keys and Ctrl-R bring back earlier messages.";

/// A reply gets a quarter of the context, up to this many tokens, before old turns are dropped.
const REPLY_ROOM: usize = 2048;

/// Talk with a model, one line for each message. Ctrl-C ends a reply
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The first message
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Leave after one reply (also -st)
    #[arg(long)]
    single_turn: bool,

    /// Resume the conversation in FILE, if there is one, and save it there
    #[arg(long, visible_alias = "prompt-cache", value_name = "FILE")]
    session: Option<PathBuf>,

    #[command(flatten)]
    tokenizer: TokenizerArg,
    #[command(flatten)]
    system: SystemArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    generate: GenerateArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    constraint: ConstraintArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (constraint, system_prompt) =
        (args.constraint.read()?, args.system.read(&args.generate.escape)?);
    let checkpoint = args.runtime.open(&args.model.path()?)?;
    let model = args.runtime.load(&checkpoint)?;
    let (tokenizer, variables) = args.template.apply(args.tokenizer.of(&checkpoint)?)?;
    let session = args.runtime.session(&model, None)?;
    let session = args.draft.apply(session, &model, Some(&tokenizer), &args.runtime)?;
    let capacity = session.capacity();
    let reply_room = (capacity / 4).min(REPLY_ROOM).min(args.generate.max_tokens());
    let mut talk = Talk {
        args: &args.generate,
        sampling: args.generate.sampling(&checkpoint)?,
        constraint,
        prompter: Prompter { tokenizer, variables, capacity, reply_room },
        conversation: Conversation::new(system_prompt.clone()),
        session,
        input: Input::new()?,
        idle: Arc::new(AtomicBool::new(true)),
    };
    // A template or a constraint that cannot work is reported before anyone types.
    let greeting = talk.prompter.chat(&talk.conversation, 0, "Hello");
    talk.prompter.tokenizer.render_chat(&greeting)?;
    drop(talk.options(reply::hidden_format(&talk.prompter.tokenizer, &greeting).as_ref())?);
    if let Some(path) = &args.session {
        if has_content(path) || Conversation::path_beside(path).exists() {
            talk.load(path)?;
        }
        talk.conversation.system_prompt = system_prompt.or(talk.conversation.system_prompt);
        // So is a file that cannot be written.
        talk.conversation.save(&Conversation::path_beside(path))?;
    }

    // Ctrl-C sets the flag, unless it is set already: then it ends the program, as usual.
    signal_hook::flag::register_conditional_default(SIGINT, talk.idle.clone())?;
    signal_hook::flag::register(SIGINT, talk.idle.clone())?;
    if io::stdin().is_terminal() {
        output::note("Ctrl-C ends a reply, /help lists the commands, and /exit or Ctrl-D leaves.");
    }
    talk.converse(&args)?;
    args.session.as_deref().map_or(Ok(()), |path| talk.save(path))
}

struct Talk<'a> {
    args: &'a GenerateArgs,
    sampling: Sampling,
    constraint: Constraint,
    prompter: Prompter,
    conversation: Conversation,
    session: Session<&'a Model>,
    input: Input,
    /// Set but while a reply comes.
    idle: Arc<AtomicBool>,
}

impl Talk<'_> {
    fn converse(&mut self, args: &Args) -> Result<()> {
        let mut first = args.prompt.clone();
        while let Some(message) =
            first.take().map_or_else(|| self.input.message(), |m| Ok(Some(m)))?
        {
            let (word, rest) = message.trim().split_once(' ').unwrap_or((message.trim(), ""));
            match (word, rest.trim()) {
                ("", _) => {}
                ("/exit" | "/quit", "") => break,
                ("/help", "") | ("/save" | "/load", "") => output::note(HELP),
                ("/clear", "") => {
                    self.conversation = Conversation::new(self.conversation.system_prompt.take());
                }
                ("/save", file) => forgive(self.save(file.as_ref()))?,
                ("/load", file) => forgive(self.load(file.as_ref()))?,
                _ => {
                    self.take_turn(self.args.escape.apply(&message))?;
                    if let Some(path) = &args.session {
                        // The cache can be large, and can be made again, so it waits for the end.
                        self.conversation.save(&Conversation::path_beside(path))?;
                    }
                    if args.single_turn {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        let messages = Conversation::path_beside(path);
        ensure!(messages.exists() || !has_content(path), "{} is not a saved chat", path.display());
        self.conversation.save(&messages)?;
        self.session.save(path).context("cannot save the session")
    }

    fn load(&mut self, path: &Path) -> Result<()> {
        let conversation = Conversation::load(&Conversation::path_beside(path))?;
        if has_content(path) {
            self.session.load(path).context("cannot resume the session")?;
        }
        conversation.turns.iter().try_for_each(|turn| self.input.remember(&turn.user))?;
        output::note(format_args!("[resumed {} turns]", conversation.turns.len()));
        self.conversation = conversation;
        Ok(())
    }

    fn options(&mut self, format: Option<&ReplyFormat>) -> Result<GenerateOptions> {
        let tokenizer = format.map_or(&self.prompter.tokenizer, ReplyFormat::tokenizer);
        let options = self.args.options(self.sampling.clone(), Some(tokenizer)).reply(true);
        let options = options.cancel_on(&CancelToken::from(self.idle.clone()));
        self.constraint.apply(options, Some(tokenizer), format)
    }

    fn take_turn(&mut self, message: String) -> Result<()> {
        let (prompt, dropped) = self.prompter.prompt(&self.conversation, &message)?;
        let chat = self.prompter.chat(&self.conversation, dropped, &message);
        let format = reply::hidden_format(&self.prompter.tokenizer, &chat);
        if dropped > self.conversation.dropped && prompt.len() <= self.prompter.capacity {
            let count = dropped - std::mem::replace(&mut self.conversation.dropped, dropped);
            output::note(format_args!(
                "[the context is full: dropped {count} of the oldest turns]"
            ));
        }
        self.idle.store(false, Ordering::SeqCst);
        let reply = self.print_reply(&prompt, format.as_ref());
        self.idle.store(true, Ordering::SeqCst);

        let Some((mut text, tokens)) = reply? else { return Ok(()) };
        if self.args.special {
            // The spellings that were shown would come back to the model as text.
            let tokenizer =
                format.as_ref().map_or(&self.prompter.tokenizer, ReplyFormat::tokenizer);
            text = self.args.before_stop(&tokenizer.decode(&tokens)?).to_owned();
        }
        let assistant = format.map(|format| reply::answer(&format.parse(&text))).unwrap_or(text);
        self.conversation.turns.push(Turn { user: message, assistant });
        Ok(())
    }

    /// Gives as much of the reply as there was, as text and as tokens, or `None` if the turn did
    /// not happen.
    fn print_reply(
        &mut self,
        prompt: &[u32],
        format: Option<&ReplyFormat>,
    ) -> Result<Option<(String, Vec<u32>)>> {
        let options = self.options(format)?;
        let mut generation = match self.session.generate(prompt, &options) {
            Err(error @ Error::ContextFull { .. }) if io::stdin().is_terminal() => {
                output::note(format_args!("{error}: send less"));
                return Ok(None);
            }
            generation => generation?,
        };
        let mut printer = Printer::new(format.filter(|_| !self.args.special));
        let (mut text, mut tokens, mut is_cancelled) = (String::new(), Vec::new(), false);
        for step in &mut generation {
            is_cancelled = matches!(step, Err(Error::Cancelled));
            if is_cancelled {
                break;
            }
            let step = step?;
            printer.push(&step.text)?;
            text += &step.text;
            tokens.extend(Some(step.token).filter(|_| step.stop != Some(StopReason::EndToken)));
        }
        printer.finish()?;
        output::text("\n")?;
        if !is_cancelled {
            output::statistics(prompt.len(), &generation.finish()?);
        }
        Ok((!is_cancelled || !text.is_empty()).then_some((text, tokens)))
    }
}

/// Someone at a terminal can try again, and a script cannot.
fn forgive(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if io::stdin().is_terminal() => output::note(format_args!("error: {error:#}")),
        other => other?,
    }
    Ok(())
}
