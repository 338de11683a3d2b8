//! The names of steps in a profile.

use crate::graph::Op;
use crate::graph::passes::fusion::Role;
use crate::graph::program::{Edge, Step};

/// What the kernel for `step` computes, with the sizes that decide its cost.
pub(super) fn label(steps: &[Step], step: &Step, role: &Role<'_>) -> String {
    let operand = |edge: &Edge| format!("{}{:?}", steps[edge.step].dtype, edge.layout.sizes);
    match (role, &step.op) {
        (Role::Product(product), _) => {
            let weights: Vec<_> = product.projections.iter().map(|p| operand(p.weight)).collect();
            let mut label = format!("matmul {:?} by {}", product.x.layout.sizes, weights.join(" "));
            let followers = [
                product.projections.iter().any(|p| p.bias.is_some()).then(|| "bias".into()),
                product.activation.map(|op| Op::Unary(op).kernel_name()),
                product.gated.then(|| "gate".into()),
                product.residual.map(|_| "residual".into()),
            ];
            label.extend(followers.into_iter().flatten().map(|follower| format!(" + {follower}")));
            label
        }
        (Role::Conv(conv), _) => {
            let Step { op, inputs, .. } = conv.step;
            let mut label = format!(
                "{} {:?} by {}",
                op.describe(),
                inputs[0].layout.sizes,
                operand(&inputs[1])
            );
            let followers = [
                inputs.get(2).map(|_| "bias".into()),
                conv.scale.map(|_| "scale".into()),
                conv.shift.map(|_| "shift".into()),
                conv.residual.map(|_| "residual".into()),
                conv.activation.map(|op| Op::Unary(op).kernel_name()),
            ];
            label.extend(followers.into_iter().flatten().map(|follower| format!(" + {follower}")));
            label
        }
        (Role::Chain(members), _) => format!("{} elementwise ops {:?}", members.len(), step.sizes),
        (Role::CausalConv(conv, _), op) => {
            format!("{} {:?} + {}", conv.op.describe(), step.sizes, op.kernel_name())
        }
        (Role::Gate(_), _) => format!("silu {:?} + gate", step.sizes),
        (Role::WeightedSum(sum), _) => {
            let residual = if sum.residual.is_some() { " + residual" } else { "" };
            format!("weighted sum {:?}{residual}", sum.factors[0].layout.sizes)
        }
        (Role::Norm(_), _) => format!("normalize {:?} + affine", step.sizes),
        (_, Op::MatMul | Op::ExpertMatMul) => {
            format!("matmul {:?} by {}", step.inputs[0].layout.sizes, operand(&step.inputs[1]))
        }
        (_, Op::Attention(_)) => {
            format!("attention {:?} to {}", step.inputs[0].layout.sizes, operand(&step.inputs[1]))
        }
        (_, op @ (Op::CausalConv { .. } | Op::Scan(_) | Op::ScanState(_))) => {
            format!("{} {:?}", op.describe(), step.sizes)
        }
        (_, op) => format!("{} {:?}", op.kernel_name(), step.sizes),
    }
}
