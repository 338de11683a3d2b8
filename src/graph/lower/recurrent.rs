//! Scans, and the causal convolution.

use std::sync::{Arc, Mutex};

use bytemuck::cast_slice_mut;

use super::Lowering;
use super::host::Input;
use crate::DType::{F32, I32};
use crate::backend::{Arithmetic, Function, Graph, Handle, lock};
use crate::graph::program::{Edge, Step};
use crate::graph::{Op, Recurrence, Unary};
use crate::kernels::{self, ScanArgs};
use crate::layout::Layout;
use crate::{Error, Result};

// The sizes that every GPU's kernels take. A worker claims to take any, as does CUDA for the first
// two, and then they abort.
const CONV_KERNELS: [usize; 3] = [3, 4, 5];
const DELTA_WIDTHS: [usize; 3] = [32, 64, 128];
const SELECTIVE_WIDTHS: [usize; 2] = [128, 256];
const CONV_CHANNELS: usize = 128;
const SELECTIVE_ROWS: usize = 16;

/// Results are passed aside while they are at most this share of the state, as in decoding.
const FEW_RESULTS: usize = 8;

/// Where the kernel that computed a scan's state has left its results.
#[derive(Clone)]
pub(super) enum Results {
    /// At the start of a tensor, before the state.
    Packed(Handle),
    /// Outside the graph. A node has one tensor, and so the state need not be copied out of it.
    Aside(Arc<Mutex<Vec<f32>>>),
}

