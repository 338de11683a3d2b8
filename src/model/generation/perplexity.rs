//! Perplexity, by llama.cpp's method.

use super::logits;
use super::prefix_cache::PrefixCache;
use crate::model::Model;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// How surprising a model finds a text: the exponential of the mean negative log-probability.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Perplexity {
    /// The perplexity.
    pub value: f64,
    /// Its standard error.
    pub error: f64,
    /// How many tokens were scored.
    pub tokens: usize,
}

pub(super) fn estimates<'a>(
    model: &'a Model,
    prefix: &'a mut PrefixCache,
    tokenizer: &Tokenizer,
    text: &str,
    window: usize,
) -> Result<impl ExactSizeIterator<Item = Result<Perplexity>> + use<'a>> {
    const MIN_WINDOW: usize = 4;
    let (tokens, bos) = (tokenizer.encode_document(text)?, tokenizer.leading_bos());
    if window < MIN_WINDOW || tokens.len() < window {
        return Err(Error::InvalidArgument(format!(
            "perplexity needs a window of {MIN_WINDOW} tokens or more and a text that fills one, \
             but the window has {window} and the text {}",
            tokens.len()
        )));
    }
    model.check_tokens(&tokens)?;

    let mut surprises = Surprises::default();
    Ok((0..tokens.len() / window).map(move |index| {
        let mut chunk = tokens[index * window..][..window].to_vec();
        chunk[0] = bos.unwrap_or(chunk[0]);
        // The first half is only context, so that no token is predicted from almost nothing.
        let mut targets = chunk[window / 2 + 1..].iter();
        prefix.run(model, &chunk[..window - 1], targets.len(), None, &mut |rows| {
            for (row, &target) in rows.chunks(model.module().vocab_size()).zip(&mut targets) {
                surprises.add(f64::from(logits::log_sum_exp(row)? - row[target as usize]));
            }
            Ok(())
        })?;
        Ok(surprises.perplexity())
    }))
}

#[derive(Default)]
struct Surprises {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Surprises {
    fn add(&mut self, surprise: f64) {
        self.count += 1;
        self.sum += surprise;
        self.squares += surprise * surprise;
    }

    fn perplexity(&self) -> Perplexity {
        let count = self.count as f64;
        let mean = self.sum / count;
        let variance = (self.squares / count - mean * mean).max(0.0);
        let error = mean.exp() * (variance / (count - 1.0).max(1.0)).sqrt();
        Perplexity { value: mean.exp(), error, tokens: self.count }
    }
}
