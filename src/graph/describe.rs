//! Ops in words.

use super::Op;

impl Op {
    /// The op as a user would call it.
    pub fn describe(&self) -> String {
        let variant = |text: String| {
            text.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default().to_lowercase()
        };
        match self {
            Self::Unary(function) => variant(format!("{function:?}")),
            Self::Binary(function) => variant(format!("{function:?}")),
            Self::Compare(relation) => variant(format!("{relation:?}")),
            Self::Reduce(reduction) => variant(format!("{reduction:?}")),
            Self::Random { normal: true } => "randn".into(),
            Self::Random { normal: false } => "rand".into(),
            Self::Softmax { log: true } => "log_softmax".into(),
            Self::Normalize { centered: true, .. } => "layer_norm".into(),
            Self::Normalize { centered: false, .. } => "rms_norm".into(),
            Self::Scatter { add: true, .. } => "scatter_add".into(),
            Self::Concat { .. } => "cat".into(),
            other => variant(format!("{other:?}")),
        }
    }
}
