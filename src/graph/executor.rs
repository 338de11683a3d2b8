//! Evaluation: the only path from pending nodes to values.

use std::collections::VecDeque;
use std::sync::Arc;

use super::lower::{Output, Slot, Wiring, lower};
use super::program::{Program, pending_nodes};
use super::recycle::{Dying, replaceable};
use super::{Node, Op};
use crate::backend::{CancelToken, GraphId, GraphInfo, ResultPool, Scheduler, Storage, Timings};
use crate::{Error, Result};

/// Longer graphs run in pieces, since ggml's scheduler reserves about 20 kB for each node.
const NODES_PER_RUN: usize = 1 << 13;
const NODES_PER_SHORT_RUN: usize = 1 << 10;

pub(crate) struct Executor {
    scheduler: Scheduler,
    /// One for each graph that the scheduler has loaded. The most recently used comes first.
    plans: Vec<Plan>,
    results: ResultPool,
    /// The profiles that are being taken.
    profiles: usize,
    #[cfg(test)]
    pub plans_made: usize,
}

struct Plan {
    graph: GraphId,
    /// The steps that are not stored values.
    ops: usize,
    /// It has nodes only during a run.
    program: Program,
    wiring: Wiring,
    replaceable: Vec<usize>,
    /// By slot, host memory that loading or the last run has left for this one's results.
    spare: Vec<(usize, Storage)>,
}

/// The nodes of a program that must run in smaller pieces, for the sake of a device's allocator.
struct Crowded(Vec<Arc<Node>>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Request<'a> {
    pub cancel: Option<&'a CancelToken>,
    /// Whether the last root is about to be read, and so belongs in host memory.
    pub to_host: bool,
    /// Whether it is to free memory, and so must neither make large plans nor keep any.
    pub in_short_runs: bool,
}

