//! Prompt lookup: guessing that a sequence goes on as it did the last time it ended this way.

/// The shortest match that is worth a guess, and what that can rise to after misses.
const MIN_MATCH: usize = 3;
/// A longer match predicts no better. It also makes the longest pass 16 tokens.
const MAX_MATCH: usize = 16;

pub(super) struct Drafter {
    needed_match: usize,
}

impl Drafter {
    pub fn new() -> Self {
        Self { needed_match: MIN_MATCH }
    }

    /// At most `limit` tokens that may follow `sequence`: the longer the match, the more.
    pub fn draft(&self, sequence: &[u32], limit: usize) -> Vec<u32> {
        let matched = |end: usize| {
            let pairs = sequence[..end].iter().rev().zip(sequence.iter().rev());
            pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        // Of equal matches the latest wins.
        match (1..sequence.len()).map(|end| (matched(end), end)).max() {
            Some((length, end)) if length >= self.needed_match => {
                sequence[end..].iter().cycle().take(limit.min(length - 1)).copied().collect()
            }
            _ => Vec::new(),
        }
    }

    /// Asks for better evidence after a draft that was wasted, and for less after a good one.
    pub fn record(&mut self, accepted: usize) {
        let needed = match accepted {
            0 => self.needed_match + 2,
            _ => self.needed_match.saturating_sub(accepted - 1),
        };
        self.needed_match = needed.clamp(MIN_MATCH, MAX_MATCH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_continued() {
        let drafter = Drafter::new();
        let sequence = [1, 2, 3, 4, 50, 51, 52, 53, 2, 3, 4, 60, 1, 2, 3, 4];
        assert_eq!(drafter.draft(&sequence, 9), [50, 51, 52]);
        assert_eq!(drafter.draft(&sequence, 1), [50]);
        assert_eq!(drafter.draft(&[7, 8, 7, 8, 7, 8, 7, 8], 9), [7, 8, 7, 8, 7]);
        assert!(drafter.draft(&[1, 2, 9, 1, 2], 9).is_empty());
    }

    #[test]
    fn misses_make_drafts_rarer_until_one_succeeds() {
        let (mut drafter, sequence) = (Drafter::new(), [1, 2, 3, 4, 5, 1, 2, 3]);
        drafter.record(0);
        assert!(drafter.draft(&sequence, 9).is_empty());
        drafter.record(4);
        assert_eq!(drafter.draft(&sequence, 9), [4, 5]);
    }
}
