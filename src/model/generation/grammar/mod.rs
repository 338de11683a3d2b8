//! [`Grammar`]: JSON schemas, regular expressions and grammars, which llguidance enforces.

mod bounds;
mod ending;
mod gbnf;
mod position;

use std::{fmt, thread};

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::InferenceCapabilities;
use llguidance::{Logger, Matcher, regex_to_lark};
use serde_json::{Value, json};

use self::bounds::Bounds;
use super::Constraint;
use crate::text::{Tokenizer, check_grammar_size};
use crate::{Error, Result};

/// What may stand between the parts of a JSON value. With no bound, a model can write it for ever.
const JSON_SPACE: &str = r" |\n[ \t]{0,20}";
/// Compiling recurses once for each rule in a chain of them, so its stack grows with the source.
const STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_BYTE: usize = 512;
/// llguidance quotes the source, which may be one long line.
const MAX_MESSAGE_CHARS: usize = 600;
/// Only a mask renews llguidance's budget, which a long text that needs none would use up.
const TOKENS_PER_MASK: usize = 256;

/// A [`Constraint`] that holds the whole generated text to a JSON schema, a regular expression or a
/// grammar. It needs the `grammar` feature.
///
/// The generation ends once nothing more can follow, or at an end token where the text is complete.
/// A source may have 1 MiB. One that is invalid or too complex is an [`Error::InvalidArgument`].
///
/// ```
/// use ggml_torch::model::{GenerateOptions, Grammar, Model, Session};
/// use ggml_torch::{Context, text::Tokenizer};
///
/// let path = "tests/data/generation/model.gguf";
/// let (model, tokenizer) = (Model::open(&Context::cpu()?, path)?, Tokenizer::open(path)?);
/// let digit = Grammar::json_schema(&tokenizer, r#"{"type": "integer", "minimum": 1, "maximum": 9}"#)?;
///
/// let options = GenerateOptions::new().tokenizer(&tokenizer).constraint(digit);
/// let text = Session::new(&model).generate(&[1], &options)?.finish()?.text;
/// assert!((1..=9).contains(&text.parse::<u8>().unwrap()));
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub struct Grammar {
    matcher: Matcher,
    vocab_size: usize,
    /// For a grammar that has JSON in it.
    bounds: Option<Bounds>,
    closes_at_limit: bool,
    tokens_taken: usize,
}

impl Grammar {
    /// JSON that is valid under `schema`, with an object's properties in the schema's order.
    ///
    /// A keyword that cannot be enforced, such as `uniqueItems`, is an error. Where the schema
    /// leaves a choice, a number has at most 20 digits in a row, and 16 significant ones if it has
    /// decimals, and what is nested over 32 deep is as short as it can be. The text is
    /// [closed at the limit](Self::close_at_limit).
    pub fn json_schema(tokenizer: &Tokenizer, schema: &str) -> Result<Self> {
        let parsed = serde_json::from_str(checked(schema)?);
        let mut keywords =
            match parsed.map_err(|why| invalid("schema", format!("not JSON: {why}")))? {
                Value::Object(keywords) => keywords,
                Value::Bool(true) => Default::default(),
                _ => return Err(invalid("schema", "it must be a JSON object")),
            };
        keywords.insert("x-guidance".into(), json!({ "whitespace_pattern": JSON_SPACE }));
        let grammar = TopLevelGrammar::from_json_schema(keywords.into());
        let grammar =
            Self::compile(tokenizer, "schema", grammar, schema.len(), ParserLimits::default())?;
        Ok(grammar.bounded(tokenizer)?.close_at_limit(true))
    }

    /// A text that `pattern` matches as a whole. The syntax is that of the `regex` crate, but `\d`
    /// and `\w` are ASCII, and there is no `\b`.
    pub fn regex(tokenizer: &Tokenizer, pattern: &str) -> Result<Self> {
        let noun = "regular expression";
        if checked(pattern)?.chars().rev().take_while(|&c| c == '\\').count() % 2 == 1 {
            return Err(invalid(noun, "it ends with a backslash"));
        }
        let source = match regex_to_lark(pattern, "dw") {
            empty if empty.is_empty() => "start: \"\"".into(),
            pattern => format!("start: /{pattern}/"),
        };
        let grammar = TopLevelGrammar::from_lark(source);
        Self::compile(tokenizer, noun, grammar, pattern.len(), ParserLimits::default())
    }

    /// A text that the rule `start` matches, in llguidance's dialect of Lark. If it has a `%json`,
    /// numbers and depth are bounded as in [`json_schema`](Self::json_schema), but in free text.
    pub fn lark(tokenizer: &Tokenizer, source: &str) -> Result<Self> {
        let grammar = TopLevelGrammar::from_lark(checked(source)?.into());
        let grammar =
            Self::compile(tokenizer, "grammar", grammar, source.len(), ParserLimits::default())?;
        if source.contains("%json") { grammar.bounded(tokenizer) } else { Ok(grammar) }
    }

