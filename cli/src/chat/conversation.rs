//! The turns of a chat, which of them the model still sees, and their file.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ggml_torch::text::{Chat, Tokenizer};
use serde::{Deserialize, Serialize};

use crate::args::read_text;

const VERSION: u64 = 1;

#[derive(Clone, Deserialize, Serialize)]
pub struct Conversation {
    version: u64,
    pub system_prompt: Option<String>,
    pub turns: Vec<Turn>,
    /// How many of the first turns the model no longer sees.
    pub dropped: usize,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Turn {
    pub user: String,
    pub assistant: String,
}

/// How a conversation becomes a prompt.
pub struct Prompter {
    pub tokenizer: Tokenizer,
    /// The template's variables, and no messages.
    pub variables: Chat,
    pub capacity: usize,
    /// The tokens to leave for a reply.
    pub reply_room: usize,
}

impl Conversation {
    pub fn new(system_prompt: Option<String>) -> Self {
        Self { version: VERSION, system_prompt, turns: Vec::new(), dropped: 0 }
    }

    /// The messages of a session lie beside its cache.
    pub fn path_beside(session: &Path) -> PathBuf {
        let mut name = session.as_os_str().to_owned();
        name.push(".chat.json");
        name.into()
    }

    pub fn load(path: &Path) -> Result<Self> {
        let parse = |json: &str| {
            let value: serde_json::Value = serde_json::from_str(json)?;
            ensure!(
                value["version"] == VERSION,
                "its version is {}, not {VERSION}",
                value["version"]
            );
            let conversation = Self::deserialize(value)?;
            ensure!(
                conversation.dropped <= conversation.turns.len(),
                "it drops more turns than it has"
            );
            Ok(conversation)
        };
        parse(&read_text(path)?).with_context(|| format!("cannot resume from {}", path.display()))
    }

    /// The file appears whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let write = || -> Result<()> {
            let folder = std::path::absolute(path)?.with_file_name("");
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.as_file().sync_all()?;
            Ok(file.persist(path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Prompter {
    /// The chat that ends with `message`, without the first `dropped` turns.
    pub fn chat(&self, conversation: &Conversation, dropped: usize, message: &str) -> Chat {
        let mut chat = self.variables.clone();
        if let Some(prompt) = &conversation.system_prompt {
            chat.push("system", prompt);
        }
        for Turn { user, assistant } in &conversation.turns[dropped..] {
            chat.push("user", user).push("assistant", assistant);
        }
        chat.push("user", message);
        chat
    }

    /// The prompt that ends with `message`, and how many turns it leaves out.
    ///
    /// Dropping a turn has the model read all the later ones again. So once the context is full,
    /// turns go until half of it is free.
    pub fn prompt(&self, conversation: &Conversation, message: &str) -> Result<(Vec<u32>, usize)> {
        let encode =
            |dropped| self.tokenizer.encode_chat(&self.chat(conversation, dropped, message));
        let prompt = encode(conversation.dropped)?;
        if prompt.len().saturating_add(self.reply_room) <= self.capacity {
            return Ok((prompt, conversation.dropped));
        }
        let counts = Vec::from_iter(conversation.dropped..conversation.turns.len());
        let is_long = |&count: &usize| encode(count).is_ok_and(|ids| ids.len() > self.capacity / 2);
        let dropped = conversation.dropped + counts.partition_point(is_long);
        Ok((encode(dropped)?, dropped))
    }
}
