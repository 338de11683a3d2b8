//! What did not fit when weights were loaded.

use std::fmt;

/// The keys of a state dict that do not fit a module.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("all keys matched");
        }
        let (missing, unexpected, misshapen) =
            (self.missing.len(), self.unexpected.len(), self.misshapen.len());
        write!(f, "{missing} missing, {unexpected} unexpected, {misshapen} misshapen")?;
        // Keys come from files, so they are escaped.
        for key in &self.missing {
            write!(f, "\n  missing: {}", key.escape_debug())?;
        }
        for key in &self.unexpected {
            write!(f, "\n  unexpected: {}", key.escape_debug())?;
        }
        for (key, expected, given) in &self.misshapen {
            write!(f, "\n  misshapen: {} is {given:?}, not {expected:?}", key.escape_debug())?;
        }
        Ok(())
    }
}
