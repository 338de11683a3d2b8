//! Turns a program into a ggml graph.
//!
//! Every op has a Rust kernel (`host`). Many also have a form in ggml's own ops (`native`), which
//! other devices use, and the CPU where it has no kernels of ours.

mod attention;
mod chain;
mod fused;
mod host;
mod label;
mod native;
mod operands;
mod recurrent;

use std::convert::Infallible;

use rustc_hash::FxHashMap;

use super::passes::fusion::{self, Role};
use super::passes::{early, gate, trim};
use super::program::{Edge, Step};
use super::{Op, Rotation};
use crate::backend::{Graph, Handle, Kernels, Repacking, Scheduler};
use crate::cpu::Isa;
use crate::{DType, Result};

/// CUDA's softmax and norms take no more than this in each of the two outer dimensions.
const LARGEST_GRID: usize = 65_535;

/// How a graph connects to the nodes of a program with the same steps.
pub(super) struct Wiring {
    /// What to bind to each slot of the graph.
    pub slots: Vec<Slot>,
    /// Where the value of each kept step is after a run.
    pub outputs: Vec<(usize, Output)>,
}

pub(super) enum Slot {
    Stored { step: usize },
    Repacked { step: usize, repacking: Repacking },
    Fresh { bytes: usize },
}

#[derive(Clone, Copy)]
pub(super) enum Output {
    Slot(usize),
    Fetched { tensor: Handle, device: usize },
}

/// Work that many steps need in the same form, such as every layer of a transformer.
#[derive(PartialEq)]
enum Shared {
    RopeTable(Edge, Rotation),
    RopeDivisors(Rotation),
    Indices(Edge, Option<usize>),
    Mask(Edge, usize, DType),
    Widened(usize),
    Sinks(usize),
    FirstRows([usize; 3]),
}

struct Lowering<'a> {
    steps: &'a [Step],
    graph: Graph,
    /// The dense tensor of each step so far.
    values: Vec<Option<Handle>>,
    shared: Vec<(Shared, Handle)>,
    /// By the step of the scan's state.
    scans: FxHashMap<usize, recurrent::Results>,
    slots: Vec<Slot>,
    isa: Isa,
    /// Whether the CPU prefers ggml's kernels to ours.
    plain_ggml: bool,
}

pub(super) fn lower(steps: &[Step], scheduler: &Scheduler) -> Result<(Graph, Wiring)> {
    let (steps, graph) = (&*trim::trim(steps), scheduler.new_graph());
    let kernels = scheduler.backends()[graph.cpu()].kernels();
    let (isa, plain_ggml) = (kernels.isa(), kernels == Kernels::Ggml);
    let values = vec![None; steps.len()];
    let mut lowering = Lowering {
        steps,
        graph,
        values,
        shared: Vec::new(),
        scans: FxHashMap::default(),
        slots: Vec::new(),
        isa,
        plain_ggml,
    };
    let mut outputs = Vec::new();
    for (at, step) in steps.iter().enumerate().filter(|(_, step)| step.op == Op::Stored) {
        lowering.slots.push(Slot::Stored { step: at });
        lowering.values[at] = Some(lowering.graph.input(step.dtype, &step.sizes, step.device));
    }
    let cpu = lowering.graph.cpu();
    let mut roles = match plain_ggml {
        true => steps.iter().map(|_| Role::Alone).collect(),
        false => fusion::roles(steps, cpu, isa),
    };
    gate::find(steps, |device| plain_ggml || device != cpu, &mut roles);
    let early = early::find(steps, cpu);
    for (at, step) in steps.iter().enumerate().filter(|(_, step)| step.op != Op::Stored) {
        lowering.graph.device = step.device;
        let role = &roles[at];
        lowering.values[at] = Some(match role {
            Role::Alone => lowering.compute(at)?,
            Role::Swallowed => continue,
            Role::Product(product) => lowering.product(step, product),
            Role::Conv(conv) => lowering.conv(step, *conv),
            Role::Chain(members) => lowering.chain(step, members),
            Role::CausalConv(conv, op) => lowering.host_causal_conv(conv, Some(*op)),
            Role::Gate(inputs) => lowering.gate(*inputs),
            Role::WeightedSum(sum) => lowering.weighted_sum(step, sum),
            Role::Norm(norm) => lowering.norm(step, *norm),
        });
        if early.contains(&at) {
            let value = lowering.value(at);
            lowering.graph.run_early(value);
        }
        if scheduler.timings.is_some() {
            lowering.graph.label(&label::label(steps, step, role));
        }
        if let Some(device) = step.kept_on {
            outputs.push((at, lowering.keep(at, device)));
        }
    }
    Ok((lowering.graph, Wiring { slots: lowering.slots, outputs }))
}

impl Lowering<'_> {
    fn compute(&mut self, at: usize) -> Result<Handle> {
        let step = &self.steps[at];
        match step.op {
            Op::ScanState(recurrence) => return self.scan_state(at, recurrence),
            Op::Scan(recurrence) => return self.scan(at, recurrence),
            _ => {}
        }
        // Products that our kernels can compute do not come here.
        let is_product =
            matches!(step.op, Op::MatMul | Op::ExpertMatMul) && step.dtype == DType::F32;
        if (is_product || self.plain_ggml || !self.on_cpu())
            && let Some(value) = self.native(step)?
        {
            return Ok(value);
        }
        self.host(step)
    }

    /// Results on the CPU are computed straight into their own storage. Others are copied out.
    fn keep(&mut self, step: usize, device: usize) -> Output {
        let tensor = self.value(step);
        // ggml's fusions would otherwise leave it unwritten.
        self.graph.keep(tensor);
        if let Some(slot) = self.graph.slot_of(tensor) {
            Output::Slot(slot)
        } else if self.graph.device_of(tensor) == self.graph.cpu() && device == self.graph.cpu() {
            self.slots.push(Slot::Fresh {
                bytes: self.steps[step].dtype.bytes(self.steps[step].numel()),
            });
            Output::Slot(self.graph.bind_to_slot(tensor))
        } else {
            Output::Fetched { tensor, device }
        }
    }

    fn on_cpu(&self) -> bool {
        self.graph.device == self.graph.cpu()
    }

    /// This machine's or a worker's, where ggml's kernels take any size and any offset.
    fn on_any_cpu(&self) -> bool {
        self.on_cpu() || self.graph.backend().is_remote_cpu()
    }

    /// Looks only at the latest entries: layers repeat closely, and the search stays linear.
    fn try_share<E>(
        &mut self,
        key: Shared,
        make: impl FnOnce(&mut Self) -> Result<Handle, E>,
    ) -> Result<Handle, E> {
        const RECENT: usize = 16;
        if let Some((_, tensor)) =
            self.shared.iter().rev().take(RECENT).find(|(other, _)| *other == key)
        {
            return Ok(*tensor);
        }
        let tensor = make(self)?;
        self.shared.push((key, tensor));
        Ok(tensor)
    }

    fn share(&mut self, key: Shared, make: impl FnOnce(&mut Self) -> Handle) -> Handle {
        let Ok(tensor) = self.try_share(key, |this| Ok::<_, Infallible>(make(this)));
        tensor
    }
}
