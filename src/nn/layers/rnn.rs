//! Recurrent layers.

use super::Dropout;
use super::linear::initial;
use crate::graph::Cell;
use crate::nn::Module;
use crate::nn::derived::{Field, Member, MemberMut, MemberRef};
use crate::nn::inspect::trace;
use crate::{Context, RnnOptions, Tensor};

/// The tensors of a recurrent layer under PyTorch's names, and what decides their shapes.
#[derive(Clone, Debug)]
struct Weights {
    names: Vec<String>,
    tensors: Vec<Tensor>,
    cell: Cell,
    input_size: usize,
    hidden_size: usize,
    /// 0 for none.
    proj_size: usize,
    bias: bool,
}

impl Weights {
    #[track_caller]
    fn new(ctx: &Context, cell: Cell, input_size: usize, hidden_size: usize) -> Self {
        assert!(input_size.min(hidden_size) > 0, "a recurrent layer needs sizes above 0");
        let (names, tensors) = (Vec::new(), Vec::new());
        let mut weights =
            Self { names, tensors, cell, input_size, hidden_size, proj_size: 0, bias: true };
        weights.initialise(ctx, &RnnOptions::new());
        weights
    }

    #[track_caller]
    fn initialise(&mut self, ctx: &Context, options: &RnnOptions) {
        let (hidden, directions) = (self.hidden_size, options.directions());
        let rows = hidden.saturating_mul(self.cell.gates());
        let output = if self.proj_size > 0 { self.proj_size } else { hidden };
        (self.names, self.tensors) = (Vec::new(), Vec::new());
        for layer in 0..options.num_layers {
            let input = if layer == 0 { self.input_size } else { directions * output };
            for suffix in &["", "_reverse"][..directions] {
                let parts = [
                    ("weight_ih", &[rows, input][..], true),
                    ("weight_hh", &[rows, output], true),
                    ("bias_ih", &[rows], self.bias),
                    ("bias_hh", &[rows], self.bias),
                    ("weight_hr", &[output, hidden], self.proj_size > 0),
                ];
                for (name, sizes, _) in parts.into_iter().filter(|part| part.2) {
                    self.names.push(format!("{name}_l{layer}{suffix}"));
                    self.tensors.push(initial(ctx, sizes, hidden));
                }
            }
        }
    }
}

impl Field for Weights {
    fn member(&self, _: bool) -> MemberRef<'_> {
        let named = self.names.iter().zip(&self.tensors);
        Member::List(named.map(|(name, x)| (name.clone().into(), x.member(false))).collect())
    }

    fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
        let named = self.names.iter().zip(&mut self.tensors);
        Member::List(named.map(|(name, x)| (name.clone().into(), x.member_mut(false))).collect())
    }
}

macro_rules! recurrent {
    ($(#[$doc:meta])* $name:ident, $cell:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $name {
            #[module(flatten)]
            weights: Weights,
            #[module(skip)]
            options: RnnOptions,
            dropout: Option<Dropout>,
        }

        impl $name {
            /// One layer with biases, initialised as in PyTorch. A method that changes which
            /// weights there are initialises them anew.
            #[track_caller]
            pub fn new(ctx: &Context, input_size: usize, hidden_size: usize) -> Self {
                let weights = Weights::new(ctx, $cell, input_size, hidden_size);
                Self { weights, options: RnnOptions::new(), dropout: None }
            }

            /// See [`RnnOptions::num_layers`].
            #[track_caller]
            pub fn num_layers(self, num_layers: usize) -> Self {
                Self { options: self.options.num_layers(num_layers), ..self }.initialised()
            }

            /// See [`RnnOptions::bidirectional`].
            #[track_caller]
            pub fn bidirectional(self, bidirectional: bool) -> Self {
                Self { options: self.options.bidirectional(bidirectional), ..self }.initialised()
            }

            /// Whether there are biases.
            #[track_caller]
            pub fn bias(mut self, bias: bool) -> Self {
                self.weights.bias = bias;
                self.initialised()
            }

            /// See [`RnnOptions::batch_first`].
            pub fn batch_first(self, batch_first: bool) -> Self {
                Self { options: self.options.batch_first(batch_first), ..self }
            }

            /// See [`RnnOptions::dropout`]. Like a [`Dropout`], it acts until [`Module::eval`].
            #[track_caller]
            pub fn dropout(self, dropout: f32) -> Self {
                Self { dropout: Some(Dropout::new(dropout)), ..self }
            }

            #[track_caller]
            fn initialised(mut self) -> Self {
                let ctx = self.weights.tensors[0].context().clone();
                self.weights.initialise(&ctx, &self.options);
                self
            }

            fn current_options(&self) -> RnnOptions {
                self.options.clone().dropout(self.dropout.as_ref().map_or(0.0, Dropout::current_p))
            }
        }
    };
}

recurrent! {
    /// [`Tensor::lstm`] with learned weights, under PyTorch's keys: `weight_ih_l0` and so on.
    ///
    /// ```
    /// use ggml_torch::nn::LSTM;
    ///
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let lstm = LSTM::new(&ctx, 3, 8).num_layers(2).batch_first(true);
    /// let (output, (h, c)) = lstm.forward(&ctx.randn((4, 10, 3)), None);
    /// assert_eq!((output.sizes(), h.sizes()), (&[4, 10, 8][..], &[2, 4, 8][..]));
    /// let (next, _) = lstm.forward(&ctx.randn((4, 1, 3)), Some((&h, &c)));
    /// assert_eq!(next.sizes(), [4, 1, 8]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    LSTM, Cell::Lstm
}

recurrent! {
    /// [`Tensor::gru`] with learned weights, under PyTorch's keys: `weight_ih_l0` and so on.
    GRU, Cell::Gru
}

impl LSTM {
    /// Projects `h` and the output down to `proj_size`. The default, 0, means no projection.
    #[track_caller]
    pub fn proj_size(mut self, proj_size: usize) -> Self {
        let hidden = self.weights.hidden_size;
        assert!(proj_size < hidden, "LSTM: a proj_size of {proj_size} is not below {hidden}");
        self.weights.proj_size = proj_size;
        self.initialised()
    }

    /// The output and the last `(h, c)`, from a `state` that by default is zeros.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<(&Tensor, &Tensor)>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let (output, state) = x.lstm(state, &self.weights.tensors, &self.current_options());
        (trace::layer(self, x, output), state)
    }
}

impl GRU {
    /// The output and the last `h`, from one that by default is zeros.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, h: Option<&Tensor>) -> (Tensor, Tensor) {
        let (output, h) = x.gru(h, &self.weights.tensors, &self.current_options());
        (trace::layer(self, x, output), h)
    }
}
