//! Ops in words.

use super::{Op, Recurrence};

impl Op {
    /// The op as a user would call it.
    pub fn describe(&self) -> String {
        match self {
            Self::Random { normal: true } => "randn".into(),
            Self::Random { normal: false } => "rand".into(),
            Self::Softmax { log: true } => "log_softmax".into(),
            Self::Normalize { centered: true, .. } => "layer_norm".into(),
            Self::Normalize { centered: false, .. } => "rms_norm".into(),
            Self::Scatter { add: true, .. } => "scatter_add".into(),
            Self::Concat { .. } => "cat".into(),
            Self::Convolve(convolution) if convolution.transposed => "conv_transpose".into(),
            Self::CausalConv { .. } => "causal_conv1d".into(),
            Self::Scan(recurrence) | Self::ScanState(recurrence) => match recurrence {
                Recurrence::GatedDelta => "gated_delta_rule".into(),
                Recurrence::Selective => "selective_scan".into(),
            },
            Self::Rnn(recurrent) => format!("{:?}", recurrent.cell).to_lowercase(),
            other => other.kernel_name(),
        }
    }

    /// The name of the variant, or of the function that it holds, in lower case.
    pub(super) fn kernel_name(&self) -> String {
        let text = match self {
            Self::Custom(custom) => return custom.name(),
            Self::Unary(function) => format!("{function:?}"),
            Self::Binary(function) => format!("{function:?}"),
            Self::Compare(relation) => format!("{relation:?}"),
            Self::Reduce(reduction) => format!("{reduction:?}"),
            other => format!("{other:?}"),
        };
        text.to_lowercase().chars().take_while(char::is_ascii_alphanumeric).collect()
    }
}
