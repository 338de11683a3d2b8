//! LSTMs and GRUs. One product serves the inputs of all steps, and one op then runs the steps.

use super::{Tensor, must};
use crate::DType::F32;
use crate::graph::{Cell, Op, Recurrent};

/// Fewer steps do not repay the packing of the weights, and run as ordinary ops.
const LEAST_FUSED_STEPS: usize = 3;

/// The options of [`Tensor::lstm`] and [`Tensor::gru`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct RnnOptions {
    pub(crate) num_layers: usize,
    pub(crate) bidirectional: bool,
    pub(crate) batch_first: bool,
    dropout: f32,
}

impl Default for RnnOptions {
    fn default() -> Self {
        Self { num_layers: 1, bidirectional: false, batch_first: false, dropout: 0.0 }
    }
}

impl RnnOptions {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The layers, each of which reads the outputs of the one before. The default is 1.
    #[track_caller]
    pub fn num_layers(self, num_layers: usize) -> Self {
        assert!(num_layers > 0, "a recurrent network needs a layer");
        Self { num_layers, ..self }
    }

    /// Whether each layer also runs from the last step to the first. The default is false.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { bidirectional, ..self }
    }

    /// Whether the input and the output are `[batch, steps, _]`. The default is false.
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// The share of each layer's outputs that the next does not see. The default is 0.
    #[track_caller]
    pub fn dropout(self, dropout: f32) -> Self {
        assert!((0.0..=1.0).contains(&dropout), "dropout: {dropout} is not a probability");
        Self { dropout, ..self }
    }

    pub(crate) fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

impl Tensor {
    /// `torch.lstm`: the output and the last state `(h, c)`, which by default starts as zeros.
    ///
    /// | Tensor | Shape |
    /// |---|---|
    /// | `self` | `[steps, batch, input]` |
    /// | The output | `[steps, batch, directions * hidden]` |
    /// | `h` and `c` | `[layers * directions, batch, hidden]` |
    ///
    /// The batch may be absent from all of them. `weights` are in the order of PyTorch's
    /// parameters: for each layer and direction `weight_ih` and `weight_hh`, then `bias_ih` and
    /// `bias_hh` if there are biases, then `weight_hr` if `h` and the output are projected.
    /// [`LSTM`](crate::nn::LSTM) is the layer that holds them.
    ///
    /// ```
    /// use ggml_torch::{Context, RnnOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let weights = [ctx.randn((4 * 8, 3)), ctx.randn((4 * 8, 8))];
    /// let (output, (h, _c)) = ctx.randn((5, 2, 3)).lstm(None, &weights, &RnnOptions::new());
    /// assert_eq!(output.sizes(), [5, 2, 8]);
    /// assert_eq!(output.select(0, -1), h.select(0, 0));
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn lstm(
        &self,
        state: Option<(&Self, &Self)>,
        weights: &[Self],
        options: &RnnOptions,
    ) -> (Self, (Self, Self)) {
        let state = state.map(<[_; 2]>::from);
        let (output, [h, c]) = self.recurrent("lstm", Cell::Lstm, state, weights, options);
        (output, (h, c))
    }

    /// `torch.gru`: like [`lstm`](Self::lstm), with `h` as the whole state, and no projection.
    #[track_caller]
    pub fn gru(&self, h: Option<&Self>, weights: &[Self], options: &RnnOptions) -> (Self, Self) {
        let (output, [h]) = self.recurrent("gru", Cell::Gru, h.map(|h| [h]), weights, options);
        (output, h)
    }

