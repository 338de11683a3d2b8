//! Evaluation: the only path from pending nodes to values.

use std::sync::Arc;

use super::Node;
use super::lower::{Output, Slot, Wiring, lower};
use super::program::{Program, Step, pending_nodes};
use crate::backend::{CancelToken, GraphInfo, Scheduler, Storage, Timings};
use crate::{Error, Result};

/// Longer graphs run in pieces, since ggml's scheduler reserves about 20 kB for each node.
const NODES_PER_RUN: usize = 1 << 13;

pub(crate) struct Executor {
    scheduler: Scheduler,
    /// Describes the graph that the scheduler has loaded.
    plan: Option<Plan>,
    /// The profiles that are being taken.
    profiles: usize,
    #[cfg(test)]
    pub plans_made: usize,
}

struct Plan {
    steps: Vec<Step>,
    wiring: Wiring,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Request<'a> {
    pub cancel: Option<&'a CancelToken>,
    /// Whether the roots are about to be read, and so belong in host memory.
    pub to_host: bool,
}

impl Executor {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            plan: None,
            profiles: 0,
            #[cfg(test)]
            plans_made: 0,
        }
    }

    /// Times every op until the matching [`stop_timing`](Self::stop_timing). Gives the times so far.
    pub fn start_timing(&mut self) -> Timings {
        // Only a graph that is lowered from now on has labels.
        (self.plan, self.profiles) = (None, self.profiles + 1);
        self.scheduler.timings.get_or_insert_default().clone()
    }

    pub fn timings(&self) -> Timings {
        self.scheduler.timings.clone().unwrap_or_default()
    }

    pub fn stop_timing(&mut self) {
        self.profiles -= 1;
        self.scheduler.timings.take_if(|_| self.profiles == 0);
    }

    /// Gives `roots` their values, and also each node on the way that is held from outside.
    ///
    /// After an error the nodes that are still pending can be evaluated again.
    pub fn evaluate(&mut self, roots: &[&Arc<Node>], request: Request<'_>) -> Result<()> {
        let mut pending = pending_nodes(roots).into_iter();
        while pending.len() > 0 {
            if request.cancel.is_some_and(CancelToken::is_cancelled) {
                return Err(Error::Cancelled);
            }
            let backends = self.scheduler.backends();
            let mut program = Program::new(pending.by_ref().take(NODES_PER_RUN), backends)?;
            if request.to_host && backends.len() > 1 {
                for (step, node) in program.steps.iter_mut().zip(&program.nodes) {
                    if roots.iter().any(|root| Arc::ptr_eq(root, node)) {
                        step.kept_on = step.kept_on.and(Some(backends.len() - 1));
                    }
                }
            }
            if !program.steps.is_empty() {
                self.run(program, request.cancel)?;
            }
        }
        Ok(())
    }

    /// Plans the graph of `roots` and gives it its memory, without running it.
    pub fn allocate(&mut self, roots: &[&Arc<Node>]) -> Result<GraphInfo> {
        let pending = pending_nodes(roots);
        if pending.len() > NODES_PER_RUN {
            let reason = format!("a graph of over {NODES_PER_RUN} ops is planned as it runs");
            return Err(Error::InvalidArgument(reason));
        }
        let Program { steps, nodes } =
            Program::new(pending.into_iter(), self.scheduler.backends())?;
        if !steps.is_empty() {
            self.plan = Some(self.load(steps, &nodes)?.0);
            if let Some(info) = self.describe() {
                return Ok(info);
            }
        }
        Err(Error::InvalidArgument("the tensors have nothing left to compute".into()))
    }

    /// For each write of the last plan, whether it was in place.
    #[cfg(test)]
    pub fn writes(&self) -> Vec<bool> {
        let steps = self.plan.iter().flat_map(|plan| &plan.steps);
        let writes = steps.filter(|step| matches!(step.op, super::Op::Scatter { .. }));
        writes.map(|step| step.in_place).collect()
    }

    pub fn describe(&self) -> Option<GraphInfo> {
        self.scheduler.describe()
    }

    fn load(&mut self, steps: Vec<Step>, nodes: &[Arc<Node>]) -> Result<(Plan, Vec<Storage>)> {
        self.plan = None;
        let (graph, wiring) = lower(&steps, &self.scheduler)?;
        let slots = storages(&wiring.slots, nodes)?;
        self.scheduler.load(graph, &slots)?;
        #[cfg(test)]
        (self.plans_made += 1);
        Ok((Plan { steps, wiring }, slots))
    }

    fn run(
        &mut self,
        Program { steps, nodes }: Program,
        cancel: Option<&CancelToken>,
    ) -> Result<()> {
        let (plan, slots) = match self.plan.take().filter(|plan| plan.steps == steps) {
            Some(plan) => {
                let slots = storages(&plan.wiring.slots, &nodes)?;
                (plan, slots)
            }
            None => self.load(steps, &nodes)?,
        };
        let plan = self.plan.insert(plan);
        if !self.scheduler.run(&slots, cancel)? {
            let steps = std::mem::take(&mut plan.steps);
            return self.run(Program { steps, nodes }, cancel);
        }
        let fetch = |&(step, output): &(usize, Output)| match output {
            Output::Slot(slot) => Ok(slots[slot].clone()),
            Output::Fetched { tensor, device } => {
                self.scheduler.fetch(tensor, nodes[step].dtype, &nodes[step].sizes, device)
            }
        };
        let values: Vec<Storage> = plan.wiring.outputs.iter().map(fetch).collect::<Result<_>>()?;
        (plan.wiring.outputs.iter().zip(values))
            .for_each(|(&(step, _), value)| nodes[step].resolve(value));
        Ok(())
    }
}

fn storages(slots: &[Slot], nodes: &[Arc<Node>]) -> Result<Vec<Storage>> {
    let storage = |slot: &Slot| match *slot {
        Slot::Stored { step } => Ok(nodes[step].value().expect("a stored step has a value")),
        Slot::Repacked { step, repacking } => {
            nodes[step].value().expect("a stored step has a value").repacked(repacking)
        }
        Slot::Fresh { bytes } => Storage::uninitialized(bytes),
    };
    slots.iter().map(storage).collect()
}
