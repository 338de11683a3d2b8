//! Bounds what a JSON schema leaves open: the digits of a number, the depth, and the length.
//!
//! They only choose among the tokens that the grammar allows, and yield where it leaves no choice.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::ending::Search;
use super::position::Position;

/// An array or an object that is nested deeper is as short as it can be.
const MAX_DEPTH: usize = 32;
/// With fewer tokens to spare than this, each is checked for leaving room for an ending.
const NEAR: usize = 256;
/// With more, one token is taken to use up at most this many of them.
const GROWTH: usize = 16;

#[derive(Clone)]
pub(super) struct Bounds {
    search: Arc<Search>,
    position: Position,
    /// Whether any text may come, as in reasoning before the JSON.
    is_free: bool,
    /// Tokens that complete the text so far, if they are known.
    ending: Option<Vec<u32>>,
    /// Whether only those may still come.
    is_closing: bool,
    /// The tokens to let pass before the next search for an ending.
    unchecked: usize,
    /// How many searches in a row were of no use.
    failures: u32,
}

impl Bounds {
    pub fn new(vocabulary: TokEnv, matcher: &mut Matcher) -> Self {
        let search = Arc::new(Search::new(vocabulary));
        Self {
            is_free: search.is_in_free_text(matcher),
            search,
            position: Position::default(),
            ending: None,
            is_closing: false,
            unchecked: 0,
            failures: 0,
        }
    }

    /// The only token that may come next, if the text is being brought to an end.
    pub fn forced(&mut self, matcher: &Matcher) -> Option<u32> {
        if !self.is_closing && self.position.depth <= MAX_DEPTH {
            return None;
        }
        if self.ending.is_none() && (self.failures == 0 || self.unchecked == 0) {
            self.ending = self.search.ending(matcher.deep_clone(), self.position);
            self.note_search(self.ending.is_some());
        }
        let trie = self.search.trie();
        // The last entry stands for the end token of a vocabulary that has none.
        let end = Some(trie.eos_token()).filter(|&end| (end as usize) < trie.vocab_size() - 1);
        self.ending.as_ref()?.first().copied().or(end)
    }

    pub fn overextends_number(&self, token: u32) -> bool {
        !self.is_free && self.position.overextends_number(self.bytes(token))
    }

    /// Takes the tokens that [overextend a number](Self::overextends_number) out of `allowed`.
    pub fn narrow(&self, allowed: &mut SimpleVob) {
        if self.is_free || self.position.is_in_string() {
            return;
        }
        let mut left = allowed.clone();
        allowed
            .iter()
            .filter(|&id| self.overextends_number(id))
            .for_each(|id| left.disallow_token(id));
        if !left.is_zero() {
            *allowed = left;
        }
    }

    /// Another token, if no ending fits in `remaining` after `token`, and one does without it.
    pub fn steer(&mut self, matcher: &mut Matcher, token: u32, remaining: usize) -> Option<u32> {
        let is_expected = self.ending.as_ref().is_some_and(|ending| ending.first() == Some(&token));
        if self.is_closing || self.is_free || self.unchecked > 0 || is_expected {
            return None;
        }
        let fits = |ending: &Vec<u32>| ending.len() - 1 <= remaining;
        let known = self.ending.as_ref();
        let mut through =
            known.and_then(|known| self.search.ending_through(matcher, token, known)).filter(fits);
        if through.is_none() {
            let (mut after, mut position) = (matcher.deep_clone(), self.position);
            after.consume_token(token).ok()?;
            if self.search.is_in_free_text(&mut after) {
                return None;
            }
            position.advance(self.bytes(token));
            through = self.search.ending(after, position).map(|rest| [vec![token], rest].concat());
        }
        match through {
            Some(ending) if fits(&ending) => {
                self.note_search(true);
                self.unchecked = (remaining - (ending.len() - 1)).saturating_sub(NEAR) / GROWTH;
                self.ending = Some(ending);
                return None;
            }
            None if remaining > NEAR => {}
            _ => {
                let search = || self.search.ending(matcher.deep_clone(), self.position);
                self.ending = self.ending.take().or_else(search);
                self.is_closing =
                    self.ending.as_ref().is_some_and(|own| own.is_empty() || fits(own));
            }
        }
        self.note_search(self.is_closing);
        if self.is_closing { self.forced(matcher) } else { None }
    }

    /// Moves past a token that `matcher` has just taken.
    pub fn accept(&mut self, matcher: &mut Matcher, token: u32) {
        self.ending.take_if(|ending| ending.is_empty() || ending.remove(0) != token);
        self.unchecked = self.unchecked.saturating_sub(1);
        let mut position = self.position;
        position.advance(self.bytes(token));
        // A quote that ends free text does not begin a string.
        let was_free = self.is_free;
        self.is_free = self.search.is_in_free_text(matcher);
        self.position = if was_free || self.is_free { Position::default() } else { position };
    }

    /// A search that fails may have taken long, so each doubles the wait for the next.
    fn note_search(&mut self, was_of_use: bool) {
        self.failures = if was_of_use { 0 } else { self.failures + 1 };
        self.unchecked = (1 << self.failures.min(30)) - 1;
    }

    /// A control token has none.
    fn bytes(&self, token: u32) -> &[u8] {
        match self.search.trie().token(token) {
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => &[],
            bytes => bytes,
        }
    }
}