    #[track_caller]
    fn recurrent<const N: usize>(
        &self,
        op: &str,
        cell: Cell,
        state: Option<[&Self; N]>,
        weights: &[Self],
        options: &RnnOptions,
    ) -> (Self, [Self; N]) {
        let is_batched = self.dim() == 3;
        let mut x = match self.dim() {
            2 => self.floats_only(op).unsqueeze(1),
            3 if options.batch_first => self.floats_only(op).transpose(0, 1).contiguous(),
            3 => self.floats_only(op),
            _ => panic!("{op}: shape {:?} is not a sequence or a batch of them", self.sizes()),
        };
        let [steps, batch, input] = x.dims();
        assert!(steps > 0, "{op}: shape {:?} has no steps", self.sizes());
        let passes = Pass::all(op, cell, input, weights, options);

        let mut before = Vec::new();
        for (part, (name, width)) in ["h", "c"].iter().zip(passes[0].widths()).take(N).enumerate() {
            before.push(match state.map(|state| state[part]) {
                Some(given) if is_batched => given.shaped(op, name, &[passes.len(), batch, width]),
                Some(given) => given.shaped(op, name, &[passes.len(), width]).unsqueeze(1),
                None => self.context.zeros_of(F32, &[passes.len(), batch, width]),
            });
        }
        let (mut after, mut outputs) = ([(); N].map(|()| Vec::new()), Vec::new());
        for (number, pass) in passes.iter().enumerate() {
            let state = Vec::from_iter(before.iter().map(|part| part.select(0, number)));
            let (output, state) = pass.run(&x, state);
            after.iter_mut().zip(state).for_each(|(parts, part)| parts.push(part));
            outputs.push(output);
            if outputs.len() == options.directions() {
                x = Self::cat(&std::mem::take(&mut outputs), -1);
                if number + 1 < passes.len() {
                    x = x.dropped(options.dropout);
                }
            }
        }
        let after = after.map(|parts| Self::stack(&parts, 0));
        match (is_batched, options.batch_first) {
            (false, _) => (x.select(1, 0), after.map(|part| part.select(1, 0))),
            (true, true) => (x.transpose(0, 1), after),
            (true, false) => (x, after),
        }
    }

    /// Zeroes each element with probability `p`, and scales the rest to keep the mean.
    #[track_caller]
    pub(crate) fn dropped(&self, p: f32) -> Self {
        if p == 0.0 {
            return self.clone();
        }
        self * self.context.rand(self.sizes()).ge(p).if_else((1.0 - p).recip(), 0.0)
    }
}

/// One direction of one layer.
struct Pass<'a> {
    cell: Cell,
    reverse: bool,
    weight_ih: &'a Tensor,
    weight_hh: &'a Tensor,
    biases: Option<&'a [Tensor; 2]>,
    weight_hr: Option<&'a Tensor>,
}

impl<'a> Pass<'a> {
    /// Divides `weights` up, and checks their shapes.
    #[track_caller]
    fn all(
        op: &str,
        cell: Cell,
        input: usize,
        weights: &'a [Tensor],
        options: &RnnOptions,
    ) -> Vec<Self> {
        let (directions, given) = (options.directions(), weights.len());
        let count = options.num_layers.saturating_mul(directions);
        let (each, is_projected) = (given / count, given / count % 2 == 1);
        let fits = given % count == 0 && (2..=5).contains(&each);
        assert!(
            fits && (cell == Cell::Lstm || !is_projected),
            "{op}: {given} weights do not fit {options:?}"
        );
        let (hidden, output) = match *weights[1].sizes() {
            [rows, columns @ (1..)] if rows >= cell.gates() && is_projected => {
                (rows / cell.gates(), columns)
            }
            [_, columns @ (1..)] => (columns, columns),
            ref sizes => panic!("{op}: weight_hh has shape {sizes:?}"),
        };
        let (rows, mut passes) = (cell.gates() * hidden, Vec::new());
        for (number, own) in weights.chunks(each).enumerate() {
            let input = if number < directions { input } else { directions * output };
            let mut shapes = vec![vec![rows, input], vec![rows, output]];
            shapes.resize(each - usize::from(is_projected), vec![rows]);
            shapes.extend(is_projected.then(|| vec![output, hidden]));
            for (at, (weight, wanted)) in (number * each..).zip(own.iter().zip(shapes)) {
                let (sizes, dtype) = (weight.sizes(), weight.dtype());
                assert!(
                    sizes == wanted && dtype.is_floating_point(),
                    "{op}: expected floats of shape {wanted:?} as weight {at}, not {dtype} {sizes:?}"
                );
                must(weight.check_context(&weights[0].context));
            }
            passes.push(Self {
                cell,
                reverse: number % directions == 1,
                weight_ih: &own[0],
                weight_hh: &own[1],
                biases: own[2..].first_chunk(),
                weight_hr: own.last().filter(|_| is_projected),
            });
        }
        passes
    }

