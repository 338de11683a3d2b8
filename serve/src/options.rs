//! The fields that chats and completions share.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ggml_torch::model::{GenerateOptions, Grammar, Sampling};
use ggml_torch::text::Tokenizer;
use serde::Deserialize;
use serde_json::Value;

use crate::error::{ApiError, Result, at_most};
use crate::limits;
use crate::state::Generator;

#[derive(Deserialize)]
pub struct Options {
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    n: Option<usize>,
    stop: Option<Stop>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    response_format: Option<ResponseFormat>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    frequency_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<i128>,
    // The rest are llama.cpp's.
    top_k: Option<i64>,
    min_p: Option<f32>,
    #[serde(alias = "repetition_penalty")]
    repeat_penalty: Option<f32>,
    ignore_eos: Option<bool>,
    grammar: Option<String>,
    json_schema: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

/// A text or its ids, or a list of either.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum Inputs {
    One(Input),
    Many(Vec<Input>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Inputs {
    pub fn into_list(self) -> Vec<Input> {
        match self {
            Self::One(input) => vec![input],
            Self::Many(inputs) => inputs,
        }
    }
}

impl Options {
    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// How many answers each of this many prompts gets.
    pub fn choices(&self, prompts: usize) -> Result<usize> {
        let count = self.n.unwrap_or(1);
        if count == 0 {
            return Err(ApiError::invalid("n", "n must be at least 1"));
        }
        at_most("n", count.saturating_mul(prompts), limits::CHOICES, "choices").map(|()| count)
    }

    /// The JSON schema that the answer must follow.
    pub fn schema(&self) -> Option<String> {
        let schema = match &self.response_format {
            None | Some(ResponseFormat::Text) => Some(self.json_schema.as_ref()?),
            Some(ResponseFormat::JsonObject { schema }) => schema.as_ref(),
            Some(ResponseFormat::JsonSchema { json_schema }) => json_schema.schema.as_ref(),
        };
        Some(schema.map_or(r#"{"type": "object"}"#.into(), Value::to_string))
    }

    /// The options of each of `count` choices. `grammar` is what the schema or the tools call for,
    /// and `usual_length` applies if the request gives none.
    pub fn each(
        &self,
        count: usize,
        generator: &Generator,
        tokenizer: &Tokenizer,
        grammar: Option<Grammar>,
        usual_length: usize,
    ) -> Result<Vec<GenerateOptions>> {
        let length = match self.max_completion_tokens.or(self.max_tokens) {
            None => usual_length,
            Some(-1) => usize::MAX,
            Some(count) => (count.try_into())
                .map_err(|_| ApiError::invalid("max_tokens", "max_tokens cannot be negative"))?,
        };
        let mut options = GenerateOptions::new()
            .tokenizer(tokenizer)
            .max_tokens(length.min(generator.max_tokens.unwrap_or(length)))
            .ignore_eos(self.ignore_eos == Some(true));
        for stop in self.stop_strings()? {
            options = options.stop_at(stop);
        }
        if let Some(grammar) = self.only_grammar(tokenizer, grammar)? {
            options = options.constraint(grammar);
        }
        let sampling = self.sampling(generator)?;
        let choice = |index: usize| match self.seed {
            // To llama.cpp's clients, -1 is no seed.
            None | Some(-1) => options.clone().sampling(sampling.clone()),
            Some(seed) => {
                let seed = (seed as u64).wrapping_add(index as u64);
                options.clone().sampling(sampling.clone().seed(seed))
            }
        };
        Ok((0..count).map(choice).collect())
    }

    fn stop_strings(&self) -> Result<&[String]> {
        let strings = match &self.stop {
            None => &[],
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Many(stops)) => &stops[..],
        };
        at_most("stop", strings.len(), limits::STOP_STRINGS, "strings")?;
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        at_most("stop", longest, limits::STOP_STRING_BYTES, "bytes").map(|()| strings)
    }

    fn only_grammar(
        &self,
        tokenizer: &Tokenizer,
        other: Option<Grammar>,
    ) -> Result<Option<Grammar>> {
        let Some(source) = self.grammar.as_ref().filter(|source| !source.is_empty()) else {
            return Ok(other);
        };
        if other.is_some() {
            let why = "a grammar cannot be combined with a JSON format or a forced tool call";
            return Err(ApiError::invalid("grammar", why));
        }
        Grammar::gbnf(tokenizer, source).map(Some).map_err(ApiError::blaming("grammar"))
    }

    fn sampling(&self, generator: &Generator) -> Result<Sampling> {
        type Setter = fn(Sampling, f32) -> Sampling;
        let settings: [(_, _, _, Setter); 6] = [
            ("temperature", self.temperature, 0.0..=2.0, Sampling::temperature),
            ("top_p", self.top_p, 0.0..=1.0, Sampling::top_p),
            ("min_p", self.min_p, 0.0..=1.0, Sampling::min_p),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0, Sampling::frequency_penalty),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0, Sampling::presence_penalty),
            ("repeat_penalty", self.repeat_penalty, 0.01..=100.0, Sampling::repeat_penalty),
        ];
        let mut sampling = generator.sampling.clone();
        for (name, value, range, set) in settings {
            if let Some(value) = value {
                sampling = set(sampling, within(name, value, range)?);
            }
        }
        if let Some(count) = self.top_k {
            sampling = sampling.top_k(count.try_into().unwrap_or(0));
        }
        let Some(biases) = self.logit_bias.clone().filter(|biases| !biases.is_empty()) else {
            return Ok(sampling);
        };
        let vocab_size = generator.engine.model().module().vocab_size();
        for (&token, &bias) in &biases {
            within("logit_bias", bias, -100.0..=100.0)?;
            if token as usize >= vocab_size {
                let why = format!("logit_bias: {token} is not in a vocabulary of {vocab_size}");
                return Err(ApiError::invalid("logit_bias", why));
            }
        }
        Ok(sampling.processor(move |_: &[u32], logits: &mut [f32]| {
            biases.iter().for_each(|(&token, bias)| logits[token as usize] += bias);
        }))
    }
}

fn within(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(ApiError::invalid(name, format!("{name} must be from {least} to {most}, not {value}")))
}
