//! Attention from ggml's own ops.

use super::{LARGEST_GRID, Lowering, Shared};
use crate::DType::{self, F16, F32, I32, Q8_0};
use crate::Result;
use crate::backend::{Arithmetic, Function, Handle};
use crate::graph::program::{Edge, Step};
use crate::graph::{Attention, Terms};
use crate::kernels;
use crate::layout::Layout;

/// With fewer queries, or a width that its vectors do not divide, ggml's flash kernel for the CPU
/// adds up F16 values in F16.
const ACCURATE_QUERIES: usize = 64;
const ACCURATE_WIDTH: usize = 64;
/// The widths that every GPU's flash kernel takes. A worker claims to take any, and then aborts.
const COMMON_WIDTHS: [usize; 6] = [64, 80, 96, 112, 128, 256];
/// The unequal widths of keys and values that Metal has a flash kernel for. It claims others too.
const UNEQUAL_WIDTHS: [[usize; 2]; 4] = [[96, 64], [192, 128], [320, 256], [576, 512]];

impl Lowering<'_> {
    pub(super) fn attention(&mut self, step: &Step, options: Attention) -> Result<Option<Handle>> {
        let (x, Attention { scale, soft_cap, alibi, .. }) = (&step.inputs, options);
        let Terms { mask, sinks, origins, bounds } = options.terms(x);
        let (keys, [batch, queries, heads, width]) =
            (x[1].layout.sizes[2], [0, 1, 2, 3].map(|dim| step.sizes[dim]));
        // A given mask may hold biases that F16, the type of the flash kernel's mask, would round.
        let dtype = self.steps[x[1].step].dtype;
        let suits_flash = dtype != F32 && mask.is_none() && alibi.is_none();
        let accurate_on_cpu = queries >= ACCURATE_QUERIES && width.is_multiple_of(ACCURATE_WIDTH);
        if self.on_cpu() && !(suits_flash && accurate_on_cpu && dtype == F16) {
            return Ok(None);
        }
        if !self.on_any_cpu() && batch.max(heads) > LARGEST_GRID {
            return Ok(None);
        }
        let sinks = sinks.map(|sinks| self.dense(sinks));
        let is_remote_cpu = self.graph.backend().is_remote_cpu();
        let key_width = x[1].layout.sizes[3];
        let has_kernel = match self.graph.backend().is_remote() {
            _ if self.on_any_cpu() => true,
            true => key_width == width && COMMON_WIDTHS.contains(&width),
            false => key_width == width || UNEQUAL_WIDTHS.contains(&[key_width, width]),
        };
        if suits_flash && has_kernel {
            let q = self.rows(&x[0]);
            let [k, v] = match dtype {
                F16 if is_remote_cpu && !accurate_on_cpu => {
                    [self.rows(&x[1]), self.widened(&x[2])?]
                }
                // A worker's GPU may convert them, in memory that ggml's RPC does not allow for.
                Q8_0 if self.graph.backend().is_remote() && !is_remote_cpu => [1, 2].map(|input| {
                    let floats = self.unquantized(&x[input]);
                    self.graph.copy(floats, F16)
                }),
                _ => [1, 2].map(|input| self.rows(&x[input])),
            };
            let visible = bounds.map(|bounds| self.bounds_mask(bounds, keys, F16));
            if let Some(mixed) =
                self.graph.flash_attention([q, k, v], visible, sinks, scale, soft_cap)
            {
                return Ok(Some(mixed));
            }
        }

        let visible = bounds.map(|bounds| self.bounds_mask(bounds, keys, F32));
        let mask = match (mask, visible) {
            (Some(mask), Some(visible)) => {
                let given = self.dense(&mask.unrepeated(1..2));
                Some(self.graph.arithmetic(Arithmetic::Add, given, visible))
            }
            (mask, _) => mask.map(|mask| self.dense(&mask.unrepeated(0..2))).or(visible),
        };
        let mask = match alibi.zip(origins) {
            Some((max_bias, origins)) => {
                let bias = self.alibi(max_bias, origins, [batch, heads, queries, keys])?;
                Some(mask.map_or(bias, |mask| self.graph.arithmetic(Arithmetic::Add, bias, mask)))
            }
            None => mask,
        };
        let q = self.matrices(&x[0]);
        let k = if dtype == Q8_0 { self.unquantized(&x[1]) } else { self.matrices(&x[1]) };
        let mut scores = self.graph.matmul(k, q);
        if let Some(cap) = soft_cap {
            scores = self.graph.function(Function::Scale(scale / cap), scores);
            scores = self.graph.function(Function::Tanh, scores);
        }
        let sinks = match sinks {
            Some(sinks) => sinks,
            // A term too small to matter, but which makes a fully masked row zeros and not NaN.
            None => self.try_share(Shared::Sinks(heads), |this| {
                this.graph.constant(F32, &[heads], &vec![f32::MIN; heads])
            })?,
        };
        let weights = self.graph.masked_softmax(scores, mask, soft_cap.unwrap_or(scale), sinks);
        let values = if dtype == Q8_0 {
            let floats = self.unquantized(&x[2]);
            self.dense_from(floats, &Layout::dense(&x[2].layout.sizes).transpose(2, 3))
        } else {
            self.dense(&x[2].with(x[2].layout.transpose(2, 3)))
        };
        let mixed = self.graph.matmul(values, weights);
        let by_query = Layout::dense(&[batch, heads, queries, width]).transpose(1, 2);
        Ok(Some(self.dense_from(mixed, &by_query)))
    }

    fn unquantized(&mut self, edge: &Edge) -> Handle {
        let rows = self.rows(edge);
        self.graph.copy(rows, F32)
    }

    /// The bias for scores of `sizes`.
    fn alibi(&mut self, max_bias: f32, origins: &Edge, sizes: [usize; 4]) -> Result<Handle> {
        let ([batch, heads, queries, keys], inputs) = (sizes, [self.input(origins)]);
        let distances = self.kernel(F32, &[batch, 1, queries, keys], &inputs, move |_, x, out| {
            kernels::distances(x[0], [queries, keys], bytemuck::cast_slice_mut(out));
            Ok(())
        });
        let distances = self.early_if_given(origins, distances);
        let slopes = kernels::alibi_slopes(max_bias, heads)?;
        let slopes = self.graph.constant(F32, &[heads, 1, 1], &slopes)?;
        let distances = self.graph.repeat(distances, &sizes);
        Ok(self.graph.arithmetic(Arithmetic::Mul, distances, slopes))
    }

    /// F16 values as F32. ggml's CPU kernels take rows many times faster than they cast, so each
    /// head's values are taken as one row.
    fn widened(&mut self, values: &Edge) -> Result<Handle> {
        let [batch, heads, keys, width] = [0, 1, 2, 3].map(|dim| values.layout.sizes[dim]);
        let Some(by_head) = values.layout.reshape(&[batch, heads, 1, keys * width]) else {
            let rows = self.rows(values);
            return Ok(self.graph.copy(rows, F32));
        };
        let (table, sizes) = (self.rows(&values.with(by_head)), [batch, heads, 1]);
        let first_rows = self.try_share(Shared::FirstRows(sizes), |this| {
            this.graph.constant(I32, &sizes, &vec![0i32; batch * heads])
        })?;
        let rows = self.graph.get_rows(table, first_rows);
        Ok(self.reshaped(rows, &values.layout.sizes))
    }

    /// The additive mask `[batch or 1, 1, queries, keys]` for ranges of keys.
    fn bounds_mask(&mut self, bounds: &Edge, keys: usize, dtype: DType) -> Handle {
        // CUDA's flash kernel reads a mask for each sequence, though it takes one for all.
        let broadcasts = dtype == F32 || self.on_any_cpu();
        let bounds = &if broadcasts { bounds.unrepeated(0..1) } else { bounds.clone() };
        self.share(Shared::Mask(bounds.clone(), keys, dtype), |this| {
            let inputs = [this.input(bounds)];
            let sizes = [inputs[0].1.sizes[0], 1, inputs[0].1.sizes[1], keys];
            let mask = this.kernel(dtype, &sizes, &inputs, move |_, x, out| {
                kernels::bounds_mask(x[0], keys, dtype, out);
                Ok(())
            });
            this.early_if_given(bounds, mask)
        })
    }
}
