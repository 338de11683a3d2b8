//! The flags that hold a text to a schema or a grammar.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ggml_torch::model::{GenerateOptions, Grammar};
use ggml_torch::text::{ReplyFormat, Tokenizer};

use crate::args::read_text;

#[derive(clap::Args)]
#[command(next_help_heading = "Constraining")]
#[group(multiple = false)]
pub struct ConstraintArgs {
    /// Generate JSON that is valid under this schema, such as '{"type": "object"}'
    #[arg(short, long, value_name = "JSON")]
    json_schema: Option<String>,

    /// The same, with the schema in a file (also -jf)
    #[arg(long, value_name = "FILE")]
    json_schema_file: Option<PathBuf>,

    /// Generate text that this GBNF grammar matches
    #[arg(long, value_name = "GBNF")]
    grammar: Option<String>,

    /// The same, with the grammar in a file
    #[arg(long, value_name = "FILE")]
    grammar_file: Option<PathBuf>,

    /// Generate text that this regular expression matches as a whole
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    regex: Option<String>,
}

pub struct Constraint {
    source: Option<Source>,
    /// The latest grammar, with the Lark that a reply's format made of the schema, if one did.
    compiled: Option<(Option<String>, Grammar)>,
}

enum Source {
    Schema(String),
    Grammar(String),
    Regex(String),
}

impl ConstraintArgs {
    pub fn read(&self) -> Result<Constraint> {
        let source = match self {
            Self { json_schema: Some(json), .. } => Some(Source::Schema(json.clone())),
            Self { json_schema_file: Some(file), .. } => Some(Source::Schema(read_text(file)?)),
            Self { grammar: Some(source), .. } => Some(Source::Grammar(source.clone())),
            Self { grammar_file: Some(file), .. } => Some(Source::Grammar(read_text(file)?)),
            Self { regex: Some(pattern), .. } => Some(Source::Regex(pattern.clone())),
            _ => None,
        };
        Ok(Constraint { source, compiled: None })
    }
}

impl Constraint {
    /// With a `format`, JSON may come after reasoning.
    pub fn apply(
        &mut self,
        options: GenerateOptions,
        tokenizer: Option<&Tokenizer>,
        format: Option<&ReplyFormat>,
    ) -> Result<GenerateOptions> {
        let Some(source) = &self.source else { return Ok(options) };
        let tokenizer = tokenizer.context("a constraint needs the model's tokenizer")?;
        let lark = match (source, format) {
            (Source::Schema(json), Some(format)) => Some(format.json_grammar(json)?),
            _ => None,
        };
        let known = self.compiled.take().filter(|(made_from, _)| *made_from == lark);
        let grammar = match (known, &lark, source) {
            (Some((_, grammar)), ..) => grammar,
            (_, Some(lark), _) => Grammar::lark(tokenizer, lark)?.close_at_limit(true),
            (.., Source::Schema(json)) => Grammar::json_schema(tokenizer, json)?,
            (.., Source::Grammar(source)) => Grammar::gbnf(tokenizer, source)?,
            (.., Source::Regex(pattern)) => Grammar::regex(tokenizer, pattern)?,
        };
        self.compiled = Some((lark, grammar.clone()));
        Ok(options.constraint(grammar))
    }
}
