//! What did not fit when weights were loaded.

use std::fmt;

/// The keys of a state dict that do not fit a module.
///
/// Printing it lists them, with a guess at the key that was meant for the first missing ones.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Keys that the module has and the state dict lacks.
    pub missing: Vec<String>,
    /// Keys that the state dict has and the module lacks.
    pub unexpected: Vec<String>,
    /// Keys whose shapes differ, with the shape that the module expects and the one that was given.
    pub misshapen: Vec<(String, Vec<usize>, Vec<usize>)>,
}

impl LoadReport {
    /// Whether everything fitted.
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty() && self.misshapen.is_empty()
    }
}

/// The same as `Display`, since `unwrap` and an error out of `main` print this.
impl fmt::Debug for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// A guess reads every unexpected key, and a few show the rule.
        const GUESSES: usize = 16;
        if self.is_empty() {
            return f.write_str("all keys matched");
        }
        let (missing, unexpected, misshapen) =
            (self.missing.len(), self.unexpected.len(), self.misshapen.len());
        write!(f, "{missing} missing, {unexpected} unexpected, {misshapen} misshapen")?;
        // Keys come from files, so they are escaped.
        for (at, key) in self.missing.iter().enumerate() {
            write!(f, "\n  missing: {}", key.escape_debug())?;
            if at < GUESSES {
                f.write_str(&did_you_mean(key, self.unexpected.iter().map(String::as_str)))?;
            }
        }
        for key in &self.unexpected {
            write!(f, "\n  unexpected: {}", key.escape_debug())?;
        }
        for (key, expected, given) in &self.misshapen {
            write!(f, "\n  misshapen: {} is {given:?}, not {expected:?}", key.escape_debug())?;
            if given.len() == 2 && given.iter().rev().eq(expected) {
                f.write_str(" (is it transposed?)")?;
            }
        }
        Ok(())
    }
}

/// A remark that names the one of `keys` that is most like `wanted`, or nothing if none is close.
pub(crate) fn did_you_mean<'a>(wanted: &str, keys: impl Iterator<Item = &'a str>) -> String {
    /// Comparing two keys takes the product of their lengths, so both are bounded.
    const LONGEST_KEY: usize = 256;
    const MOST_KEYS: usize = 20_000;
    let is_below = |long: &str, short: &str| {
        long.strip_suffix(short).is_some_and(|prefix| prefix.ends_with('.'))
    };
    let likeness = |key: &str| {
        let differs_by_prefix = is_below(key, wanted) || is_below(wanted, key);
        strsim::normalized_levenshtein(wanted, key) + f64::from(differs_by_prefix)
    };
    let candidates = keys.filter(|key| key.len().max(wanted.len()) <= LONGEST_KEY).take(MOST_KEYS);
    let best = (candidates.map(|key| (likeness(key), key)))
        .filter(|&(likeness, _)| likeness >= 0.5)
        .reduce(|best, next| if next.0 > best.0 { next } else { best });
    best.map(|(_, key)| format!(" (did you mean {}?)", key.escape_debug())).unwrap_or_default()
}
