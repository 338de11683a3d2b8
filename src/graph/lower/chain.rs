//! A chain of elementwise steps as one kernel.

use super::Lowering;
use crate::backend::Handle;
use crate::graph::passes::chain::{operation, outside, position_in};
use crate::graph::program::{Edge, Step};
use crate::kernels::chain::{Chain, Instruction, Place};
use crate::layout::Layout;

impl Lowering<'_> {
    /// The value of `step`, which is the last of `members`.
    pub(super) fn chain(&mut self, step: &Step, members: &[usize]) -> Handle {
        let steps = self.steps;
        let (mut sources, mut views) = outside(steps, members);
        // The step whose value each register holds.
        let mut holders: Vec<usize> = Vec::new();
        let mut instructions = Vec::new();
        for (done, &member) in members.iter().enumerate() {
            let inputs = &steps[member].inputs;
            let operands = [0, 1, 2].map(|at| {
                let edge = &inputs[at % inputs.len()];
                match holders.iter().position(|&holder| holder == edge.step) {
                    Some(register) => Place::Register(register),
                    None => Place::View(position_in(&mut views, edge)),
                }
            });
            let still_read = || members[done..].iter().flat_map(|&later| &steps[later].inputs);
            let free =
                holders.iter().position(|&holder| still_read().all(|edge| edge.step != holder));
            let register = free.unwrap_or_else(|| position_in(&mut holders, member));
            holders[register] = member;
            let operation = operation(steps, &steps[member]).expect("it joined the chain");
            instructions.push(Instruction { operation, operands, register });
        }
        let view = |edge: &&Edge| (position_in(&mut sources, edge.step), edge.layout.clone());
        let chain = Chain { views: views.iter().map(view).collect(), instructions };
        let whole = |&source: &usize| (self.value(source), Layout::dense(&steps[source].sizes));
        let (inputs, dtype) = (Vec::from_iter(sources.iter().map(whole)), step.dtype);
        self.kernel(dtype, &step.sizes, &inputs, move |cpu, x, out| {
            chain.run(cpu, x, dtype, out);
            Ok(())
        })
    }
}
