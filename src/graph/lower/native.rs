//! Steps as ggml's own ops.
//!
//! On the CPU an op is used only where it gives PyTorch's answers. Other devices take every op
//! that ggml has, since a trip to the CPU costs more than the differences in NaN and in ties.

use super::host::Input;
use super::{LARGEST_GRID, Lowering, Shared, Slot};
use crate::DType::{BF16, F16, F32, Q8_0};
use crate::Result;
use crate::backend::{Arithmetic, Function, Graph, Handle};
use crate::graph::program::{Edge, Step};
use crate::graph::{Binary, Op, Reduction, Rotation, Unary};
use crate::kernels::{Cpu, View, matmul};
use crate::layout::{Layout, coalesce};

/// From this many tokens on, Metal's expert product has a kernel only for some numbers of experts.
const MANY_TOKENS: usize = 32;
const USUAL_EXPERTS: [usize; 9] = [1, 2, 4, 5, 6, 8, 10, 16, 22];

impl Edge {
    pub(super) fn with(&self, layout: Layout) -> Self {
        Self { step: self.step, layout }
    }

    /// Shrinks the given dimensions to size 1 where they only repeat, for ggml to broadcast.
    pub(super) fn unrepeated(&self, dims: std::ops::Range<usize>) -> Self {
        let mut layout = self.layout.clone();
        dims.filter(|&dim| self.layout.strides[dim] == 0).for_each(|dim| layout.sizes[dim] = 1);
        self.with(layout)
    }

    fn repeats_along(&self, dim: usize) -> bool {
        self.layout.strides[dim] == 0 || self.layout.sizes[dim] == 1
    }
}

