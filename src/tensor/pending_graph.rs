//! The work that a tensor is waiting for, as text and as Graphviz DOT.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::Arc;

use super::Tensor;
use crate::graph::{Node, Operand};
use crate::layout::Layout;

/// The ops that evaluating a tensor would run, from [`Tensor::graph`]. It prints one on each line.
///
/// These are the library's basic ops, so one call such as `layer_norm` may show as several. Views
/// are not ops: they show as a shape after the input that they are taken of.
#[derive(Clone, Debug)]
#[must_use]
pub struct PendingGraph {
    steps: Vec<PendingOp>,
}

#[derive(Clone, Debug)]
struct PendingOp {
    serial: u64,

    op: String,
    /// The dtype and the shape.
    result: String,
    caller: Option<String>,
    inputs: Vec<Input>,
}

#[derive(Clone, Debug)]
struct Input {
    step: usize,
    /// The shape of the view, unless that is the whole value as it is.
    view: Option<String>,
}

impl Tensor {
    /// The ops that this tensor is waiting for. Nothing is evaluated.
    ///
    /// ```
    /// use ggml_torch::nn::{Forward, Linear, Module};
    ///
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let layer = Linear::new(&ctx, 4, 2);
    /// let y = layer.forward(&ctx.tensor(&[1.0, 2.0, 3.0, 4.0], (1, 4))?).relu();
    /// let graph = y.graph().names(layer.state_dict());
    /// assert!(graph.to_string().contains("\"weight\" f32 [2, 4]"));
    /// assert!(graph.to_dot().starts_with("digraph"));
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn graph(&self) -> PendingGraph {
        let (mut found, mut stack) = (HashMap::new(), vec![self.view.node.clone()]);
        while let Some(node) = stack.pop() {
            found.entry(node.serial).or_insert_with(|| {
                let inputs = if node.is_pending() { node.inputs() } else { Default::default() };
                stack.extend(inputs.iter().map(|input| input.node.clone()));
                (node, inputs)
            });
        }
        let mut nodes = Vec::from_iter(found.into_values());
        nodes.sort_by_key(|(node, _)| node.serial);
        let input = |Operand { node, layout }: &Operand| Input {
            step: nodes.partition_point(|(other, _)| other.serial < node.serial),
            view: (*layout != Layout::dense(&node.sizes)).then(|| format!("{:?}", layout.sizes)),
        };
        let steps = nodes.iter().map(|(node, inputs)| step(node, inputs.iter().map(input)));
        PendingGraph { steps: steps.collect() }
    }
}

fn step(node: &Arc<Node>, inputs: impl Iterator<Item = Input>) -> PendingOp {
    let (is_pending, caller) = (node.is_pending(), node.caller);
    PendingOp {
        serial: node.serial,
        op: if is_pending { node.op.describe() } else { "stored".into() },
        result: format!("{} {:?}", node.dtype, node.sizes),
        caller: is_pending.then(|| caller.to_string()),
        inputs: inputs.collect(),
    }
}

impl PendingGraph {
    /// Shows these tensors, such as a state dict's, by name, and without the ops behind them.
    pub fn names(mut self, tensors: impl IntoIterator<Item = (impl AsRef<str>, Tensor)>) -> Self {
        for (name, tensor) in tensors {
            let serial = tensor.view.node.serial;
            if let Ok(at) = self.steps.binary_search_by_key(&serial, |step| step.serial) {
                let step = &mut self.steps[at];
                (step.op, step.caller) = (format!("{:?}", name.as_ref()), None);
                step.inputs.clear();
            }
        }
        self.without_unread_steps()
    }

    fn without_unread_steps(self) -> Self {
        let mut is_read = vec![false; self.steps.len() - 1];
        is_read.push(true);
        for (at, step) in self.steps.iter().enumerate().rev() {
            if is_read[at] {
                step.inputs.iter().for_each(|input| is_read[input.step] = true);
            }
        }
        let (mut steps, mut positions) = (Vec::new(), Vec::new());
        for (mut step, is_read) in self.steps.into_iter().zip(is_read) {
            positions.push(steps.len());
            step.inputs.iter_mut().for_each(|input| input.step = positions[input.step]);
            steps.extend(is_read.then_some(step));
        }
        Self { steps }
    }

    /// The graph in Graphviz's language, for `dot -Tsvg`.
    pub fn to_dot(&self) -> String {
        // Graphviz reads entities such as `&lt;` in plain labels too.
        let escaped =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let mut dot = String::from("digraph {\n");
        for (at, step) in self.steps.iter().enumerate() {
            let lines = [&step.op, &step.result].into_iter().chain(&step.caller);
            let label = Vec::from_iter(lines.map(|line| escaped(line))).join("\\n");
            let shape = if step.caller.is_some() { "box" } else { "ellipse" };
            let _ = writeln!(dot, "  n{at} [shape={shape}, label=\"{label}\"];");
            for Input { step, view } in &step.inputs {
                let label = view.as_deref().unwrap_or_default();
                let _ = writeln!(dot, "  n{step} -> n{at} [label=\"{label}\"];");
            }
        }
        dot + "}\n"
    }
}

impl fmt::Display for PendingGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, PendingOp { op, result, caller, inputs, .. }) in self.steps.iter().enumerate() {
            write!(f, "{}%{at} = {op}", if at > 0 { "\n" } else { "" })?;
            let inputs = inputs.iter().map(|Input { step, view }| match view {
                Some(view) => format!("%{step} as {view}"),
                None => format!("%{step}"),
            });
            match caller {
                Some(caller) => {
                    write!(f, "({}) {result} at {caller}", Vec::from_iter(inputs).join(", "))?;
                }
                None => write!(f, " {result}")?,
            }
        }
        Ok(())
    }
}
