//! Whisper's prompts, its rules for timestamps, and how it moves through a long recording.

use std::ops::Range;

use anyhow::{Context as _, Result};
use ggml_torch::Tensor;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{GenerateOptions, Model, Sampling, Session};
use ggml_torch::text::Tokenizer;

use super::features::{self, WINDOW_FRAMES};

/// Timestamps are 20 ms apart, and frames 10 ms.
const FRAMES_PER_TIMESTAMP: usize = 2;
/// A window's first words start within a second.
const LATEST_START: usize = 50;
/// Models for English alone have one token fewer.
const MULTILINGUAL_VOCAB: usize = 51_865;

#[derive(serde::Deserialize)]
struct Settings {
    num_mel_bins: usize,
    decoder_start_token_id: u32,
    eos_token_id: u32,
    suppress_tokens: Option<Vec<usize>>,
    begin_suppress_tokens: Option<Vec<usize>>,
}

pub struct Transcriber<'a> {
    model: &'a Model,
    tokenizer: &'a Tokenizer,
    settings: Settings,
    /// The tokens after it are timestamps.
    no_timestamps: u32,
}

impl<'a> Transcriber<'a> {
    pub fn new(model: &'a Model, tokenizer: &'a Tokenizer, file: &Checkpoint) -> Result<Self> {
        let no_timestamps = marker(tokenizer, "notimestamps")?;
        Ok(Self { model, tokenizer, settings: file.config()?, no_timestamps })
    }

    /// Hands `write` the text of each 30 seconds or so. `language`, such as `de`, is detected if it
    /// is not given. `options` may ask for beams.
    pub fn run(
        &self,
        samples: &[f32],
        language: Option<&str>,
        options: &GenerateOptions,
        mut write: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let features =
            features::log_mel(self.model.context(), samples, self.settings.num_mel_bins)?;
        let (frames, mut session) = (features.size(1), Session::new(self.model));
        // Only timestamps tell where a window ends in the middle of a sentence.
        let is_long = frames > WINDOW_FRAMES;
        let (mut start, mut prompt) = (0, Vec::new());
        while start < frames {
            let count = WINDOW_FRAMES.min(frames - start);
            let window = features.narrow(1, start, count).pad((0, WINDOW_FRAMES - count), 0.0);
            session.encode(&window.unsqueeze(0))?;
            if prompt.is_empty() {
                prompt = self.prompt(&mut session, language)?;
                prompt.extend((!is_long).then_some(self.no_timestamps));
            }
            let sampling = self.sampling(prompt.len(), is_long);
            let options = options.clone().tokenizer(self.tokenizer).sampling(sampling);
            let mut tokens = session.generate(&prompt, &options)?.finish()?.tokens;

            start += self.cut_unfinished(&mut tokens).filter(|_| is_long).unwrap_or(count);
            tokens.retain(|&token| token < self.settings.eos_token_id);
            write(&self.tokenizer.decode(&tokens)?)?;
        }
        Ok(())
    }

    fn prompt(&self, session: &mut Session<&Model>, language: Option<&str>) -> Result<Vec<u32>> {
        let start = self.settings.decoder_start_token_id;
        if self.model.module().vocab_size() < MULTILINGUAL_VOCAB {
            return Ok(vec![start]);
        }
        let languages = start + 1..marker(self.tokenizer, "translate")?;
        let language = match language {
            Some(code) => (marker(self.tokenizer, code).ok())
                .filter(|token| languages.contains(token))
                .with_context(|| format!("the model knows no language {code:?}"))?,
            None => likeliest(&session.feed(&[start])?, languages)?,
        };
        Ok(vec![start, language, marker(self.tokenizer, "transcribe")?])
    }

    fn sampling(&self, prompt_len: usize, has_timestamps: bool) -> Sampling {
        let Settings { suppress_tokens, begin_suppress_tokens, eos_token_id, .. } = &self.settings;
        let [never, not_first] =
            [suppress_tokens, begin_suppress_tokens].map(|ids| ids.clone().unwrap_or_default());
        let (end, zero) = (*eos_token_id as usize, self.no_timestamps as usize + 1);
        Sampling::greedy().processor(move |tokens: &[u32], logits: &mut [f32]| {
            let text = &tokens[prompt_len..];
            for &token in never.iter().chain(not_first.iter().filter(|_| text.is_empty())) {
                logits[token] = f32::NEG_INFINITY;
            }
            if has_timestamps {
                keep_timestamps_in_order(text, logits, end, zero);
            }
        })
    }

    /// Drops a last segment that the window cut short, and gives the frames before it.
    fn cut_unfinished(&self, tokens: &mut Vec<u32>) -> Option<usize> {
        let is_time = |token: &u32| *token > self.no_timestamps;
        if matches!(&tokens[..], [.., word, last] if !is_time(word) && is_time(last)) {
            return None;
        }
        let end = tokens.windows(2).rposition(|pair| pair.iter().all(is_time))?;
        let time = (tokens[end] - self.no_timestamps - 1) as usize;
        tokens.truncate(end);
        Some(time.max(1) * FRAMES_PER_TIMESTAMP)
    }
}

/// Each segment is a time, words and a later time. `end` is the first token that is no word, and
/// `zero` the first timestamp.
fn keep_timestamps_in_order(text: &[u32], logits: &mut [f32], end: usize, zero: usize) {
    let (is_time, all) = (|token: &u32| *token as usize >= zero, logits.len());
    let latest = text.iter().rfind(|token| is_time(token)).map_or(zero, |&token| token as usize);
    let forbidden = match text {
        [] => [0..zero, zero + LATEST_START + 1..all],
        // A segment has ended. The next may start at the same time.
        [.., word, last] if !is_time(word) && is_time(last) => [0..end, zero - 1..latest],
        [.., last] if is_time(last) => [0..0, zero - 1..all],
        _ => [0..0, zero - 1..latest + 1],
    };
    forbidden.into_iter().for_each(|tokens| logits[tokens].fill(f32::NEG_INFINITY));

    // The times share their probability, so together they compete with the best word.
    let (words, times) = logits.split_at_mut(zero);
    let best = words.iter().copied().fold(f32::MIN, f32::max);
    if times.iter().map(|logit| (logit - best).exp()).sum::<f32>() > 1.0 {
        words.fill(f32::NEG_INFINITY);
    }
}

fn marker(tokenizer: &Tokenizer, name: &str) -> Result<u32> {
    let spelling = format!("<|{name}|>");
    tokenizer.token_id(&spelling).with_context(|| format!("the tokenizer has no {spelling}"))
}

fn likeliest(logits: &Tensor, among: Range<u32>) -> Result<u32> {
    let best: u32 = logits.narrow(-1, among.start as usize, among.len()).argmax(-1).item()?;
    Ok(among.start + best)
}
