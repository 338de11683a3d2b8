//! Writing to stdout and stderr. Models and their files are not trusted with the terminal, and
//! `println!` would panic on a closed pipe.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use ggml_torch::model::{Completion, StopReason};

/// Writes to stdout at once: exactly to a file or a pipe, and made harmless to a terminal.
pub fn text(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if stdout.is_terminal() {
        stdout.write_all(harmless(text).as_bytes())?;
    } else {
        stdout.write_all(text.as_bytes())?;
    }
    stdout.flush()
}

/// Writes a line to stdout, as [`text`] does.
pub fn line(line: impl Display) -> io::Result<()> {
    text(&format!("{line}\n"))
}

/// Writes a line to stderr.
pub fn note(note: impl Display) {
    aside(&format!("{note}\n"));
}

/// Writes to stderr.
pub fn aside(text: &str) {
    // A closed stderr is no reason to stop.
    let _ = io::stderr().write_all(harmless(text).as_bytes());
}

/// Writes to stderr how fast a generation went.
pub fn statistics(prompt_tokens: usize, completion: &Completion) {
    let Completion { reused_tokens, prefill_time, decode_time, stop, .. } = *completion;
    let (computed, generated) = (prompt_tokens - reused_tokens, completion.tokens.len());
    // The first token comes with the prompt, and an end token takes as long as any other.
    let decoded = (generated + usize::from(stop == StopReason::EndToken)).saturating_sub(1);
    let rate = |count: usize, time: Duration| match count as f64 / time.as_secs_f64() {
        rate if rate.is_normal() => format!(" at {rate:.1}/s"),
        _ => String::new(),
    };
    note(format_args!(
        "[prompt: {reused_tokens} tokens cached, {computed} read{}; generated: {generated}{}{}]",
        rate(computed, prefill_time),
        rate(decoded, decode_time),
        if stop == StopReason::ContextFull { "; the context is full" } else { "" },
    ));
}

/// Spells out control characters, as JSON does, apart from newline and tab. A carriage return is
/// dropped: before a newline it shows nothing, and anywhere else it would hide text.
fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\r' => {}
            '\n' | '\t' => shown.push(c),
            _ if c.is_control() => shown += &format!("\\u{:04x}", u32::from(c)),
            _ => shown.push(c),
        }
    }
    shown
}

/// Sends the library's warnings to stderr.
pub fn show_warnings() {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("ggml")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            note(format_args!("warning: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_codes_are_spelled_out() {
        let shown = super::harmless("a\x1b[2J\u{9b}1m\x07\x08\x7f\r\n\té");
        assert_eq!(shown, "a\\u001b[2J\\u009b1m\\u0007\\u0008\\u007f\n\té");
    }
}
