//! Evaluation that stops at the first NaN or infinity.

use std::sync::Arc;

use super::{Context, Tensor};
use crate::graph::{Node, Op, Operand, Request, pending_nodes};
use crate::layout::Layout;
use crate::{DType, Error, Result};

/// The worst kind of value in a tensor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Finite,
    Infinite,
    Nan,
}

impl Context {
    /// Runs one node at a time, oldest first, and looks at each result.
    pub(super) fn run_checked(&self, roots: &[&Arc<Node>], request: Request<'_>) -> Result<()> {
        for node in pending_nodes(roots) {
            let inputs = node.inputs();
            self.executor().evaluate(&[&node], request)?;
            let whole = Operand { node: node.clone(), layout: Layout::dense(&node.sizes) };
            let health = if node.op == Op::Zeros { Health::Finite } else { self.health(&whole)? };
            if health == Health::Finite {
                continue;
            }

            let mut worst = None;
            for input in &inputs {
                worst = worst.max(Some((self.health(input)?, input.node.serial)));
            }
            let cause =
                (worst.filter(|&(given, _)| given > Health::Finite)).and_then(|(given, at)| {
                    Some((given, &inputs.iter().find(|input| input.node.serial == at)?.node))
                });
            // Masks pass their infinities on by design. A product never does.
            let is_product = matches!(node.op, Op::MatMul | Op::ExpertMatMul);
            if health == Health::Infinite && cause.is_some() && !is_product {
                continue;
            }
            let mut message = format!("{} gave {} at {}", name(&node), health.noun(), node.caller);
            if let Some((given, input)) = cause {
                let (given, name, caller) = (given.noun(), name(input), input.caller);
                message += &format!("; {given} was already in its input, {name} from {caller}");
            }
            return Err(Error::NonFinite(message));
        }
        Ok(())
    }

    fn health(&self, view: &Operand) -> Result<Health> {
        if !view.node.dtype.is_floating_point() {
            return Ok(Health::Finite);
        }
        let tensor = Tensor { view: view.clone(), context: self.clone() };
        let distinct = tensor.with_layout(tensor.layout().without_repeats());
        let dense = distinct.to(DType::F32).contiguous();
        self.executor().evaluate(&[&dense.view.node], Request { cancel: None, to_host: true })?;
        let health = |&x: &f32| match x {
            _ if x.is_nan() => Health::Nan,
            _ if x.is_infinite() => Health::Infinite,
            _ => Health::Finite,
        };
        Ok(bytemuck::cast_slice(&dense.bytes()?).iter().map(health).max().unwrap_or(Health::Finite))
    }
}

impl Health {
    fn noun(self) -> &'static str {
        if self == Self::Nan { "NaN" } else { "infinity" }
    }
}

fn name(node: &Node) -> String {
    format!("{} {} {:?}", node.op.describe(), node.dtype, node.sizes)
}