    /// Of `h` and `c`.
    fn widths(&self) -> [usize; 2] {
        [self.weight_hh.size(1), self.weight_hh.size(0) / self.cell.gates()]
    }

    /// The outputs for `[steps, batch, input]`, and the state after them.
    #[track_caller]
    fn run(&self, x: &Tensor, state: Vec<Tensor>) -> (Tensor, Vec<Tensor>) {
        // A GRU's reset gate scales a part of the second bias, so that one stays with the state.
        let (bias_ih, bias_hh) = match (self.cell, self.biases) {
            (_, None) => (None, None),
            (Cell::Lstm, Some([ih, hh])) => (Some(ih + hh), None),
            (Cell::Gru, Some([ih, hh])) => (Some(ih.clone()), Some(hh)),
        };
        let inputs = x.linear(self.weight_ih, bias_ih.as_ref());
        let is_fused = self.weight_hr.is_none()
            && inputs.size(0) >= LEAST_FUSED_STEPS
            && inputs.numel() > 0
            && !self.weight_hh.is_on_a_device();
        match is_fused {
            true => self.fused(&inputs, bias_hh, &state),
            false => self.step_by_step(&inputs, bias_hh, state),
        }
    }

    #[track_caller]
    fn fused(
        &self,
        inputs: &Tensor,
        bias: Option<&Tensor>,
        state: &[Tensor],
    ) -> (Tensor, Vec<Tensor>) {
        let (&Self { cell, reverse, .. }, [steps, batch, rows]) = (self, inputs.dims());
        let fourth = match state.get(1).or(bias) {
            Some(given) => given.float(),
            None => inputs.context.zeros_of(F32, &[rows]),
        };
        let operands =
            [inputs, &self.weight_hh.float(), &state[0], &fourth].map(Tensor::contiguous);
        let saves = Tensor::are_tracked(&operands);
        let recurrent = Recurrent { cell, reverse, saves };
        let sizes = [recurrent.planes(steps), batch, rows / cell.gates()];
        let sources = operands.each_ref();
        let all = crate::no_grad(|| Tensor::apply(Op::Rnn(recurrent), F32, &sizes, &sources));
        let states = all.sliced(0, 0, cell.state_planes(steps));
        let states = states.derived_as_rnn(recurrent, &operands, &all);
        let last = if reverse { 0 } else { steps - 1 };
        let after = [last, steps].into_iter().take(state.len()).map(|at| states.select(0, at));
        (states.sliced(0, 0, steps), after.collect())
    }

    #[track_caller]
    fn step_by_step(
        &self,
        inputs: &Tensor,
        bias: Option<&Tensor>,
        mut state: Vec<Tensor>,
    ) -> (Tensor, Vec<Tensor>) {
        let (mut steps, hidden) = (inputs.unbind(0), self.widths()[1]);
        for at in 0..steps.len() {
            let at = if self.reverse { steps.len() - 1 - at } else { at };
            let (given, own) = (&steps[at], state[0].linear(self.weight_hh, bias));
            let gate = |gates: &Tensor, number: usize| gates.sliced(1, number * hidden, hidden);
            state = match self.cell {
                Cell::Lstm => {
                    let sums = own + given;
                    let [input, forget, new, output] = [0, 1, 2, 3].map(|at| gate(&sums, at));
                    let c = forget.sigmoid() * &state[1] + input.sigmoid() * new.tanh();
                    let h = output.sigmoid() * c.tanh();
                    vec![self.weight_hr.map_or_else(|| h.clone(), |w| h.linear(w, None)), c]
                }
                Cell::Gru => {
                    let [reset, update] = [0, 1].map(|at| gate(given, at) + gate(&own, at));
                    let new = (gate(given, 2) + reset.sigmoid() * gate(&own, 2)).tanh();
                    vec![(&state[0] - &new) * update.sigmoid() + new]
                }
            };
            steps[at] = state[0].clone();
        }
        (Tensor::stack(&steps, 0), state)
    }
}
