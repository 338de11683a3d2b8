//! Steps as Rust kernels on the CPU.

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;

use super::{Lowering, Shared};
use crate::backend::{Handle, Kernel};
use crate::graph::passes::conv::Conv;
use crate::graph::program::{Edge, Step};
use crate::graph::{Attention, MAX_INPUTS, Op, Rotation, Terms};
use crate::kernels::{self, Alibi, AttentionArgs, Cpu, Known, ScanArgs, View};
use crate::layout::Layout;
use crate::{DType, Error, Result};

/// A dense tensor and the view of it that a kernel is shown.
pub(super) type Input = (Handle, Layout);

pub(super) trait Body:
    Fn(Cpu<'_>, &[View<'_>], &mut [u8]) -> Result<()> + Send + Sync + 'static
{
}

impl<F: Fn(Cpu<'_>, &[View<'_>], &mut [u8]) -> Result<()> + Send + Sync + 'static> Body for F {}

impl Lowering<'_> {
    pub(super) fn host(&mut self, step: &Step) -> Result<Handle> {
        let mut inputs: Vec<Input> = step.inputs.iter().map(|edge| self.input(edge)).collect();
        match &step.op {
            &Op::Scatter { dim, add } => return Ok(self.host_scatter(step, dim, add, &inputs)),
            Op::Convolve(_) => return Ok(self.conv(step, Conv::alone(step))),
            Op::FilterGradient(convolution) => {
                let (convolution, sizes) = (convolution.clone(), step.sizes.clone());
                return Ok(self.kernel(step.dtype, &step.sizes, &inputs, move |cpu, x, out| {
                    kernels::filter_gradient(
                        cpu,
                        &convolution,
                        [x[0], x[1]],
                        &sizes,
                        cast_slice_mut(out),
                    )
                }));
            }
            Op::CausalConv { .. } => return Ok(self.host_causal_conv(step, None)),
            // The others are there only for their gradients.
            Op::Copy => inputs.truncate(1),
            Op::Rope(rotation) => inputs[1] = self.rope_table(&step.inputs[1], rotation),
            _ => {}
        }
        let (op, dtype, last) =
            (step.op.clone(), step.dtype, step.sizes.last().copied().unwrap_or(1));
        Ok(self.kernel(dtype, &step.sizes, &inputs, move |cpu, x, out| {
            run(cpu, &op, dtype, last, x, out)
        }))
    }

    pub(super) fn input(&mut self, edge: &Edge) -> Input {
        (self.value(edge.step), edge.layout.clone())
    }

    /// A node that `body` computes from views of `inputs`.
    pub(super) fn kernel(
        &mut self,
        dtype: DType,
        sizes: &[usize],
        inputs: &[Input],
        body: impl Fn(Cpu<'_>, &[View<'_>], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Handle {
        let (sources, kernel) = self.with_views(inputs, Box::new(body));
        self.graph.custom(dtype, sizes, &sources, kernel)
    }

    pub(super) fn with_views(
        &self,
        inputs: &[Input],
        body: Box<dyn Body>,
    ) -> (Vec<Handle>, Kernel) {
        let isa = self.isa;
        let forms: Vec<_> =
            inputs.iter().map(|(base, layout)| (self.graph.dtype(*base), layout.clone())).collect();
        let kernel: Kernel = Box::new(move |workers, sources, out| {
            let views: SmallVec<[View<'_>; MAX_INPUTS]> = (sources.iter().zip(&forms))
                .map(|(data, (dtype, layout))| View { data, dtype: *dtype, layout })
                .collect();
            body(Cpu { isa, workers }, &views, out)
        });
        (inputs.iter().map(|(base, _)| *base).collect(), kernel)
    }

    pub(super) fn host_copy(&mut self, base: Handle, layout: Layout, dtype: DType) -> Handle {
        let sizes = layout.sizes.clone();
        self.kernel(dtype, &sizes, &[(base, layout)], move |cpu, x, out| {
            kernels::copy(cpu, x[0], dtype, out)
        })
    }

    fn host_scatter(&mut self, step: &Step, dim: usize, add: bool, inputs: &[Input]) -> Handle {
        let (mut target, layout) = inputs[0].clone();
        if !step.in_place || self.graph.device_of(target) != self.graph.cpu() {
            let is_in_order = layout.is_contiguous();
            target = self.host_copy(target, layout, step.dtype);
            if is_in_order {
                self.graph.mark_as_duplicate(target);
            }
        }
        let (dtype, sizes) = (step.dtype, step.sizes.clone());
        let (sources, kernel) = self.with_views(
            &inputs[1..],
            Box::new(move |cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]| {
                kernels::scatter(cpu, [x[0], x[1]], dim, add, (dtype, &sizes), out)
            }),
        );
        self.graph.custom_in_place(target, &sources, kernel)
    }

    fn rope_table(&mut self, positions: &Edge, rotation: &Rotation) -> Input {
        let sizes = [positions.layout.numel(), 2 * rotation.frequencies.len()];
        let table = self.share(Shared::RopeTable(positions.clone(), rotation.clone()), |this| {
            let (inputs, Rotation { frequencies, magnitude, .. }) =
                ([this.input(positions)], rotation.clone());
            this.kernel(DType::F32, &sizes, &inputs, move |cpu, x, out| {
                kernels::rope_table(cpu, x[0], &frequencies, magnitude, cast_slice_mut(out));
                Ok(())
            })
        });
        (table, Layout::dense(&sizes))
    }
}

