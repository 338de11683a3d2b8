//! The inputs of a step in the forms that ggml's ops need.

use bytemuck::cast_slice_mut;

use super::{Lowering, Shared};
use crate::DType;
use crate::backend::{Graph, Handle};
use crate::graph::Op;
use crate::graph::program::Edge;
use crate::kernels;
use crate::layout::Layout;

/// Some GPU kernels abort on a view that does not start at a multiple of this many bytes.
const DEVICE_ALIGNMENT: usize = 256;

impl Lowering<'_> {
    /// The dense tensor of a step.
    pub(super) fn value(&mut self, step: usize) -> Handle {
        let tensor = self.values[step].expect("steps come after their inputs");
        let (dtype, sizes) = (self.steps[step].dtype, &self.steps[step].sizes);
        if self.graph.dtype(tensor) == dtype {
            return tensor;
        }
        // ggml sorts into I32, which stays as it is for the ops that take indices.
        self.share(Shared::Widened(step), |this| {
            this.host_copy(tensor, Layout::dense(sizes), dtype)
        })
    }

    pub(super) fn dense(&mut self, edge: &Edge) -> Handle {
        let base = self.value(edge.step);
        self.dense_from(base, &edge.layout)
    }

    /// The elements with contiguous rows: a view if that is possible.
    pub(super) fn rows(&mut self, edge: &Edge) -> Handle {
        let base = self.value(edge.step);
        self.rows_from(base, &edge.layout)
    }

    /// Like [`rows`](Self::rows), for a product. Vulkan rounds F32 matrices with gaps to F16.
    pub(super) fn matrices(&mut self, edge: &Edge) -> Handle {
        let rows = self.rows(edge);
        let would_round = self.graph.dtype(rows) == DType::F32 && self.graph.has_gaps(rows);
        if would_round && !self.on_cpu() { self.graph.copy(rows, DType::F32) } else { rows }
    }

    pub(super) fn rows_from(&mut self, base: Handle, layout: &Layout) -> Handle {
        let viewable = layout.has_contiguous_rows() && self.is_aligned(base, layout);
        let view = if viewable { self.graph.view(base, layout) } else { None };
        view.unwrap_or_else(|| self.dense_from(base, layout))
    }

    /// The elements without gaps, with any dimensions past the fourth folded into it.
    pub(super) fn dense_from(&mut self, base: Handle, layout: &Layout) -> Handle {
        let dtype = self.graph.dtype(base);
        let folded = layout.rank().checked_sub(4).and_then(|extra| {
            let outer = layout.sizes[..=extra].iter().product();
            layout.reshape(&[&[outer], &layout.sizes[extra + 1..]].concat())
        });
        let layout = folded.as_ref().unwrap_or(layout);
        let distinct = layout.without_repeats();
        let needs_copy = !distinct.is_contiguous() || !self.is_aligned(base, layout);
        let needs_repeat = distinct.sizes != layout.sizes;
        let possible = Graph::can_copy(dtype, dtype) || !needs_copy && !needs_repeat;
        let Some(mut tensor) = possible.then(|| self.graph.view(base, &distinct)).flatten() else {
            return self.host_copy(base, layout.clone(), dtype);
        };
        if needs_copy {
            tensor = self.graph.copy(tensor, dtype);
        }
        if needs_repeat { self.graph.repeat(tensor, &layout.sizes) } else { tensor }
    }

    /// Another shape for the dense `tensor`.
    pub(super) fn reshaped(&mut self, tensor: Handle, sizes: &[usize]) -> Handle {
        self.dense_from(tensor, &Layout::dense(sizes))
    }

    fn is_aligned(&self, base: Handle, layout: &Layout) -> bool {
        self.on_any_cpu()
            || self.graph.dtype(base).bytes(layout.offset).is_multiple_of(DEVICE_ALIGNMENT)
    }

    /// Dense I32 indices. With a `size`, the run fails before ggml can see one that is not below it.
    pub(super) fn indices(&mut self, edge: &Edge, size: Option<usize>) -> Handle {
        let source = &self.steps[edge.step];
        if let (Op::ArgSort { .. }, Some(sorted)) = (&source.op, self.values[edge.step])
            && self.graph.dtype(sorted) == DType::I32
            && source.inputs[0].layout.sizes.last().copied() <= size
        {
            return self.dense_from(sorted, &edge.layout);
        }
        self.share(Shared::Indices(edge.clone(), size), |this| {
            let inputs = [this.input(edge)];
            let checked =
                this.kernel(DType::I32, &edge.layout.sizes, &inputs, move |_, inputs, out| {
                    kernels::checked_indices(inputs[0], size, cast_slice_mut(out))
                });
            this.early_if_given(edge, checked)
        })
    }

    /// Has `tensor` made ahead of the rest if `source`, which it is made from, is in host memory.
    pub(super) fn early_if_given(&mut self, source: &Edge, tensor: Handle) -> Handle {
        let source = &self.steps[source.step];
        if source.op == Op::Stored && source.device == self.graph.cpu() && !self.on_cpu() {
            self.graph.run_early(tensor);
        }
        tensor
    }
}
