//! The vocabulary as llguidance takes it: a trie of each token's bytes.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::Tokenizer;
use crate::{Error, Result};

impl Tokenizer {
    /// What makes parsers for this vocabulary. It is built on first use, and clones share it.
    pub(crate) fn parser_factory(&self) -> Result<&ParserFactory> {
        let factory = self.0.parser_factory.get_or_init(|| {
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(self.trie()));
            let mut factory = ParserFactory::new_simple(&tokens).map_err(|why| why.to_string())?;
            factory.quiet();
            Ok(factory)
        });
        factory.as_ref().map_err(|why| Error::Unsupported(format!("no grammar can be used: {why}")))
    }

    /// It has one entry more than the vocabulary: the end token of a vocabulary that has none.
    fn trie(&self) -> TokTrie {
        let size = self.0.pipeline.get_vocab(true).into_values().max().map_or(0, |last| last + 1);
        let bytes = |id: u32| {
            if self.0.control.contains(&id) || self.end_tokens().contains(&id) {
                // No text matches it, and a grammar can name it.
                let spelling = self.0.pipeline.id_to_token(id).unwrap_or_default();
                return [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat();
            }
            self.bytes(id, false)
        };
        // The trie cannot be deeper. A token that is left out is never allowed.
        let usable = |bytes: Vec<u8>| if bytes.len() < 1000 { bytes } else { Vec::new() };
        let tokens = Vec::from_iter((0..=size).map(bytes).map(usable));
        let mut ends = Vec::from_iter(self.end_tokens().iter().copied().filter(|&id| id < size));
        ends.push(size);
        TokTrie::from(&TokRxInfo::new(size + 1, ends[0]), &tokens).with_eos_tokens(&ends)
    }
}
