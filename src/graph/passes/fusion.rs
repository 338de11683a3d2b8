//! Finds the steps that one CPU kernel can compute together.
//!
//! A step is swallowed only if the fused kernel is its one reader and nothing outside holds it.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::conv::Conv;
use crate::DType;
use crate::cpu::Isa;
use crate::graph::program::{Edge, Step};
use crate::graph::{Binary, Op, Unary};
use crate::kernels::{Reduction, matmul};

/// With their biases, the input and the experts' ids, these fill a node's sources.
const MOST_SIBLINGS: usize = 3;

/// How a step is lowered.
pub(in crate::graph) enum Role<'a> {
    Alone,
    /// Another step's kernel does its work.
    Swallowed,
    Product(Box<Product<'a>>),
    /// Elementwise steps in order, ending with this one.
    Chain(Vec<usize>),
    Conv(Conv<'a>),
    Norm(Norm<'a>),
    WeightedSum(Box<WeightedSum<'a>>),
    /// A causal convolution and its activation.
    CausalConv(&'a Step, Unary),
    /// The SiLU of the first times the second, as one of ggml's ops.
    Gate([&'a Edge; 2]),
}

/// Matrix products of one input, and what follows them.
pub(in crate::graph) struct Product<'a> {
    pub x: &'a Edge,
    pub experts: Option<&'a Edge>,
    pub projections: SmallVec<[Projection<'a>; MOST_SIBLINGS]>,
    /// Applied to the first projection.
    pub activation: Option<Unary>,
    /// Whether the two projections are multiplied. If not, each is the value of its own step.
    pub gated: bool,
    pub residual: Option<&'a Edge>,
}

#[derive(Clone, Copy)]
pub(in crate::graph) struct Projection<'a> {
    pub weight: &'a Edge,
    /// One row that repeats, or with experts a table that has a row for each.
    pub bias: Option<&'a Edge>,
    /// The step whose value is the product plus the bias.
    pub step: usize,
}

/// A normalization, times a weight, plus a bias.
#[derive(Clone, Copy)]
pub(in crate::graph) struct Norm<'a> {
    pub step: &'a Step,
    pub weight: &'a Edge,
    pub bias: Option<&'a Edge>,
}

/// The sum along the middle of a product, one of whose factors repeats along the rows.
pub(in crate::graph) struct WeightedSum<'a> {
    /// The values and their weights, both as `[outer, len, width]`.
    pub factors: [Edge; 2],
    pub residual: Option<&'a Edge>,
}

pub(super) type Swallowed = SmallVec<[usize; 8]>;

pub(super) struct Matcher<'a> {
    pub steps: &'a [Step],
    cpu: usize,
    isa: Isa,
}

/// The role of each of `steps`, of which those on the device `cpu` may be fused.
pub(in crate::graph) fn roles(steps: &[Step], cpu: usize, isa: Isa) -> Vec<Role<'_>> {
    let matcher = Matcher { steps, cpu, isa };
    let mut roles: Vec<_> = steps.iter().map(|_| Role::Alone).collect();
    // From the end, so that the longest chain is found first.
    for at in (0..steps.len()).rev() {
        if matches!(roles[at], Role::Swallowed) || !matcher.is_ours(at) {
            continue;
        }
        let (role, swallowed) = if let Some((product, swallowed)) = matcher.with_residual(at) {
            (Role::Product(Box::new(product)), swallowed)
        } else if let Some((conv, swallowed)) = matcher.conv(at) {
            (Role::Conv(conv), swallowed)
        } else if let Some((norm, swallowed)) = matcher.norm(at) {
            (Role::Norm(norm), swallowed)
        } else if let Some((sum, swallowed)) = matcher.weighted_sum(at) {
            (Role::WeightedSum(Box::new(sum)), swallowed)
        } else if let Some((conv, op)) = matcher.activated_conv(at) {
            (Role::CausalConv(&steps[conv], op), smallvec![conv])
        } else {
            continue;
        };
        swallowed.into_iter().for_each(|step| roles[step] = Role::Swallowed);
        roles[at] = role;
    }
    join_siblings(steps, &mut roles);
    super::chain::find(steps, cpu, &mut roles);
    roles
}

impl<'a> Matcher<'a> {
    fn is_ours(&self, at: usize) -> bool {
        self.steps[at].device == self.cpu && self.steps[at].dtype == DType::F32
    }

    /// The step behind `edge`, if it may be swallowed by the step that has the edge.
    pub(super) fn private(&self, edge: &Edge) -> Option<usize> {
        let step = &self.steps[edge.step];
        let whole = edge.layout.is_contiguous() && edge.layout.numel() == step.numel();
        (whole && step.uses == 1 && step.kept_on.is_none() && self.is_ours(edge.step))
            .then_some(edge.step)
    }

    /// The operands of the commutative `op` at `at`, in each order whose first is private.
    pub(super) fn operands(
        &self,
        at: usize,
        op: Binary,
    ) -> impl Iterator<Item = (usize, &'a Edge)> {
        let step = &self.steps[at];
        let orders = if step.op == Op::Binary(op) { 0..2 } else { 0..0 };
        orders
            .filter_map(|first| Some((self.private(&step.inputs[first])?, &step.inputs[1 - first])))
    }

    /// Whether `edge` repeats one contiguous row, of the width of step `at`'s.
    fn is_row_of(&self, edge: &Edge, at: usize) -> bool {
        let mut outer = edge.layout.dims().rev().skip(1);
        edge.layout.sizes.last() == self.steps[at].sizes.last()
            && edge.layout.has_contiguous_rows()
            && outer.all(|(size, stride)| size == 1 || stride == 0)
    }

    fn plain(&self, at: usize) -> Option<(Product<'a>, Swallowed)> {
        let Step { op: Op::MatMul | Op::ExpertMatMul, inputs, .. } = &self.steps[at] else {
            return None;
        };
        let product = Product {
            x: &inputs[0],
            experts: inputs.get(2),
            projections: smallvec![Projection { weight: &inputs[1], bias: None, step: at }],
            activation: None,
            gated: false,
            residual: None,
        };
        let rows = &product.x.layout.sizes[..product.x.layout.rank() - 1];
        let tokens = if product.experts.is_some() { rows[0] } else { rows.iter().product() };
        matmul::suits(self.isa, self.steps[inputs[1].step].dtype, tokens)
            .then(|| (product, Swallowed::new()))
    }

    /// The F32 table, if `rows` are private and are those that `ids` choose from it.
    fn table(&self, rows: &Edge, ids: &Edge) -> Option<&'a Edge> {
        let Step { op: Op::Gather { dim: 0 }, inputs, sizes, .. } =
            &self.steps[self.private(rows)?]
        else {
            return None;
        };
        let (table, index) = (&inputs[0], &inputs[1]);
        let in_a_column = ids.layout.reshape(&[ids.layout.numel(), 1])?.broadcast(sizes)?;
        let are_the_ids = index.step == ids.step
            && index.layout.offset == ids.layout.offset
            && index.layout.dims().zip(in_a_column.dims()).all(|(a, b)| a.0 == 1 || a == b);
        let is_plain = self.steps[table.step].dtype == DType::F32 && table.layout.is_contiguous();
        (are_the_ids && is_plain && table.layout.sizes[1..] == sizes[1..]).then_some(table)
    }

    fn with_bias(&self, at: usize) -> Option<(Product<'a>, Swallowed)> {
        let biased = self.operands(at, Binary::Add).find_map(|(inner, bias)| {
            let (mut product, _) = self.plain(inner)?;
            let matrices = &product.projections[0].weight.layout.sizes;
            let fits = |table: &&Edge| table.layout.sizes[..] == matrices[..2];
            let (bias, swallowed) =
                match product.experts.and_then(|ids| self.table(bias, ids)).filter(fits) {
                    Some(table) => (table, smallvec![inner, bias.step]),
                    None if self.is_row_of(bias, inner) => (bias, smallvec![inner]),
                    None => return None,
                };
            (product.projections[0].bias, product.projections[0].step) = (Some(bias), at);
            Some((product, swallowed))
        });
        biased.or_else(|| self.plain(at))
    }

    fn with_activation(&self, at: usize) -> Option<(Product<'a>, Swallowed)> {
        let Op::Unary(op) = self.steps[at].op else { return self.with_bias(at) };
        matmul::activation(op)?;
        let inner = self.private(&self.steps[at].inputs[0])?;
        let (product, mut swallowed) = self.with_bias(inner)?;
        swallowed.push(inner);
        Some((Product { activation: Some(op), ..product }, swallowed))
    }

    fn with_gate(&self, at: usize) -> Option<(Product<'a>, Swallowed)> {
        let gated = self.operands(at, Binary::Mul).find_map(|(gate, up)| {
            let up = self.private(up)?;
            let ((mut product, mut swallowed), (other, more)) =
                (self.with_activation(gate)?, self.with_bias(up)?);
            if !product.is_sibling_of(&other, self.steps) {
                return None;
            }
            product.projections.push(other.projections[0]);
            swallowed.extend(more.into_iter().chain([gate, up]));
            Some((Product { gated: true, ..product }, swallowed))
        });
        gated.or_else(|| self.with_activation(at))
    }

    fn with_residual(&self, at: usize) -> Option<(Product<'a>, Swallowed)> {
        self.with_gate(at).or_else(|| {
            // Of two products, the later is fused, so that neither is put off.
            let candidates = self.operands(at, Binary::Add).filter_map(|(inner, residual)| {
                Some((inner, residual, self.with_gate(inner)?))
                    .filter(|_| residual.layout.is_contiguous())
            });
            let (inner, residual, (product, mut swallowed)) =
                candidates.max_by_key(|(inner, ..)| *inner)?;
            swallowed.push(inner);
            Some((Product { residual: Some(residual), ..product }, swallowed))
        })
    }

    fn weighted_sum(&self, at: usize) -> Option<(WeightedSum<'a>, Swallowed)> {
        // Longer sums lose precision in this order, and shorter rows fill no vector.
        const MOST_TERMS: usize = 128;
        const LEAST_WIDTH: usize = 16;
        let plain = |at: usize| {
            let Step { op: Op::Reduce(Reduction::Sum), inputs, .. } = &self.steps[at] else {
                return None;
            };
            let (inner, sizes) = (self.private(&inputs[0])?, &inputs[0].layout.sizes);
            let Step { op: Op::Binary(Binary::Mul), inputs: factors, .. } = &self.steps[inner]
            else {
                return None;
            };
            let [a, b] = [0, 1].map(|side| {
                let layout = factors[side].layout.reshape(sizes)?;
                Some(Edge { step: factors[side].step, layout })
            });
            let mut factors = [a?, b?];
            factors.sort_by_key(|edge| edge.layout.strides[2] == 0);
            let strides = factors.each_ref().map(|edge| edge.layout.strides[2]);
            (strides == [1, 0] && sizes[1] <= MOST_TERMS && sizes[2] >= LEAST_WIDTH)
                .then_some((factors, inner))
        };
        let with_residual = self.operands(at, Binary::Add).find_map(|(sum, residual)| {
            let (factors, inner) = plain(sum).filter(|_| residual.layout.is_contiguous())?;
            Some((WeightedSum { factors, residual: Some(residual) }, smallvec![sum, inner]))
        });
        with_residual.or_else(|| {
            plain(at)
                .map(|(factors, inner)| (WeightedSum { factors, residual: None }, smallvec![inner]))
        })
    }

    fn activated_conv(&self, at: usize) -> Option<(usize, Unary)> {
        let Op::Unary(op) = self.steps[at].op else { return None };
        let conv = matmul::activation(op).and(self.private(&self.steps[at].inputs[0]))?;
        matches!(self.steps[conv].op, Op::CausalConv { .. }).then_some((conv, op))
    }

    fn norm(&self, at: usize) -> Option<(Norm<'a>, Swallowed)> {
        let weighted = |at| {
            self.operands(at, Binary::Mul).find_map(|(inner, weight)| {
                let step = &self.steps[inner];
                (matches!(step.op, Op::Normalize { .. }) && self.is_row_of(weight, inner))
                    .then_some((Norm { step, weight, bias: None }, inner))
            })
        };
        let biased = self.operands(at, Binary::Add).find_map(|(middle, bias)| {
            let (norm, inner) = weighted(middle).filter(|(_, at)| self.is_row_of(bias, *at))?;
            Some((Norm { bias: Some(bias), ..norm }, smallvec![middle, inner]))
        });
        biased.or_else(|| weighted(at).map(|(norm, inner)| (norm, smallvec![inner])))
    }
}