impl Lowering<'_> {
    /// The value of [`Op::ScanState`], whose step is `at`.
    pub(super) fn scan_state(&mut self, at: usize, recurrence: Recurrence) -> Result<Handle> {
        let step = &self.steps[at];
        let (x, results) = (&step.inputs[..], step.inputs[2].layout.numel());
        let both = match self.native_scan(recurrence, x)? {
            Some(both) => both,
            None if results * FEW_RESULTS > step.numel() => self.host_scan(recurrence, x),
            None => {
                let inputs: Vec<Input> = x.iter().map(|edge| self.input(edge)).collect();
                let aside = bytemuck::try_zeroed_vec(results);
                let aside = aside.map_err(|()| Error::out_of_host_memory(4 * results))?;
                let aside = Arc::new(Mutex::new(aside));
                self.scans.insert(at, Results::Aside(aside.clone()));
                return Ok(self.kernel(F32, &step.sizes, &inputs, move |cpu, x, state| {
                    let args = ScanArgs::new(recurrence, x);
                    kernels::scan(cpu, &args, &mut lock(&aside), cast_slice_mut(state))
                }));
            }
        };
        self.scans.insert(at, Results::Packed(both));
        Ok(self.own_copy(both, Layout { offset: results, ..Layout::dense(&step.sizes) }))
    }

    /// The value of [`Op::Scan`], whose step is `at`.
    pub(super) fn scan(&mut self, at: usize, recurrence: Recurrence) -> Result<Handle> {
        let step = &self.steps[at];
        let (x, after) = (&step.inputs[..6], &step.inputs[6]);
        let both = match self.scans.get(&after.step).cloned() {
            Some(Results::Packed(both)) => both,
            Some(Results::Aside(aside)) => {
                let inputs = [self.input(after)];
                return Ok(self.kernel(F32, &step.sizes, &inputs, move |_, _, out| {
                    cast_slice_mut(out).copy_from_slice(&lock(&aside));
                    Ok(())
                }));
            }
            // The state was evaluated on its own.
            None => match self.native_scan(recurrence, x)? {
                Some(both) => both,
                None => self.host_scan(recurrence, x),
            },
        };
        let is_overwritten = |later: &Step| later.in_place && later.inputs[0].step == at;
        let y = Layout::dense(&step.sizes);
        Ok(match step.kept_on.is_some() || self.steps[at..].iter().any(is_overwritten) {
            true => self.own_copy(both, y),
            false => self.dense_from(both, &y),
        })
    }

    fn own_copy(&mut self, base: Handle, part: Layout) -> Handle {
        if self.graph.device_of(base) == self.graph.cpu() && self.on_cpu() {
            return self.host_copy(base, part, F32);
        }
        let part = self.graph.view(base, &part).expect("the part is dense");
        self.graph.copy(part, F32)
    }

    /// The result and then the state.
    fn host_scan(&mut self, recurrence: Recurrence, x: &[Edge]) -> Handle {
        let inputs: Vec<Input> = x.iter().map(|edge| self.input(edge)).collect();
        let results = x[2].layout.numel();
        self.kernel(F32, &[results + x[5].layout.numel()], &inputs, move |cpu, x, out| {
            let (y, state) = cast_slice_mut(out).split_at_mut(results);
            kernels::scan(cpu, &ScanArgs::new(recurrence, x), y, state)
        })
    }

    /// The result and then the state, unless ggml is not wanted or cannot compute them here.
    fn native_scan(&mut self, recurrence: Recurrence, x: &[Edge]) -> Result<Option<Handle>> {
        let [batch, tokens, heads, value_dim] = [0, 1, 2, 3].map(|dim| x[2].layout.sizes[dim]);
        let [groups, key_dim] = [2, 3].map(|dim| x[1].layout.sizes[dim]);
        // CUDA counts bytes in `int`.
        let is_huge = |edge: &Edge| edge.layout.numel() > i32::MAX as usize / size_of::<f32>();
        if self.on_cpu() && !self.plain_ggml || x.iter().any(is_huge) {
            return Ok(None);
        }
        Ok(match recurrence {
            Recurrence::GatedDelta
                if key_dim == value_dim
                    && (self.on_any_cpu() || DELTA_WIDTHS.contains(&key_dim)) =>
            {
                // ggml's heads take the key heads in turn, and not in groups.
                let [q, k] = [0, 1].map(|input| {
                    let repeats = if groups == 1 { 1 } else { heads / groups };
                    let repeated = self.dense(&x[input].with(x[input].layout.insert(3, repeats)));
                    self.reshaped(repeated, &[batch, tokens, groups * repeats, key_dim])
                });
                let [decay, beta] =
                    [3, 4].map(|input| self.dense(&x[input].with(x[input].layout.insert(3, 1))));
                let (v, state) = (self.rows(&x[2]), self.dense(&x[5]));
                self.graph.gated_delta_net([q, k, v], [decay, beta], state)
            }
            Recurrence::Selective
                if self.on_any_cpu()
                    || SELECTIVE_WIDTHS.contains(&key_dim)
                        && value_dim.is_multiple_of(SELECTIVE_ROWS) =>
            {
                let [c, b, values, dt, state] = [0, 1, 2, 4, 5].map(|input| self.dense(&x[input]));
                let a = self.dense(&x[3].with(x[3].layout.select(0, 0).select(0, 0).insert(1, 1)));
                let sequences = Vec::from_iter(0..batch as i32);
                let sequences = self.graph.constant(I32, &[batch], &sequences)?;
                self.graph.ssm_scan(state, values, [dt, a], [b, c], sequences)
            }
            _ if tokens == 1 && !self.on_cpu() => Some(self.scan_of_one_token(recurrence, x)),
            _ => None,
        })
    }

    /// A decoding step of any sizes from plain ops, so that the state never leaves its device.
    fn scan_of_one_token(&mut self, recurrence: Recurrence, x: &[Edge]) -> Handle {
        let sizes = &x[5].layout.sizes;
        let [batch, heads, value_dim, key_dim] = [0, 1, 2, 3].map(|dim| sizes[dim]);
        let mut take = |input: usize, layout: Layout, rows, columns| {
            let dense = self.dense(&x[input].with(layout));
            self.reshaped(dense, &[batch, heads, rows, columns])
        };
        let repeats = heads / x[1].layout.sizes[2];
        let [q, k] = [0, 1].map(|at| take(at, x[at].layout.insert(3, repeats), 1, key_dim));
        let [v, decay, rate] = [(2, value_dim), (3, 1), (4, 1)]
            .map(|(at, rows)| take(at, x[at].layout.clone(), rows, 1));
        let (before, graph) = (self.dense(&x[5]), &mut self.graph);
        let read = |graph: &mut Graph, state, key| {
            let terms = graph.arithmetic(Arithmetic::Mul, state, key);
            graph.function(Function::Sum, terms)
        };

        let is_delta = recurrence == Recurrence::GatedDelta;
        let rate = if is_delta { rate } else { graph.function(Function::Softplus, rate) };
        let decay = if is_delta { decay } else { graph.arithmetic(Arithmetic::Mul, decay, rate) };
        let decay = graph.function(Function::Exp, decay);
        let decayed = graph.arithmetic(Arithmetic::Mul, before, decay);
        let known = is_delta.then(|| read(graph, decayed, k));
        let written = known.map_or(v, |known| graph.arithmetic(Arithmetic::Sub, v, known));
        let written = graph.arithmetic(Arithmetic::Mul, written, rate);
        let written = graph.repeat(written, sizes);
        let update = graph.arithmetic(Arithmetic::Mul, written, k);
        let after = graph.arithmetic(Arithmetic::Add, decayed, update);
        let mut y = read(graph, after, q);
        if is_delta {
            y = graph.function(Function::Scale((key_dim as f32).sqrt().recip()), y);
        }
        let y = self.reshaped(y, &[x[2].layout.numel()]);
        let after = self.reshaped(after, &[x[5].layout.numel()]);
        self.graph.concat(y, after, 0)
    }

    /// The convolution `step` on the CPU, and then `activation`.
    pub(super) fn host_causal_conv(&mut self, step: &Step, activation: Option<Unary>) -> Handle {
        let inputs: Vec<Input> = step.inputs.iter().map(|edge| self.input(edge)).collect();
        let biased = step.op == Op::CausalConv { biased: true };
        let activation = activation.and_then(kernels::matmul::activation);
        self.kernel(F32, &step.sizes, &inputs, move |cpu, x, out| {
            let (weight, bias) = (x[1].dense(), biased.then(|| x[3].dense()));
            kernels::causal_conv(cpu, [x[0], x[2]], weight, bias, activation, cast_slice_mut(out));
            Ok(())
        })
    }

    pub(super) fn causal_conv(&mut self, step: &Step) -> Handle {
        let (x, weight, past) = (&step.inputs[0], &step.inputs[1], &step.inputs[2]);
        let (tokens, channels, kernel) = (step.sizes[1], step.sizes[2], weight.layout.sizes[1]);
        let is_common = CONV_KERNELS.contains(&kernel) && channels.is_multiple_of(CONV_CHANNELS);
        let y = if is_common || self.on_any_cpu() {
            let [past, x] = [past, x].map(|x| self.dense(&x.with(x.layout.transpose(1, 2))));
            let (joined, weight) = (self.graph.concat(past, x, 0), self.dense(weight));
            self.graph.ssm_conv(joined, weight)
        } else {
            let [past, x] = [past, x].map(|x| self.rows(x));
            let joined = self.graph.concat(past, x, 1);
            let all = Layout::dense(&[step.sizes[0], kernel - 1 + tokens, channels]);
            let terms = Vec::from_iter((0..kernel).map(|tap| {
                let x = self.rows_from(joined, &all.slice(1, tap, tokens, 1));
                let tap = self.dense(&weight.with(weight.layout.select(1, tap)));
                self.graph.arithmetic(Arithmetic::Mul, x, tap)
            }));
            let add = |sum, term| self.graph.arithmetic(Arithmetic::Add, sum, term);
            terms.into_iter().reduce(add).expect("a kernel has taps")
        };
        if step.op == (Op::CausalConv { biased: false }) {
            return y;
        }
        let bias = self.dense(&step.inputs[3]);
        self.graph.arithmetic(Arithmetic::Add, y, bias)
    }
}