impl Executor {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            plans: Vec::new(),
            results: ResultPool::default(),
            profiles: 0,
            #[cfg(test)]
            plans_made: 0,
        }
    }

    /// Times every op until the matching [`stop_timing`](Self::stop_timing). Gives the times so far.
    pub fn start_timing(&mut self) -> Timings {
        // Only a graph that is lowered from now on has labels.
        self.scheduler.unload_graphs();
        self.plans.clear();
        self.profiles += 1;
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
        let mut most = if request.in_short_runs { NODES_PER_SHORT_RUN } else { NODES_PER_RUN };
        let mut pending = VecDeque::from(pending_nodes(roots));
        while !pending.is_empty() {
            if request.cancel.is_some_and(CancelToken::is_cancelled) {
                return Err(Error::Cancelled);
            }
            let count = most.min(pending.len());
            let mut nodes = pending.drain(..count).collect();
            let to_host = &roots[roots.len().saturating_sub(request.to_host.into())..];
            if !self.refill(&mut nodes, to_host) {
                let program = Program::new(nodes, self.scheduler.backends(), to_host)?;
                if program.steps.is_empty() {
                    continue;
                }
                if let Some(Crowded(nodes)) = self.adopt(program)? {
                    nodes.into_iter().rev().for_each(|node| pending.push_front(node));
                    most = half_of(count)?;
                    continue;
                }
            }
            self.run(request.cancel)?;
            if request.in_short_runs {
                self.scheduler.unload_graph(self.plans.remove(0).graph);
            }
        }
        Ok(())
    }

    /// Plans the graph of `roots` and gives it its memory, without running it.
    pub fn allocate(&mut self, roots: &[&Arc<Node>]) -> Result<GraphInfo> {
        let mut pending = pending_nodes(roots);
        if pending.len() > NODES_PER_RUN {
            let reason = format!("a graph of over {NODES_PER_RUN} ops is planned as it runs");
            return Err(Error::InvalidArgument(reason));
        }
        let nothing = || Error::InvalidArgument("the tensors have nothing left to compute".into());
        loop {
            let program = Program::new(pending, self.scheduler.backends(), &[])?;
            if program.steps.is_empty() {
                return Err(nothing());
            }
            let Some(Crowded(nodes)) = self.adopt(program)? else { break };
            pending = nodes;
            pending.truncate(half_of(pending.len())?);
        }
        let plan = &mut self.plans[0];
        (plan.program.nodes, plan.spare) = Default::default();
        self.scheduler.reserve(plan.graph);
        self.describe().ok_or_else(nothing)
    }

    /// For each write of the last plan, whether it was in place.
    #[cfg(test)]
    pub fn writes(&self) -> Vec<bool> {
        let steps = self.plans.iter().take(1).flat_map(|plan| &plan.program.steps);
        let writes = steps.filter(|step| matches!(step.op, Op::Scatter { .. }));
        writes.map(|step| step.in_place).collect()
    }

    pub fn describe(&self) -> Option<GraphInfo> {
        self.scheduler.describe()
    }

    /// Hands `nodes` to a plan that computes them, if there is one, and puts that first.
    fn refill(&mut self, nodes: &mut Vec<Arc<Node>>, to_host: &[&Arc<Node>]) -> bool {
        let backends = self.scheduler.backends();
        let takes_them = |plan: &mut Plan| {
            plan.ops == nodes.len() && plan.program.refill(nodes, backends, to_host)
        };
        let found = self.plans.iter_mut().position(takes_them);
        found.inspect(|&at| self.plans[..=at].rotate_right(1)).is_some()
    }

    /// New zeros keep a program from being refilled, though its steps may still be a plan's.
    fn adopt(&mut self, program: Program) -> Result<Option<Crowded>> {
        let Some(at) = self.plans.iter().position(|plan| plan.program.steps == program.steps)
        else {
            return self.load(program);
        };
        self.plans[..=at].rotate_right(1);
        self.plans[0].program.nodes = program.nodes;
        Ok(None)
    }

    /// Makes a plan for `program`, and puts it first.
    fn load(&mut self, program: Program) -> Result<Option<Crowded>> {
        self.scheduler.make_room(program.steps.len());
        self.forget_unloaded();
        let mut loaded = self.lower_and_load(&program);
        // What is kept to save time must not be the reason for a failure.
        if matches!(loaded, Err(Error::OutOfMemory { .. })) && self.scheduler.free_graphs() {
            self.plans.clear();
            loaded = self.lower_and_load(&program);
        }
        self.forget_unloaded();
        let Some((graph, wiring, slots)) = loaded? else {
            let mut nodes = program.nodes;
            nodes.retain(|node| node.is_pending());
            return Ok(Some(Crowded(nodes)));
        };
        #[cfg(test)]
        (self.plans_made += 1);
        let is_fresh = |(slot, _): &(usize, _)| matches!(wiring.slots[*slot], Slot::Fresh { .. });
        let spare = slots.into_iter().enumerate().filter(is_fresh).collect();
        let ops = program.steps.iter().filter(|step| step.op != Op::Stored).count();
        let replaceable = replaceable(&program.steps);
        self.plans.insert(0, Plan { graph, ops, program, wiring, replaceable, spare });
        Ok(None)
    }

    fn forget_unloaded(&mut self) {
        self.plans.retain(|plan| self.scheduler.is_loaded(plan.graph));
    }

    /// Also gives the storage of each slot. It gives `None` if a device would be crowded.
    fn lower_and_load(
        &mut self,
        program: &Program,
    ) -> Result<Option<(GraphId, Wiring, Vec<Storage>)>> {
        let (graph, wiring) = lower(&program.steps, &self.scheduler)?;
        let slots = storages(&wiring.slots, &program.nodes, Vec::new(), &self.results)?;
        Ok(self.scheduler.load(graph, &slots)?.map(|graph| (graph, wiring, slots)))
    }

    /// Runs the first plan on its nodes, and lets go of them.
    fn run(&mut self, cancel: Option<&CancelToken>) -> Result<()> {
        let [plan, others @ ..] = &mut self.plans[..] else { unreachable!("no plan is loaded") };
        let nodes = std::mem::take(&mut plan.program.nodes);
        let mut dying = Dying::among(&plan.replaceable, &plan.program.steps, &nodes);
        let spare = std::mem::take(&mut plan.spare);
        let slots = storages(&plan.wiring.slots, &nodes, spare, &self.results)?;
        self.results.end_run();
        if !self.scheduler.run(plan.graph, &slots, cancel)? {
            drop(slots);
            let steps = self.plans.remove(0).program.steps;
            self.load(Program { steps, nodes })?;
            return self.run(cancel);
        }
        // A model's weights have pushed all this out of the cache, and counting references would
        // wait for one line after another.
        nodes.iter().for_each(|node| node.prefetch());
        slots.iter().for_each(Storage::prefetch);
        let room = |&(step, output): &(usize, Output)| match output {
            Output::Slot(slot) => {
                if matches!(nodes[step].op, Op::ScanState(_)) {
                    let old = dying.take_like(step, self.scheduler.backends().len() - 1);
                    plan.spare.extend(old.map(|old| (slot, old)));
                }
                Ok(slots[slot].clone())
            }
            Output::Fetched { device, .. } => match dying.take_like(step, device) {
                Some(old) => Ok(old),
                None => self.scheduler.room_for(nodes[step].dtype, &nodes[step].sizes, device),
            },
        };
        // Nothing is overwritten until nothing can fail, so that a failed run can be repeated.
        let values: Result<Vec<Storage>> = plan.wiring.outputs.iter().map(room).collect();
        let values = values.inspect_err(|_| plan.spare.clear())?;
        // States can be large, so only one plan keeps memory for them.
        if !plan.spare.is_empty() {
            others.iter_mut().for_each(|other| other.spare.clear());
        }
        for (&(_, output), value) in plan.wiring.outputs.iter().zip(&values) {
            if let Output::Fetched { tensor, .. } = output {
                self.scheduler.fetch(tensor, value);
            }
        }
        (plan.wiring.outputs.iter().zip(values))
            .for_each(|(&(step, _), value)| nodes[step].resolve(value));
        Ok(())
    }
}

fn half_of(nodes: usize) -> Result<usize> {
    let reason = "an op holds more values at once than ggml's allocator can";
    Some(nodes / 2).filter(|&half| half > 0).ok_or_else(|| Error::Unsupported(reason.into()))
}

fn storages(
    slots: &[Slot],
    nodes: &[Arc<Node>],
    spare: Vec<(usize, Storage)>,
    results: &ResultPool,
) -> Result<Vec<Storage>> {
    let mut spare = spare.into_iter().peekable();
    let storage = |(number, slot): (usize, &Slot)| match *slot {
        Slot::Stored { step } => Ok(nodes[step].value().expect("a stored step has a value")),
        Slot::Repacked { step, repacking } => {
            nodes[step].value().expect("a stored step has a value").repacked(repacking)
        }
        Slot::Fresh { bytes } => match spare.next_if(|(slot, _)| *slot == number) {
            Some((_, old)) if old.is_exclusive() => Ok(old),
            _ => results.take(bytes),
        },
    };
    slots.iter().enumerate().map(storage).collect()
}