impl Product<'_> {
    /// Whether one packing of the input serves both.
    fn is_sibling_of(&self, other: &Self, steps: &[Step]) -> bool {
        let [a, b] = [self, other].map(|product| product.projections[0].weight);
        let outer = a.layout.rank() - 2;
        (self.x, self.experts) == (other.x, other.experts)
            && steps[a.step].dtype.is_quantized() == steps[b.step].dtype.is_quantized()
            && a.layout.sizes[..outer] == b.layout.sizes[..outer]
    }
}

/// Moves plain products of the same input, such as queries, keys and values, into the first.
fn join_siblings<'a>(steps: &'a [Step], roles: &mut [Role<'a>]) {
    // Siblings are views of one tensor, so none may get memory of its own or be overwritten.
    let mut needs_own_memory: Vec<_> = steps.iter().map(|step| step.kept_on.is_some()).collect();
    for step in steps.iter().filter(|step| step.in_place) {
        needs_own_memory[step.inputs[0].step] = true;
    }
    let mut firsts = FxHashMap::default();
    for (at, needs_own_memory) in needs_own_memory.into_iter().enumerate() {
        let (earlier, [role, ..]) = roles.split_at_mut(at) else { continue };
        let Role::Product(product) = role else { continue };
        let is_plain = product.activation.is_none() && !product.gated && product.residual.is_none();
        if !is_plain || needs_own_memory {
            continue;
        }
        let (projection, first) =
            (product.projections[0], firsts.entry(product.x.step).or_insert(at));
        let is_ready = |edge: &Edge| edge.step < *first || steps[edge.step].op == Op::Stored;
        match earlier.get_mut(*first) {
            Some(Role::Product(joined))
                if joined.projections.len() < MOST_SIBLINGS
                    && joined.is_sibling_of(product, steps)
                    && [projection.weight].into_iter().chain(projection.bias).all(is_ready) =>
            {
                joined.projections.push(projection);
                *role = Role::Swallowed;
            }
            _ => *first = at,
        }
    }
}