/// Computes `op` into `out`, whose type is `dtype` and whose last size is `last`.
fn run(
    cpu: Cpu<'_>,
    op: &Op,
    dtype: DType,
    last: usize,
    x: &[View<'_>],
    out: &mut [u8],
) -> Result<()> {
    match *op {
        Op::Arange => kernels::arange(dtype, [x[0].dense()[0], x[0].dense()[1]], out),
        Op::Random { normal } => kernels::random(cpu, x[0].dense()[0], normal, cast_slice_mut(out)),
        Op::Copy => kernels::copy(cpu, x[0], dtype, out)?,
        Op::Unview(ref target) => kernels::unview(cpu, x[0], target, cast_slice_mut(out)),
        Op::Unary(op) => kernels::unary(cpu, op, x[0], out),
        Op::Binary(op) => kernels::binary(cpu, op, [x[0], x[1]], out)?,
        Op::Compare(op) => kernels::compare(cpu, op, [x[0], x[1]], out),
        Op::Where => kernels::select(cpu, [x[0], x[1], x[2]], out),
        Op::Reduce(op) => kernels::reduce(cpu, op, x[0], out),
        Op::Custom(ref custom) => custom.run(cpu, x, out)?,
        Op::CumSum => kernels::cumsum(cpu, x[0], out),
        Op::Pool(pooling, ref windows) => kernels::pool(cpu, pooling, **windows, x[0], out),
        Op::Resample { adjoint } => {
            kernels::resample(cpu, [x[0], x[1], x[2]], adjoint, cast_slice_mut(out))
        }
        Op::Softmax { log } => kernels::softmax(cpu, x[0], log, cast_slice_mut(out)),
        Op::Normalize { centered, eps } => {
            kernels::normalize(cpu, x[0], centered, eps, None, cast_slice_mut(out))
        }
        Op::ArgSort { descending } => {
            kernels::argsort(cpu, x[0], descending, last, cast_slice_mut(out))?
        }
        Op::Gather { dim } => kernels::gather(cpu, [x[0], x[1]], dim, dtype, out)?,
        Op::Concat { dim } => kernels::concat(cpu, x, dim, out),
        Op::MatMul if dtype == DType::I64 => {
            kernels::integer_matmul(cpu, [x[0], x[1]], cast_slice_mut(out))
        }
        Op::MatMul | Op::ExpertMatMul => {
            return Err(Error::Unsupported(
                "ggml cannot multiply matrices of over 2^31 elements".into(),
            ));
        }
        Op::Rope(Rotation { ref frequencies, halves, .. }) => {
            kernels::rope(cpu, x[0], x[1].dense(), frequencies.len(), halves, cast_slice_mut(out));
        }
        Op::Attention(options @ Attention { scale, soft_cap, .. }) => {
            let Terms { mask, sinks, origins, bounds } = options.terms(x);
            let slopes = options
                .alibi
                .map(|most| kernels::alibi_slopes(most, x[0].layout.sizes[1]))
                .transpose()?;
            let args = AttentionArgs {
                q: x[0],
                k: x[1],
                v: x[2],
                mask: mask.copied(),
                sinks: sinks.map(View::dense),
                alibi: slopes
                    .as_ref()
                    .zip(origins)
                    .map(|(slopes, &origins)| Alibi { slopes, origins }),
                bounds: bounds.copied(),
                scale,
                soft_cap,
            };
            kernels::attention(cpu, &args, cast_slice_mut(out))?;
        }
        Op::ScanGradients { recurrence, of_state } => {
            let known = if of_state { Known::LastState(x[6]) } else { Known::Results(x[6]) };
            kernels::scan_gradients(
                cpu,
                &ScanArgs::new(recurrence, x),
                known,
                cast_slice_mut(out),
            )?;
        }
        Op::Rnn(recurrent) => kernels::rnn(cpu, recurrent, x, cast_slice_mut(out))?,
        Op::RnnGradients(recurrent) => {
            kernels::rnn_gradients(cpu, recurrent, x, cast_slice_mut(out))?
        }
        Op::Stored
        | Op::Zeros
        | Op::Scatter { .. }
        | Op::Convolve(_)
        | Op::FilterGradient(_)
        | Op::CausalConv { .. }
        | Op::ScanState(_)
        | Op::Scan(_) => {
            unreachable!("{op:?} is lowered elsewhere")
        }
    }
    Ok(())
}
