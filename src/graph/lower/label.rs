//! The names of steps in a profile.

use super::fusion::Role;
use crate::graph::Op;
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
                product.activation.map(|op| name(&op)),
                product.gated.then(|| "gate".into()),
                product.residual.map(|_| "residual".into()),
            ];
            label.extend(followers.into_iter().flatten().map(|follower| format!(" + {follower}")));
            label
        }
        (Role::Chain(members), _) => format!("{} elementwise ops {:?}", members.len(), step.sizes),
        (Role::Norm(_), _) => format!("normalize {:?} + affine", step.sizes),
        (_, Op::MatMul | Op::ExpertMatMul) => {
            format!("matmul {:?} by {}", step.inputs[0].layout.sizes, operand(&step.inputs[1]))
        }
        (_, Op::Attention { .. }) => {
            format!("attention {:?} to {}", step.inputs[0].layout.sizes, operand(&step.inputs[1]))
        }
        (_, op) => {
            let name = match op {
                Op::Unary(op) => name(op),
                Op::Binary(op) => name(op),
                Op::Compare(op) => name(op),
                Op::Reduce(op) => name(op),
                op => name(op),
            };
            format!("{name} {:?}", step.sizes)
        }
    }
}

/// The variant's name, in lower case.
fn name(variant: &dyn std::fmt::Debug) -> String {
    let text = format!("{variant:?}").to_lowercase();
    text.chars().take_while(char::is_ascii_alphanumeric).collect()
}
