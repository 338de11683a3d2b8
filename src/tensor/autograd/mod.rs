//! Reverse-mode gradients. Each rule records ordinary ops, so gradients are lazy tensors too.

mod attention;
mod conv;
mod custom;
mod formulas;
mod gradients;
mod pointwise;
mod products;
mod recurrent;
mod rnn;
mod rules;
mod views;

use std::collections::BTreeMap;

pub use gradients::Gradients;

use self::views::Shares;
use super::{Context, Tensor, must};
use crate::backend::Storage;
use crate::graph::{Formula, Node, Op, Operand, Tracking, no_grad};
use crate::layout::Layout;
use crate::{Error, Result};

type TensorFormula = Box<dyn Fn(&Tensor, &Tensor, &[Tensor]) -> Vec<Tensor> + Send + Sync>;

impl Tensor {
    /// Whether gradients flow through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.view.node.requires_grad()
    }

    /// With `true`, the same values as a leaf, for which [`backward`](Self::backward) gives a
    /// gradient. With `false`, the same as [`detach`](Self::detach).
    ///
    /// Tensors are immutable, so use the result in place of `self`. A leaf is F32, whatever type
    /// the floats were stored in.
    #[track_caller]
    pub fn requires_grad_(&self, requires_grad: bool) -> Self {
        if !requires_grad {
            return self.detach().frozen_if(true);
        }
        if self.is_leaf() {
            return self.clone();
        }
        self.floats_only("requires_grad_").afresh(Tracking::Leaf)
    }

    /// The same values, through which no gradient flows.
    #[track_caller]
    pub fn detach(&self) -> Self {
        if !self.requires_grad() {
            return self.clone();
        }
        let values = self.distinct().whole_blocks().afresh(Tracking::Off);
        values.broadcast(self.sizes()).frozen_if(self.is_leaf())
    }

    /// The gradients of this one-element tensor with respect to the leaves that it depends on.
    ///
    /// They are recorded and not yet computed. Evaluating them, as an optimizer's step does, also
    /// gives `self` its value in the same run. If that value was read before, the forward pass
    /// runs a second time.
    ///
    /// It is an error if no leaf lies behind `self`, or if an op on the way has no derivative.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let x = ctx.tensor(&[1.0, 2.0, 3.0], 3)?.requires_grad_(true);
    /// let grads = (&x * &x).sum(..).backward()?;
    /// assert_eq!(grads[&x].to_vec::<f32>()?, [2.0, 4.0, 6.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        let sizes = self.sizes();
        if self.numel() != 1 {
            return Err(Error::Shape(format!(
                "backward: expected one element, but the shape is {sizes:?}"
            )));
        }
        if !self.requires_grad() {
            let reason = "backward: the tensor depends on nothing that requires gradients";
            return Err(Error::InvalidArgument(reason.into()));
        }
        no_grad(|| self.propagate())
    }

    fn propagate(&self) -> Result<Gradients> {
        // The newest node has heard from all of its users, since they are newer still.
        let mut waiting = BTreeMap::new();
        let send = |waiting: &mut BTreeMap<u64, Shares>, to: &Self, gradient: Self| {
            let node = &to.view.node;
            let shares = waiting.entry(node.serial).or_insert_with(|| Shares::new(to.whole()));
            shares.add(to.layout(), &gradient);
        };
        send(&mut waiting, self, self.context.ones(self.sizes()));
        let mut leaves = BTreeMap::new();
        while let Some((serial, shares)) = waiting.pop_last() {
            let (output, gradient) = shares.total();
            let node = &output.view.node;
            let _origin = node.caller.differentiate();
            let operands = node.inputs();
            let inputs = Vec::from_iter(operands.iter().map(|view| self.context.wrap(view)));
            let (inputs, gradients) = match &node.tracking {
                Tracking::Off => unreachable!("gradients are sent only to tracked nodes"),
                Tracking::Leaf => {
                    leaves.insert(serial, gradient.contiguous());
                    continue;
                }
                Tracking::ByOp => (&inputs[..], rules::gradients(&output, &inputs, &gradient)?),
                Tracking::ByFormula(formula) => {
                    let views = formula(gradient.view, &operands);
                    (&inputs[1..], views.iter().map(|view| Some(self.context.wrap(view))).collect())
                }
            };
            for (input, gradient) in inputs.iter().zip(gradients) {
                if let Some(gradient) = gradient.filter(|_| input.requires_grad()) {
                    send(&mut waiting, input, gradient);
                }
            }
        }
        Ok(Gradients::of(self, leaves))
    }

    /// `self`, which was composed from `inputs`, with their gradients given by `formula` from the
    /// result's gradient, the result and the inputs. Each may be of any shape that its input
    /// broadcasts to.
    ///
    /// It is for ops whose derivative in PyTorch differs from that of their parts, at a tie or an
    /// infinity.
    #[track_caller]
    pub(super) fn derived_by<const N: usize>(
        self,
        inputs: [&Self; N],
        formula: impl Fn(&Self, &Self, [&Self; N]) -> [Self; N] + Send + Sync + 'static,
    ) -> Self {
        if !inputs.iter().any(|input| input.requires_grad()) {
            return self;
        }
        let formula = move |gradient: &Self, output: &Self, inputs: &[Self]| {
            Vec::from(formula(gradient, output, std::array::from_fn(|at| &inputs[at])))
        };
        self.derived_by_boxed(&inputs, Box::new(formula))
    }

    /// The part of [`derived_by`](Self::derived_by) that need not be compiled for each formula.
    #[track_caller]
    fn derived_by_boxed(self, inputs: &[&Self], formula: TensorFormula) -> Self {
        let operands = || [&self].into_iter().chain(inputs.iter().copied()).map(|x| x.view.clone());
        let is_tracked =
            Tracking::of_result(self.dtype(), &Vec::from_iter(operands())).needs_inputs();
        if !is_tracked || operands().any(|operand| operand.layout.numel() == 0) {
            return self;
        }
        let context = self.context.clone();
        let formula: Formula = Box::new(move |gradient, operands| {
            let inputs = Vec::from_iter(operands[1..].iter().map(|input| context.wrap(input)));
            let gradients = formula(&context.wrap(&gradient), &context.wrap(&operands[0]), &inputs);
            let fitted = gradients.iter().zip(&inputs);
            fitted.map(|(gradient, input)| gradient.summed_to(input.sizes()).view).collect()
        });
        let (dtype, tracking) = (self.dtype(), Tracking::ByFormula(formula));
        let view = Node::tracked(Op::Copy, dtype, self.sizes(), operands().collect(), tracking);
        Self { view, context: self.context.clone() }
    }

    /// Whether [`backward`](Self::backward) gives a gradient for this very tensor.
    pub(crate) fn is_leaf(&self) -> bool {
        matches!(self.view.node.tracking, Tracking::Leaf) && self.is_whole()
    }

    fn is_whole(&self) -> bool {
        self.sizes() == &*self.view.node.sizes
            && self.layout().offset == 0
            && self.layout().is_contiguous()
    }

    /// All of the value that this is a view of.
    pub(crate) fn whole(&self) -> Self {
        self.with_layout(Layout::dense(&self.view.node.sizes))
    }

    /// The view with size 1 in each dimension that only repeats.
    fn distinct(&self) -> Self {
        self.with_layout(self.layout().without_repeats())
    }

    /// The same values in a node of their own, which shares their memory if it can.
    #[track_caller]
    fn afresh(&self, tracking: Tracking) -> Self {
        let (node, dtype) = (&self.view.node, self.dtype());
        let is_all = self.numel() == node.numel() && self.layout().is_contiguous();
        let value = match self.numel() {
            0 => Some(must(Storage::zeroed(0))),
            _ => node.value().filter(|_| is_all),
        };
        let view = match value {
            Some(value) => Node::stored_as(dtype, self.sizes(), value, tracking),
            None => {
                let inputs = [self.view.clone()].into_iter().collect();
                Node::tracked(Op::Copy, dtype, self.sizes(), inputs, tracking)
            }
        };
        self.context.recorded(view)
    }

    /// The adjoint of broadcasting from `sizes`.
    fn summed_to(&self, sizes: &[usize]) -> Self {
        let added = self.dim() - sizes.len();
        let is_repeated = |&dim: &usize| dim < added || sizes[dim - added] != self.sizes()[dim];
        let dims = Vec::from_iter((0..self.dim()).filter(is_repeated));
        if dims.is_empty() { self.clone() } else { self.sum(dims).reshaped(sizes) }
    }
}

impl Context {
    fn wrap(&self, view: &Operand) -> Tensor {
        Tensor { view: view.clone(), context: self.clone() }
    }

    /// F32 zeros that are never stored.
    fn repeated_zero(&self, sizes: &[usize]) -> Tensor {
        self.new_f32(0.0).broadcast(sizes)
    }
}
