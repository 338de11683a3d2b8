//! The private op set, from which the public API is composed.

use std::sync::Arc;

use crate::kernels::{
    Binary, Comparison, Convolution, Pooling, Recurrence, Recurrent, Reduction, Unary, Windows,
};
use crate::layout::Layout;

/// What a node computes. Its result is always dense.
///
/// `tensor/` establishes what each variant asks of its inputs. No input is empty, any layout will
/// do unless one is named, and the rows of a quantized input are whole blocks. Values that change
/// from call to call are inputs and not fields, so that the plan survives them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    /// Data that was given, or a result of an earlier evaluation.
    Stored,
    /// Takes no memory until it is written.
    Zeros,
    /// From I64 `[start, step]`, which for an F32 result hold the bits of f64 values.
    Arange,
    /// From an I64 seed.
    Random {
        normal: bool,
    },
    /// Converts to the node's dtype. One of the two is F32, or neither is a float, or they are
    /// equal. Quantizing takes a contiguous input.
    Copy,
    /// The adjoint of a view: adds each F32 element to zeros, at its place in the layout.
    Unview(Box<Layout>),
    Unary(Unary),
    /// Of two inputs with the node's sizes and dtype: F32, I64, or Bool for the extremes.
    Binary(Binary),
    /// Of two inputs with the node's sizes, both F32 or both I64.
    Compare(Comparison),
    /// Of a Bool condition and two unquantized inputs, all with the node's sizes.
    Where,
    /// A contiguous `[outer, len, inner]` to `[outer, inner]`: F32, I64, or Bool for the extremes.
    Reduce(Reduction),
    /// Along the middle of a contiguous F32 or I64 `[outer, len, inner]`.
    CumSum,
    /// Along the middle of a contiguous F32 or I64 `[outer, len, inner]`.
    Pool(Pooling, Box<Windows>),
    /// A Rust function of contiguous F32 and I64 inputs.
    Custom(Box<super::Custom>),
    /// Weighted sums along the middle of an F32 `[outer, len, inner]`, by I64 places and F32 weights
    /// `[results, taps]`, which have no gradient. All are contiguous.
    Resample {
        adjoint: bool,
    },
    /// Along contiguous F32 rows.
    Softmax {
        log: bool,
    },
    /// Along contiguous F32 rows, without weight or bias.
    Normalize {
        centered: bool,
        eps: f32,
    },
    /// The stable order of each contiguous F32 or I64 row, cut to the node's last size.
    ArgSort {
        descending: bool,
    },
    /// Of a tensor and an I32 or I64 index with the node's sizes.
    ///
    /// If the index repeats along the last dimension, and that is contiguous in a tensor of a
    /// storage type, the node may be F32. A quantized tensor requires this.
    Gather {
        dim: usize,
    },
    /// Of a base with the node's sizes and dtype, an index, and a source with the index's sizes.
    ///
    /// The source may be F32 for a base of 16-bit floats or Q8_0. Only F32 and integers can be added
    /// to, and Q8_0 takes only whole contiguous rows.
    Scatter {
        dim: usize,
        add: bool,
    },
    /// Of inputs with the node's dtype.
    Concat {
        dim: usize,
    },
    /// `[batch.., m, k]` times the transposed `[batch.., n, k]`, with at most two batch dimensions.
    ///
    /// Both are I64, or the first is F32 and the second of any float or quantized type.
    MatMul,
    /// F32 `[tokens, used, k]` times the transposed matrices of `[experts, n, k]` that the indices
    /// `[tokens, used]` choose.
    ExpertMatMul,
    /// Of an F32 `[batch, channels, ..]`, F32 filters as PyTorch has them, and perhaps a contiguous
    /// bias. The node's sizes decide the padding at the ends.
    Convolve(Box<Convolution>),
    /// From the F32 input of a convolution that is not transposed, and the gradient of its result.
    FilterGradient(Box<Convolution>),
    /// Of F32 `[batch, tokens, heads, width]` with contiguous rows, and integer `[batch, tokens]`.
    Rope(Rotation),
    /// Gives `[batch, queries, heads, width]`. The inputs have contiguous rows:
    /// - F32 queries `[batch, heads, queries, _]`;
    /// - keys and values `[batch, kv_heads, keys, _]`, both F32, F16 or Q8_0;
    /// - then the [`Terms`] that it has.
    Attention(Attention),
    /// Of F32 `[batch, tokens, channels]`, a contiguous `[channels, kernel]`, the `kernel - 1` tokens
    /// before, and a contiguous bias if `biased`. Rows are contiguous. The last input, the next
    /// state, is there only to be evaluated in the same run.
    CausalConv {
        biased: bool,
    },
    /// The contiguous state `[batch, heads, value_dim, key_dim]` after the last token, from F32:
    /// - queries and keys `[batch, tokens, groups, key_dim]`, with contiguous rows;
    /// - values `[batch, tokens, heads, value_dim]`, likewise;
    /// - decays and rates `[batch, tokens, heads]`, of which selective decays vary only by head;
    /// - the contiguous state before.
    ScanState(Recurrence),
    /// Each token's result, from the inputs of [`ScanState`](Self::ScanState) and then that node.
    Scan(Recurrence),
    /// What [`scan_gradients`](crate::kernels::scan_gradients) writes, from the inputs of
    /// [`ScanState`](Self::ScanState) and then the gradient of that state or else of the results.
    ScanGradients {
        recurrence: Recurrence,
        of_state: bool,
    },
    /// All steps of an LSTM or a GRU: what [`rnn`](crate::kernels::rnn()) reads and writes.
    Rnn(Recurrent),
    /// What [`rnn_gradients`](crate::kernels::rnn_gradients) reads and writes.
    RnnGradients(Recurrent),
}

impl Op {
    /// A copy that keeps nothing of the user's alive.
    pub(super) fn for_a_plan(&self) -> Self {
        match self {
            Self::Custom(custom) => Self::Custom(Box::new(custom.unowned())),
            other => other.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Attention {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// ALiBi's `max_bias`.
    pub alibi: Option<f32>,
    pub masked: bool,
    pub has_sinks: bool,
    pub bounded: bool,
}

/// The optional inputs of attention, in their order.
pub(crate) struct Terms<'a, T> {
    /// An additive F32 `[batch, heads, queries, keys]` of any layout.
    pub mask: Option<&'a T>,
    /// Contiguous F32 `[heads]`.
    pub sinks: Option<&'a T>,
    /// For ALiBi, I64 `[batch]`: the position of the first query among the keys.
    pub origins: Option<&'a T>,
    /// I32 `[batch, queries, 2]`: the range of keys that each query sees.
    pub bounds: Option<&'a T>,
}

impl Attention {
    /// Picks them from all the inputs.
    pub fn terms<'a, T>(&self, inputs: &'a [T]) -> Terms<'a, T> {
        let mut rest = inputs[3..].iter();
        let [mask, sinks, origins, bounds] =
            [self.masked, self.has_sinks, self.alibi.is_some(), self.bounded]
                .map(|is_given| if is_given { rest.next() } else { None });
        Terms { mask, sinks, origins, bounds }
    }
}

/// Turns pair `i` by `position * frequencies[i]`, and multiplies it by `magnitude`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotation {
    pub frequencies: Arc<[f32]>,
    pub magnitude: f32,
    /// Whether a pair is one element from each half, or else two neighbours.
    pub halves: bool,
}