impl Lowering<'_> {
    /// A new tensor with the step's value, unless ggml cannot compute it here.
    pub(super) fn native(&mut self, step: &Step) -> Result<Option<Handle>> {
        let x = &step.inputs;
        // ggml's kernels count in `int`.
        let sizes = x.iter().map(|edge| edge.layout.numel()).chain([step.numel()]);
        if sizes.max() > Some(i32::MAX as usize) {
            return Ok(None);
        }
        let (is_f32, on_device) = (step.dtype == F32, !self.on_cpu());
        Ok(match step.op {
            Op::Copy => self.native_copy(step),
            // The CPU's own kernel reads a table of F16 values.
            Op::Unary(Unary::GeluTanh) if self.graph.backend().is_remote_cpu() => {
                Some(self.exact_gelu_tanh(&x[0]))
            }
            Op::Unary(op) => function(op, on_device).map(|function| self.function(function, &x[0])),
            Op::Binary(op) if is_f32 => self.arithmetic(op, &x[0], &x[1]),
            Op::Softmax { log: false } => Some(self.function(Function::Softmax, &x[0])),
            Op::Normalize { centered, eps } if eps >= 0.0 => {
                let norm =
                    if centered { Function::LayerNorm { eps } } else { Function::RmsNorm { eps } };
                Some(self.function(norm, &x[0]))
            }
            Op::Reduce(Reduction::Sum) if is_f32 => {
                Some(self.function(Function::Sum, &x[0].with(x[0].layout.transpose(1, 2))))
            }
            Op::Concat { dim } if is_f32 && step.sizes.len() <= 4 && x.len() > 1 => {
                let parts: Vec<Handle> = x.iter().map(|edge| self.rows(edge)).collect();
                parts.into_iter().reduce(|a, b| self.graph.concat(a, b, step.sizes.len() - 1 - dim))
            }
            Op::MatMul if is_f32 => Some(self.matmul(&x[0], &x[1])),
            Op::ExpertMatMul if !self.on_any_cpu() && is_unusual_routing(&x[2].layout.sizes) => {
                Some(self.one_expert_at_a_time(step))
            }
            Op::ExpertMatMul => {
                let (rows, experts) = (self.dense(&x[0].unrepeated(1..2)), self.matrices(&x[1]));
                let ids = self.indices(&x[2], Some(x[1].layout.sizes[0]));
                let product = self.graph.expert_matmul(experts, rows, ids);
                let distinct = Layout::dense(&x[0].unrepeated(1..2).layout.sizes);
                let layout = distinct.broadcast(&x[0].layout.sizes).expect("it was unrepeated");
                let ids = (ids, Layout::dense(&x[2].layout.sizes));
                Some(self.repaired(product, (rows, layout), &x[1], Some(ids)))
            }
            Op::Rope(ref rotation) if step.sizes[3].is_multiple_of(2) => {
                Some(self.rope(&x[0], &x[1], rotation)?)
            }
            Op::Attention(options) => self.attention(step, options)?,
            Op::CausalConv { .. } => Some(self.causal_conv(step)),
            Op::ArgSort { descending } if on_device && self.steps[x[0].step].dtype == F32 => {
                Some(self.argsort(step, descending))
            }
            Op::Gather { dim } if is_f32 && on_device => self.gather(&x[0], &x[1], dim),
            Op::Scatter { dim, add: false } if on_device => self.set_rows(step, dim),
            _ => None,
        })
    }

    fn native_copy(&mut self, step: &Step) -> Option<Handle> {
        let x = &step.inputs[0];
        Graph::can_copy(self.steps[x.step].dtype, step.dtype).then(|| {
            let base = self.value(x.step);
            let from = self.graph.view(base, &x.layout).unwrap_or_else(|| self.dense(x));
            self.graph.copy(from, step.dtype)
        })
    }

    fn function(&mut self, function: Function, x: &Edge) -> Handle {
        let (sizes, mut dense) = (&x.layout.sizes, self.dense(x));
        if let [outer @ .., _, width] = &sizes[..]
            && !self.on_any_cpu()
            && outer.iter().product::<usize>() > LARGEST_GRID
        {
            dense = self.reshaped(dense, &[x.layout.numel() / width, *width]);
        }
        self.graph.function(function, dense)
    }

    /// An expert product in which each choice of a token counts as a token of its own.
    fn one_expert_at_a_time(&mut self, step: &Step) -> Handle {
        let [x, experts, ids] = [0, 1, 2].map(|input| &step.inputs[input]);
        let (choices, rows) = (ids.layout.numel(), self.dense(x));
        let rows = self.reshaped(rows, &[choices, 1, x.layout.numel() / choices]);
        let ids = self.indices(ids, Some(experts.layout.sizes[0]));
        let (ids, experts) = (self.reshaped(ids, &[choices, 1]), self.matrices(experts));
        self.graph.expert_matmul(experts, rows, ids)
    }

    /// `x * sigmoid(a * x + b * x^3)`.
    fn exact_gelu_tanh(&mut self, x: &Edge) -> Handle {
        let a = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
        let (x, graph) = (self.dense(x), &mut self.graph);
        let linear = graph.function(Function::Scale(a), x);
        let square = graph.arithmetic(Arithmetic::Mul, x, x);
        let cube = graph.arithmetic(Arithmetic::Mul, square, linear);
        let cubic = graph.function(Function::Scale(0.044715), cube);
        let sum = graph.arithmetic(Arithmetic::Add, cubic, linear);
        let gate = graph.function(Function::Sigmoid, sum);
        graph.arithmetic(Arithmetic::Mul, gate, x)
    }

    fn arithmetic(&mut self, op: Binary, a: &Edge, b: &Edge) -> Option<Handle> {
        let is_smaller = |a: &Edge, b: &Edge| {
            a.layout.without_repeats().numel() < b.layout.without_repeats().numel()
        };
        // Only the second operand broadcasts.
        let commuted = if is_smaller(a, b) { (b, a) } else { (a, b) };
        let (op, (a, b)) = match op {
            Binary::Add => (Arithmetic::Add, commuted),
            Binary::Mul => (Arithmetic::Mul, commuted),
            Binary::Sub => (Arithmetic::Sub, (a, b)),
            Binary::Div => (Arithmetic::Div, (a, b)),
            _ => return None,
        };
        let mut layouts = [a.layout.clone(), b.layout.clone()];
        if a.layout.rank() > 4 {
            layouts =
                Some(coalesce([&a.layout, &b.layout])).filter(|[merged, _]| merged.rank() <= 4)?;
        }
        let [a_layout, b_layout] = layouts;
        let (a, b) = (self.rows(&a.with(a_layout)), self.rows(&b.with(b_layout.without_repeats())));
        Some(self.graph.arithmetic(op, a, b))
    }

    fn matmul(&mut self, x: &Edge, weight: &Edge) -> Handle {
        let distinct = weight.unrepeated(0..weight.layout.rank() - 2);
        // It must be copied anyway, as in a backward pass. As F32, it leaves `x` unrounded.
        if self.on_cpu() && !weight.layout.has_contiguous_rows() {
            let (base, layout) = self.input(&distinct);
            let (matrices, rows) = (self.host_copy(base, layout, F32), self.dense(x));
            return self.graph.matmul(matrices, rows);
        }
        let matrices = self.repacked(weight).unwrap_or_else(|| self.matrices(&distinct));
        if let [1, _, width, _] = distinct.layout.sizes[..]
            && x.layout.sizes[0] > 1
            && !self.on_any_cpu()
        {
            return self.batch_as_rows(x, matrices, width);
        }
        let rows = self.dense(x);
        let product = self.graph.matmul(matrices, rows);
        self.repaired(product, (rows, Layout::dense(&x.layout.sizes)), weight, None)
    }

    /// A product with `matrices` that a whole batch shares, which Vulkan cannot broadcast.
    fn batch_as_rows(&mut self, x: &Edge, matrices: Handle, width: usize) -> Handle {
        let [batch, heads, tokens, depth] = [0, 1, 2, 3].map(|dim| x.layout.sizes[dim]);
        let by_head = self.dense(&x.with(x.layout.transpose(0, 1)));
        let rows = self.reshaped(by_head, &[heads, batch * tokens, depth]);
        let product = self.graph.matmul(matrices, rows);
        self.dense_from(product, &Layout::dense(&[heads, batch, tokens, width]).transpose(0, 1))
    }

    /// `product`, with what ggml's CPU kernels get wrong at the ends of F16's range corrected.
    fn repaired(&mut self, product: Handle, x: Input, weight: &Edge, ids: Option<Input>) -> Handle {
        if !self.on_cpu() || !matmul::needs_repair(self.steps[weight.step].dtype) {
            return product;
        }
        let inputs = Vec::from_iter([x, self.input(weight)].into_iter().chain(ids));
        let (sources, kernel) = self.with_views(
            &inputs,
            Box::new(|cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]| {
                matmul::repair(cpu, [x[0], x[1]], x.get(2).copied(), bytemuck::cast_slice_mut(out))
            }),
        );
        self.graph.custom_in_place(product, &sources, kernel)
    }

    /// A whole stored matrix in the form that ggml's CPU kernels prefer, if they have one.
    ///
    /// Experts stay as they are: the repacked kernel overruns its table if a token repeats an id.
    fn repacked(&mut self, weight: &Edge) -> Option<Handle> {
        let (source, sizes) = (&self.steps[weight.step], &weight.layout.sizes[..]);
        let is_whole = weight.layout.is_contiguous() && weight.layout.numel() == source.numel();
        let is_here = source.op == Op::Stored && source.device == self.graph.cpu() && self.on_cpu();
        if !(is_whole && is_here && source.dtype.is_quantized()) {
            return None;
        }
        let repacking = self.graph.repacking(source.dtype, sizes.try_into().ok()?)?;
        self.slots.push(Slot::Repacked { step: weight.step, repacking });
        Some(self.graph.input(source.dtype, sizes, source.device))
    }

    fn rope(&mut self, x: &Edge, positions: &Edge, rotation: &Rotation) -> Result<Handle> {
        // ggml has one position for each index of a single dimension, so the batch joins it.
        let (tokens, sizes) = (positions.layout.numel(), &x.layout.sizes);
        let merged = [tokens, sizes[2], sizes[3]];
        let x = match x.layout.reshape(&merged) {
            Some(layout) => self.rows(&x.with(layout)),
            None => {
                let dense = self.dense(x);
                self.reshaped(dense, &merged)
            }
        };
        let positions = self.indices(positions, None);
        let positions = self.reshaped(positions, &[tokens]);
        let divisors = self.try_share(Shared::RopeDivisors(rotation.clone()), |this| {
            let divisors: Vec<f32> = rotation.frequencies.iter().map(|each| each.recip()).collect();
            this.graph.constant(F32, &[divisors.len()], &divisors)
        })?;
        Ok(self.graph.rope(x, positions, divisors, rotation.halves, rotation.magnitude))
    }

    /// Gives I32, which [`Lowering::value`] widens for the steps that need the true dtype.
    fn argsort(&mut self, step: &Step, descending: bool) -> Handle {
        let x = &step.inputs[0];
        let order = self.function(Function::Argsort { descending }, x);
        let (width, count) =
            (x.layout.sizes[x.layout.rank() - 1], step.sizes[step.sizes.len() - 1]);
        self.dense_from(order, &Layout::dense(&[step.numel() / count, width]).slice(1, 0, count, 1))
    }

    fn gather(&mut self, x: &Edge, index: &Edge, dim: usize) -> Option<Handle> {
        let (rank, size) = (x.layout.rank(), x.layout.sizes[dim]);
        if (0..rank).any(|other| other != dim && x.layout.sizes[other] != index.layout.sizes[other])
        {
            return None;
        }
        let (table, index) = if dim + 1 == rank && rank <= 3 {
            (x.with(x.layout.insert(rank, 1)), index.clone())
        } else if dim + 2 == rank && rank <= 4 && index.repeats_along(dim + 1) {
            (x.clone(), index.with(index.layout.select(dim + 1, 0)))
        } else {
            return None;
        };
        let (table, indices) = (self.rows(&table), self.indices(&index, Some(size)));
        Some(self.graph.get_rows(table, indices))
    }

    fn set_rows(&mut self, step: &Step, dim: usize) -> Option<Handle> {
        let [base, index, source] = [0, 1, 2].map(|input| &step.inputs[input]);
        let rank = step.sizes.len();
        let whole_rows =
            (0..rank).all(|other| other == dim || step.sizes[other] == index.layout.sizes[other]);
        let fits = matches!(step.dtype, F32 | F16 | BF16 | Q8_0) && dim + 2 == rank && rank <= 4;
        if !(fits && whole_rows && index.repeats_along(dim + 1)) {
            return None;
        }
        // Not every GPU can copy blocks, though a worker claims to.
        let is_copied = !step.in_place || self.steps[base.step].device != self.graph.device;
        let may_abort = self.graph.backend().is_remote() && !self.on_any_cpu();
        if step.dtype == Q8_0 && is_copied && may_abort {
            return None;
        }
        let mut target = self.dense(base);
        if !step.in_place || self.graph.device_of(target) != self.graph.device {
            target = self.graph.copy(target, step.dtype);
        }
        let mut rows = self.rows(source);
        if self.graph.dtype(rows) != F32 {
            rows = self.graph.copy(rows, F32);
        }
        let index = index.with(index.layout.select(dim + 1, 0)).unrepeated(0..dim);
        let indices = self.indices(&index, Some(step.sizes[dim]));
        self.graph.set_rows(target, rows, indices)
    }
}

/// For ids of these sizes.
fn is_unusual_routing(sizes: &[usize]) -> bool {
    matches!(sizes, [tokens, used] if *tokens >= MANY_TOKENS && !USUAL_EXPERTS.contains(used))
}

fn function(op: Unary, on_device: bool) -> Option<Function> {
    Some(match op {
        Unary::Abs => Function::Abs,
        Unary::Neg => Function::Neg,
        Unary::Sqrt => Function::Sqrt,
        Unary::Exp => Function::Exp,
        Unary::Log => Function::Log,
        Unary::Sin => Function::Sin,
        Unary::Cos => Function::Cos,
        Unary::Tanh => Function::Tanh,
        Unary::Sigmoid => Function::Sigmoid,
        Unary::Silu => Function::Silu,
        Unary::Gelu => Function::GeluErf,
        // On the CPU the first drops NaN, and the second reads a table of F16 values.
        Unary::Relu if on_device => Function::Relu,
        Unary::GeluTanh if on_device => Function::GeluTanh,
        // The first drops NaN, and the second rounds results below 1e-7 to zero.
        Unary::Clamp { min, max } if on_device => Function::Clamp { min, max },
        Unary::Softplus if on_device => Function::Softplus,
        _ => return None,
    })
}
