//! All steps of an LSTM or a GRU, and their gradients.
//!
//! Each thread keeps a block of the state, and the weights for it stay packed in its cache. The
//! threads meet once a step. Memory is counted in planes of `[batch, hidden]`.

mod backward;
mod blocks;
mod forward;

pub(crate) use backward::rnn_gradients;
pub(crate) use forward::rnn;

/// The equations of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell {
    /// Its gates are input, forget, new and output.
    Lstm,
    /// Its gates are reset, update and new.
    Gru,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Recurrent {
    pub cell: Cell,
    /// Whether it runs from the last step to the first.
    pub reverse: bool,
    /// Whether it writes what the gradients need.
    pub saves: bool,
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }

    /// Each step's `h`, and then an LSTM's last `c`.
    pub fn state_planes(self, steps: usize) -> usize {
        steps + usize::from(self == Self::Lstm)
    }

    /// What a step saves for each row of the batch: its gates, and then an LSTM's `c`, or a GRU's
    /// product for the new gate.
    fn saved_rows(self) -> usize {
        self.gates() + 1
    }

    /// The gradients of the first `h` and of the inputs, and then that of an LSTM's first `c`, or
    /// those of a GRU's products, which have the shape of the inputs.
    pub fn gradient_planes(self, steps: usize) -> usize {
        let inputs = steps * self.gates();
        1 + inputs + if self == Self::Lstm { 1 } else { inputs }
    }
}

impl Recurrent {
    /// The states, and then perhaps `[steps, batch, saved_rows, hidden]`.
    pub fn planes(self, steps: usize) -> usize {
        self.cell.state_planes(steps) + usize::from(self.saves) * steps * self.cell.saved_rows()
    }

    /// The step that runs after `done` others.
    fn step(self, done: usize, steps: usize) -> usize {
        if self.reverse { steps - 1 - done } else { done }
    }
}
