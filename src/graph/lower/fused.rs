//! Several steps as one kernel.

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;

use super::Lowering;
use super::host::Input;
use crate::DType::F32;
use crate::backend::Handle;
use crate::graph::Op;
use crate::graph::passes::conv::Conv;
use crate::graph::passes::fusion::{Norm, Product, WeightedSum};
use crate::graph::program::{Edge, Step};
use crate::kernels::{self, matmul};
use crate::layout::Layout;

impl Lowering<'_> {
    /// The value of `step`. Its siblings get theirs too.
    pub(super) fn product(&mut self, step: &Step, product: &Product<'_>) -> Handle {
        let mut inputs = vec![self.input(product.x)];
        let mut add = |input: Input| {
            inputs.push(input);
            inputs.len() - 1
        };
        let projections: Vec<_> = (product.projections.iter())
            .map(|each| (add(self.input(each.weight)), each.bias.map(|bias| add(self.row(bias)))))
            .collect();
        let experts = product.experts.map(|ids| {
            let count = product.projections[0].weight.layout.sizes[0];
            add((self.indices(ids, Some(count)), Layout::dense(&ids.layout.sizes)))
        });
        let residual = product.residual.map(|residual| add(self.input(residual)));
        let (activation, gated) = (product.activation.and_then(matmul::activation), product.gated);

        let siblings = if gated || projections.len() == 1 { &[] } else { &product.projections[..] };
        let total = [siblings.iter().map(|each| self.steps[each.step].numel()).sum()];
        let sizes = if siblings.is_empty() { &step.sizes[..] } else { &total };
        let all = self.kernel(F32, sizes, &inputs, move |cpu, x, out| {
            let project = |&(w, bias): &(usize, Option<usize>)| matmul::Projection {
                w: x[w],
                bias: bias.map(|bias| x[bias].dense()),
            };
            let args = matmul::MatmulArgs {
                x: x[0],
                projections: &projections.iter().map(project).collect::<SmallVec<[_; 3]>>(),
                experts: experts.map(|ids| x[ids]),
                activation,
                gated,
                residual: residual.map(|residual| x[residual].dense()),
            };
            matmul::matmul(cpu, &args, cast_slice_mut(out))
        });
        let mut offset = 0;
        for sibling in siblings {
            let step = &self.steps[sibling.step];
            let part = Layout { offset, ..Layout::dense(&step.sizes) };
            self.values[sibling.step] = Some(self.dense_from(all, &part));
            offset += step.numel();
        }
        siblings.first().map_or(all, |first| self.value(first.step))
    }

    pub(super) fn conv(&mut self, step: &Step, conv: Conv<'_>) -> Handle {
        let Step { op: Op::Convolve(convolution), inputs: own, sizes, .. } = conv.step else {
            unreachable!("not a convolution")
        };
        let mut inputs = vec![self.input(&own[0]), self.input(&own[1])];
        let followers = [own.get(2), conv.scale, conv.shift, conv.residual].map(|edge| {
            inputs.push(self.row(edge?));
            Some(inputs.len() - 1)
        });
        let (convolution, sizes) = (convolution.clone(), sizes.clone());
        let activation = conv.activation.and_then(matmul::activation);
        self.kernel(F32, &step.sizes, &inputs, move |cpu, x, out| {
            let [bias, scale, shift, residual] = followers.map(|at| Some(x[at?].dense()));
            let args = kernels::ConvolveArgs {
                convolution: &convolution,
                x: x[0],
                filters: x[1],
                sizes: &sizes,
                bias,
                scale,
                shift,
                residual,
                activation,
            };
            kernels::convolve(cpu, &args, cast_slice_mut(out))
        })
    }

    pub(super) fn norm(&mut self, step: &Step, norm: Norm<'_>) -> Handle {
        let Op::Normalize { centered, eps } = norm.step.op else { unreachable!("not a norm") };
        let mut inputs = vec![self.input(&norm.step.inputs[0]), self.row(norm.weight)];
        inputs.extend(norm.bias.map(|bias| self.row(bias)));
        self.kernel(F32, &step.sizes, &inputs, move |cpu, x, out| {
            let affine = (x[1].dense(), x.get(2).map(|bias| bias.dense()));
            kernels::normalize(cpu, x[0], centered, eps, Some(affine), cast_slice_mut(out));
            Ok(())
        })
    }

    pub(super) fn weighted_sum(&mut self, step: &Step, sum: &WeightedSum<'_>) -> Handle {
        let edges = sum.factors.iter().chain(sum.residual);
        let inputs: Vec<_> = edges.map(|edge| self.input(edge)).collect();
        self.kernel(F32, &step.sizes, &inputs, |cpu, x, out| {
            let residual = x.get(2).map(|residual| residual.dense());
            kernels::weighted_sum(cpu, [x[0], x[1]], residual, cast_slice_mut(out));
            Ok(())
        })
    }

    pub(super) fn gate(&mut self, inputs: [&Edge; 2]) -> Handle {
        let [gate, up] = inputs.map(|edge| self.dense(edge));
        self.graph.swiglu(gate, up)
    }

    /// The one row that `edge` repeats, or the whole of a table.
    fn row(&mut self, edge: &Edge) -> Input {
        (self.value(edge.step), edge.layout.without_repeats())
    }
}
