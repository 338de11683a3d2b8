//! Finds what a convolution's kernel can apply before it stores its result.

use super::fusion::{Matcher, Swallowed};
use crate::graph::program::{Edge, Step};
use crate::graph::{Binary, Op, Unary};
use crate::kernels::matmul;

/// A convolution, and what follows it in this order. Batch normalization is a scale and a shift.
#[derive(Clone, Copy)]
pub(in crate::graph) struct Conv<'a> {
    pub step: &'a Step,
    /// These two have a value for each channel.
    pub scale: Option<&'a Edge>,
    pub shift: Option<&'a Edge>,
    pub residual: Option<&'a Edge>,
    pub activation: Option<Unary>,
}

type Found<'a> = Option<(Conv<'a>, Swallowed)>;

impl<'a> Conv<'a> {
    pub fn alone(step: &'a Step) -> Self {
        Self { step, scale: None, shift: None, residual: None, activation: None }
    }

    /// Whether `edge` repeats a contiguous vector with a value for each channel.
    fn is_per_channel(&self, edge: &Edge) -> bool {
        let fits = |(dim, (size, stride))| size == 1 || stride == usize::from(dim == 1);
        edge.layout.sizes == self.step.sizes && edge.layout.dims().enumerate().all(fits)
    }
}

impl<'a> Matcher<'a> {
    pub(super) fn conv(&self, at: usize) -> Found<'a> {
        let Op::Unary(op) = self.steps[at].op else { return self.conv_with_residual(at) };
        let inner = matmul::activation(op).and(self.private(&self.steps[at].inputs[0]))?;
        let (conv, mut swallowed) = self.conv_with_residual(inner)?;
        swallowed.push(inner);
        Some((Conv { activation: Some(op), ..conv }, swallowed))
    }

    fn conv_with_residual(&self, at: usize) -> Found<'a> {
        self.shifted_conv(at).or_else(|| {
            self.follow(at, Binary::Add, Self::shifted_conv, |conv, edge| {
                edge.layout.is_contiguous().then_some(Conv { residual: Some(edge), ..conv })
            })
        })
    }

    fn shifted_conv(&self, at: usize) -> Found<'a> {
        self.scaled_conv(at).or_else(|| {
            self.follow(at, Binary::Add, Self::scaled_conv, |conv, edge| {
                conv.is_per_channel(edge).then_some(Conv { shift: Some(edge), ..conv })
            })
        })
    }

    fn scaled_conv(&self, at: usize) -> Found<'a> {
        self.plain_conv(at).or_else(|| {
            self.follow(at, Binary::Mul, Self::plain_conv, |conv, edge| {
                conv.is_per_channel(edge).then_some(Conv { scale: Some(edge), ..conv })
            })
        })
    }

    fn plain_conv(&self, at: usize) -> Found<'a> {
        let step = &self.steps[at];
        matches!(step.op, Op::Convolve(_)).then(|| (Conv::alone(step), Swallowed::new()))
    }

    /// Step `at`, if it is `op` of what `before` finds and of an operand that `join` takes. Of two
    /// convolutions the later is fused, so that neither is put off.
    fn follow(
        &self,
        at: usize,
        op: Binary,
        before: fn(&Self, usize) -> Found<'a>,
        join: impl Fn(Conv<'a>, &'a Edge) -> Option<Conv<'a>>,
    ) -> Found<'a> {
        let candidates = self.operands(at, op).filter_map(|(inner, other)| {
            let (conv, mut swallowed) = before(self, inner)?;
            swallowed.push(inner);
            Some((join(conv, other)?, swallowed))
        });
        candidates.max_by_key(|(_, swallowed)| swallowed.last().copied())
    }
}
