//! Reading messages: with a line editor on a terminal, and line by line from anything else.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

pub struct Input(Option<DefaultEditor>);

impl Input {
    pub fn new() -> Result<Self> {
        let can_edit = io::stdin().is_terminal() && io::stdout().is_terminal();
        Ok(Self(can_edit.then(DefaultEditor::new).transpose()?))
    }

    /// Lets the arrow keys bring `message` back.
    pub fn remember(&mut self, message: &str) -> Result<()> {
        if let Some(editor) = &mut self.0 {
            editor.add_history_entry(message)?;
        }
        Ok(())
    }

    /// A line, joined with the next wherever it ends with a backslash. `None` is the end.
    pub fn message(&mut self) -> Result<Option<String>> {
        let mut message = String::new();
        if io::stdin().is_terminal() {
            crate::output::text(if self.0.is_some() { "\n" } else { "\n> " })?;
        }
        loop {
            let line = self.line(if message.is_empty() { "> " } else { "  " });
            match line.context("cannot read the message")? {
                Line::Text(line) => message += line.trim_start_matches('\u{FEFF}'),
                Line::End => return Ok(Some(message).filter(|message| !message.is_empty())),
                Line::Interrupted => return Ok(None),
            }
            match message.strip_suffix('\\') {
                Some(start) => message = format!("{start}\n"),
                None => return self.remember(&message).map(|()| Some(message)),
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Line> {
        let Some(editor) = &mut self.0 else {
            return Ok(io::stdin().lines().next().transpose()?.map_or(Line::End, Line::Text));
        };
        match editor.readline(prompt) {
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Interrupted) => Ok(Line::Interrupted),
            line => Ok(Line::Text(line?)),
        }
    }
}

enum Line {
    Text(String),
    End,
    Interrupted,
}
