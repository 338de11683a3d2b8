//! Evaluation that stops at the first NaN or infinity.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Context, Tensor};
use crate::graph::{Node, Op, Operand, Request, pending_nodes};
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
    ///
    /// A fault counts once it leaves the call that made it: `elu` overflows in the branch that it
    /// does not take.
    pub(super) fn run_checked(&self, roots: &[&Arc<Node>], request: Request<'_>) -> Result<()> {
        let mut faults: HashMap<u64, String> = HashMap::new();
        for node in pending_nodes(roots) {
            let (inputs, mut inherited) = (node.inputs(), None);
            for input in &inputs {
                match faults.get(&input.node.serial) {
                    Some(fault) if input.node.caller != node.caller => {
                        return Err(Error::Anomaly(fault.clone()));
                    }
                    fault => inherited = inherited.or(fault.cloned()),
                }
            }
            self.executor().evaluate(&[&node], request)?;
            let whole = Operand::whole(node.clone());
            let health = if node.op == Op::Zeros { Health::Finite } else { self.health(&whole)? };
            let fault = match inherited {
                _ if health == Health::Finite => None,
                None => self.fault(&node, health, &inputs)?,
                inherited => inherited,
            };
            faults.extend(fault.map(|fault| (node.serial, fault)));
        }
        let fault = roots.iter().find_map(|root| faults.remove(&root.serial));
        fault.map_or(Ok(()), |fault| Err(Error::Anomaly(fault)))
    }

    /// What to say of a result that is not finite, unless that is as it should be.
    fn fault(&self, node: &Node, health: Health, inputs: &[Operand]) -> Result<Option<String>> {
        let (mut given, mut culprit) = (Health::Finite, None);
        for input in inputs {
            let health = self.health(input)?;
            if health > given {
                (given, culprit) = (health, Some(&input.node));
            }
        }
        let fault = format!("{} gave {} at {}", name(node), health.noun(), node.caller);
        let Some(input) = culprit else { return Ok(Some(fault)) };
        // Masks pass their infinities on by design. A product never does.
        let is_fault = health == Health::Nan || matches!(node.op, Op::MatMul | Op::ExpertMatMul);
        let (given, name, caller) = (given.noun(), name(input), input.caller);
        Ok(is_fault
            .then(|| format!("{fault}; {given} was already in its input, {name} from {caller}")))
    }

    fn health(&self, view: &Operand) -> Result<Health> {
        if !view.node.dtype.is_floating_point() {
            return Ok(Health::Finite);
        }
        let tensor = Tensor { view: view.clone(), context: self.clone() };
        let distinct = tensor.with_layout(tensor.layout().without_repeats());
        let dense = distinct.to(DType::F32).contiguous();
        self.executor()
            .evaluate(&[&dense.view.node], Request { to_host: true, ..Request::default() })?;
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
