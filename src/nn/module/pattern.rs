//! Patterns over dotted keys.

/// Matches a key, or the path of a module above it. `*` stands for any text within one part, and
/// the part `**` for any number of parts.
#[derive(Debug)]
pub(crate) struct Pattern(Vec<Piece>);

/// Keys and patterns are handled with a dot before every part, so that no part is special.
#[derive(Debug)]
enum Piece {
    Text(String),
    WithinPart,
    Parts,
}

/// What the wildcards of a pattern stood for, and the part of the key below the match.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Match {
    wildcards: Vec<String>,
    below: String,
}

impl Pattern {
    pub fn new(pattern: &str) -> Self {
        let mut pieces = Vec::new();
        for part in pattern.split('.').filter(|part| !part.is_empty()) {
            if part == "**" {
                pieces.push(Piece::Parts);
                continue;
            }
            for (at, text) in format!(".{part}").split('*').enumerate() {
                pieces.extend((at > 0).then_some(Piece::WithinPart));
                pieces.push(Piece::Text(text.to_owned()));
            }
        }
        Self(pieces)
    }

    /// Each wildcard takes as little as it can.
    pub fn find(&self, key: &str) -> Option<Match> {
        let (key, mut taken) = (format!(".{key}"), Vec::new());
        let below = consume(&self.0, &key, &mut taken)?.to_owned();
        Some(Match { wildcards: taken.into_iter().rev().map(str::to_owned).collect(), below })
    }

    pub fn wildcards(&self) -> usize {
        self.0.iter().filter(|piece| !matches!(piece, Piece::Text(_))).count()
    }

    /// The key that this pattern gives with the wildcards of `found`, taken in order.
    pub fn fill(&self, found: &Match) -> String {
        let mut wildcards = found.wildcards.iter().map(|text| text.trim_start_matches('.'));
        let mut key = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => key.push_str(text),
                Piece::WithinPart => key.extend(wildcards.next()),
                Piece::Parts => {
                    if let Some(parts) = wildcards.next().filter(|parts| !parts.is_empty()) {
                        key.extend([".", parts]);
                    }
                }
            }
        }
        key.push_str(&found.below);
        key.strip_prefix('.').unwrap_or(&key).to_owned()
    }
}

/// What is left of `key` after `pieces`. The wildcards' texts go to `taken`, last first.
fn consume<'a>(pieces: &[Piece], key: &'a str, taken: &mut Vec<&'a str>) -> Option<&'a str> {
    let ends_part = |at: usize| key.as_bytes().get(at).is_none_or(|&byte| byte == b'.');
    let Some((piece, rest)) = pieces.split_first() else { return ends_part(0).then_some(key) };
    let longest = match piece {
        Piece::Text(text) => return consume(rest, key.strip_prefix(text)?, taken),
        Piece::WithinPart => key.find('.').unwrap_or(key.len()),
        Piece::Parts if ends_part(0) => key.len(),
        Piece::Parts => return None,
    };
    let can_end = |&at: &usize| match piece {
        Piece::Parts => ends_part(at),
        _ => key.is_char_boundary(at),
    };
    (0..=longest).filter(can_end).find_map(|at| {
        let below = consume(rest, &key[at..], taken)?;
        taken.push(&key[..at]);
        Some(below)
    })
}