    /// A text that the rule `root` matches, in llama.cpp's GBNF. As there, a source that starts
    /// with `%llguidance` is [Lark](Self::lark).
    pub fn gbnf(tokenizer: &Tokenizer, source: &str) -> Result<Self> {
        let source = checked(source)?;
        if source.starts_with("%llguidance") {
            return Self::lark(tokenizer, source);
        }
        let lark = gbnf::to_lark(source, tokenizer).map_err(|why| invalid("grammar", why))?;
        // The parser may have to take a step for each character of each token.
        let vocab_size = tokenizer.parser_factory()?.tok_env().tok_trie().vocab_size();
        let limits = ParserLimits {
            max_items_in_row: 20_000,
            step_max_items: 64 * vocab_size.max(10_000),
            ..ParserLimits::default()
        };
        Self::compile(tokenizer, "grammar", TopLevelGrammar::from_lark(lark), source.len(), limits)
    }

    /// Whether to spend the last tokens before a generation's limit on completing its JSON, if they
    /// suffice. The generation still ends with the limit as its [reason](super::StopReason).
    ///
    /// It is on for a schema and off for Lark, where a tool call that lacks half of an argument
    /// had better not parse. It does nothing for a grammar without JSON.
    #[must_use]
    pub fn close_at_limit(self, closes_at_limit: bool) -> Self {
        Self { closes_at_limit, ..self }
    }

    fn bounded(mut self, tokenizer: &Tokenizer) -> Result<Self> {
        let vocabulary = tokenizer.parser_factory()?.tok_env().clone();
        self.bounds = Some(Bounds::new(vocabulary, &mut self.matcher));
        Ok(self)
    }

    fn forced(&mut self) -> Option<u32> {
        self.bounds.as_mut()?.forced(&self.matcher)
    }

    fn compile(
        tokenizer: &Tokenizer,
        noun: &str,
        grammar: TopLevelGrammar,
        source_bytes: usize,
        limits: ParserLimits,
    ) -> Result<Self> {
        let factory = tokenizer.parser_factory()?;
        let work = || {
            let mut matcher = Matcher::new(factory.create_parser_from_init_ext(
                GrammarInit::Serialized(grammar),
                Logger::new(0, 0),
                InferenceCapabilities::default(),
                ParserLimits { verbose_errors: false, ..limits },
            ));
            // One that cannot even begin is refused here, and not in the middle of a generation.
            matcher.compute_mask_or_eos().map_err(|why| invalid(noun, why))?;
            Ok::<_, Error>(matcher)
        };
        let stack = STACK_BYTES + STACK_BYTES_PER_BYTE * source_bytes;
        let matcher = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(stack).spawn_scoped(scope, work);
            let ended = thread.map_err(|_| Error::out_of_host_memory(stack))?.join();
            ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        let vocab_size = factory.tok_env().tok_trie().vocab_size() - 1;
        Ok(Self { matcher, vocab_size, bounds: None, closes_at_limit: false, tokens_taken: 0 })
    }
}

impl Constraint for Grammar {
    fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        if let Some(token) = self.forced().filter(|&token| (token as usize) < logits.len()) {
            logits.fill(f32::NEG_INFINITY);
            logits[token as usize] = 0.0;
            return Ok(());
        }
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(stuck)?;
        self.bounds.iter().for_each(|bounds| bounds.narrow(&mut allowed));
        for (token, logit) in logits.iter_mut().enumerate() {
            if token >= self.vocab_size || !allowed.is_allowed(token as u32) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }

    fn surely_allows(&mut self, token: u32) -> bool {
        (token as usize) < self.vocab_size
            && self.forced().is_none_or(|forced| forced == token)
            && !self.bounds.as_ref().is_some_and(|bounds| bounds.overextends_number(token))
            && self.matcher.validate_tokens(&[token]).is_ok_and(|count| count == 1)
    }

    fn steer(&mut self, token: u32, remaining: usize) -> Option<u32> {
        self.bounds.as_mut().filter(|_| self.closes_at_limit)?.steer(
            &mut self.matcher,
            token,
            remaining,
        )
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(stuck)?;
        self.tokens_taken += 1;
        if self.tokens_taken.is_multiple_of(TOKENS_PER_MASK) {
            self.matcher.compute_mask_or_eos().map_err(stuck)?;
        }
        self.bounds.iter_mut().for_each(|bounds| bounds.accept(&mut self.matcher, token));
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

/// A clone shares nothing that changes, so one sequence's failure is its own.
impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), bounds: self.bounds.clone(), ..*self }
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// `source` without a byte order mark, if it is within the limit.
fn checked(source: &str) -> Result<&str> {
    check_grammar_size(source.len()).map(|()| source.trim_start_matches('\u{FEFF}'))
}

fn invalid(noun: &str, why: impl fmt::Display) -> Error {
    Error::InvalidArgument(format!("the {noun} cannot be used: {}", brief(why)))
}

fn stuck(why: impl fmt::Display) -> Error {
    Error::InvalidArgument(format!("the grammar cannot go on: {}", brief(why)))
}

fn brief(message: impl fmt::Display) -> String {
    let message = message.to_string();
    let message = message.split("\n<non-verbose/>").next().unwrap_or_default();
    let message = message.split("\n<backtrace>").next().unwrap_or_default().trim_end();
    match message.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}...", &message[..end]),
        None => message.into(),
    }
}
