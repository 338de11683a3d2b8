//! The flags that say how messages become a prompt.

use std::path::PathBuf;

use anyhow::Result;
use ggml_torch::text::{Chat, Tokenizer};

use crate::args::read_text;
use crate::escape::EscapeArg;

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
pub struct SystemArgs {
    /// The system prompt (also -sys)
    #[arg(long, visible_alias = "system", alias = "sys", value_name = "TEXT")]
    #[arg(allow_hyphen_values = true)]
    system_prompt: Option<String>,

    /// A file that holds the system prompt (also -sysf)
    #[arg(long, value_name = "FILE", conflicts_with = "system_prompt")]
    system_prompt_file: Option<PathBuf>,
}

impl SystemArgs {
    pub fn read(&self, escape: &EscapeArg) -> Result<Option<String>> {
        let from_file = self.system_prompt_file.as_deref().map(read_text).transpose()?;
        Ok(from_file.as_ref().or(self.system_prompt.as_ref()).map(|text| escape.apply(text)))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
pub struct TemplateArgs {
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,

    /// Variables for the template as a JSON object, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Variables>(json))]
    chat_template_kwargs: Option<Variables>,

    /// Set the template's enable_thinking (also -rea)
    #[arg(long, value_parser = ["on", "off", "auto"])]
    reasoning: Option<String>,
}

type Variables = serde_json::Map<String, serde_json::Value>;

impl TemplateArgs {
    /// The tokenizer with the chosen template, and a chat that holds its variables.
    pub fn apply(&self, mut tokenizer: Tokenizer) -> Result<(Tokenizer, Chat)> {
        if let Some(file) = &self.chat_template_file {
            tokenizer = tokenizer.with_chat_template(read_text(file)?);
        }
        let mut chat = Chat::new();
        if let Some(choice) = self.reasoning.as_ref().filter(|choice| *choice != "auto") {
            chat.set("enable_thinking", choice == "on")?;
        }
        for (name, value) in self.chat_template_kwargs.iter().flatten() {
            chat.set(name, value)?;
        }
        Ok((tokenizer, chat))
    }
}
