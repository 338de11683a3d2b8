//! The memory of the CPU's intermediate values.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use ggml_torch_sys as sys;

use super::lifetimes::{Lifetimes, Scheduled};
use crate::Result;
use crate::backend::buffer::{Buffer, HOST_ALIGNMENT};
use crate::backend::{Graph, Handle};

/// One buffer, which serves graph after graph.
#[derive(Default)]
pub(in crate::backend) struct Workspace {
    buffer: Option<Buffer>,
    size: usize,
}

impl Workspace {
    pub fn size(&self) -> usize {
        self.size
    }

    /// Points the CPU's intermediate values at the buffer, and gives the bytes that they need.
    ///
    /// It calls `before_moving` if the graphs that were placed before may no longer run.
    pub fn place(
        &mut self,
        graph: &mut Graph,
        lifetimes: &Lifetimes,
        before_moving: impl FnOnce(),
    ) -> Result<usize> {
        let (offsets, needed) = plan(graph, lifetimes);
        if needed > self.size {
            before_moving();
            // The old buffer goes first, so that the two need not fit together.
            *self = Self::default();
            *self = Self { buffer: Some(Buffer::host(needed)?), size: needed };
        }
        for (tensor, offset) in graph.handles().zip(offsets) {
            if let (Some(offset), Some(buffer)) = (offset, &self.buffer) {
                // SAFETY: the header is this graph's, and no run is under way.
                let header = unsafe { &mut *graph.raw(tensor) };
                (header.buffer, header.data) =
                    (buffer.raw, buffer.base.wrapping_add(offset).cast());
            }
        }
        Ok(needed)
    }
}

/// The offset of each tensor that lies in the workspace, and the size of that.
fn plan(graph: &mut Graph, lifetimes: &Lifetimes) -> (Vec<Option<usize>>, usize) {
    let mut offsets = vec![None; graph.entries.len()];
    let mut is_taken_over = vec![false; graph.entries.len()];
    let (mut blocks, mut live) = (Blocks::default(), BinaryHeap::new());
    for (at, scheduled) in lifetimes.nodes.iter().enumerate() {
        let node = scheduled.node;
        if graph.is_intermediate(node) && graph.device_of(node) == graph.cpu() {
            let size = graph.bytes(node).next_multiple_of(HOST_ALIGNMENT);
            let ends_here =
                |x: &Handle| offsets[x.index()].is_some() && lifetimes.last_read(*x) == at;
            let donor = overwritable(graph, scheduled).filter(ends_here);
            if let Some(donor) = donor {
                is_taken_over[donor.index()] = true;
                if graph.entry(node).is_duplicate {
                    // SAFETY: the header is this graph's, and its memory holds the result already.
                    unsafe { (*graph.raw(node)).op = sys::GGML_OP_NONE };
                }
            }
            let offset =
                donor.and_then(|x| offsets[x.index()]).unwrap_or_else(|| blocks.take(size));
            offsets[node.index()] = Some(offset);
            live.push(Reverse((lifetimes.last_read(node), node.index(), offset, size)));
        }
        while let Some(&Reverse((end, index, offset, size))) = live.peek()
            && end <= at
        {
            live.pop();
            if !is_taken_over[index] {
                blocks.give_back(offset, size);
            }
        }
    }
    (offsets, blocks.peak)
}

/// The owner of the memory that a node may be computed into, if nothing reads that afterwards.
fn overwritable(graph: &Graph, Scheduled { node, sources }: &Scheduled) -> Option<Handle> {
    let (&first, header) = (sources.first()?, graph.header(*node));
    let root = graph.entry(first).root;
    let is_elementwise = matches!(
        header.op,
        sys::GGML_OP_ADD
            | sys::GGML_OP_SUB
            | sys::GGML_OP_MUL
            | sys::GGML_OP_DIV
            | sys::GGML_OP_SCALE
            | sys::GGML_OP_SQR
            | sys::GGML_OP_SQRT
            | sys::GGML_OP_LOG
            | sys::GGML_OP_UNARY
            | sys::GGML_OP_SOFT_MAX
    );
    let is_same_value = first == root && graph.header(first).ne == header.ne;
    let fits = (graph.entry(*node).is_duplicate || is_elementwise && is_same_value)
        && (graph.dtype(root), graph.bytes(root)) == (graph.dtype(*node), graph.bytes(*node))
        && sources.iter().all(|&source| source == first || graph.entry(source).root != root);
    fits.then_some(root)
}

/// A best-fit allocator of offsets.
#[derive(Default)]
struct Blocks {
    /// The size of each free block below `end`, by its offset.
    by_offset: BTreeMap<usize, usize>,
    /// The same blocks, as sizes and offsets.
    by_size: BTreeSet<(usize, usize)>,
    end: usize,
    peak: usize,
}

impl Blocks {
    fn take(&mut self, size: usize) -> usize {
        if let Some(&(room, offset)) = self.by_size.range((size, 0)..).next() {
            self.remove(offset, room);
            if room > size {
                self.insert(offset + size, room - size);
            }
            return offset;
        }
        self.end += size;
        self.peak = self.peak.max(self.end);
        self.end - size
    }

    fn give_back(&mut self, mut offset: usize, mut size: usize) {
        if let Some(&after) = self.by_offset.get(&(offset + size)) {
            self.remove(offset + size, after);
            size += after;
        }
        if let Some((&start, &before)) = self.by_offset.range(..offset).next_back()
            && start + before == offset
        {
            self.remove(start, before);
            (offset, size) = (start, size + before);
        }
        if offset + size == self.end { self.end = offset } else { self.insert(offset, size) }
    }

    fn insert(&mut self, offset: usize, size: usize) {
        self.by_offset.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    fn remove(&mut self, offset: usize, size: usize) {
        self.by_offset.remove(&offset);
        self.by_size.remove(&(size, offset));
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_come_back() {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(0);
        let (mut blocks, mut taken) = (Blocks::default(), Vec::<(usize, usize)>::new());
        for _ in 0..5000 {
            if taken.is_empty() || rng.random_bool(0.55) {
                let size = rng.random_range(1..40);
                let offset = blocks.take(size);
                assert!(offset + size <= blocks.peak);
                assert!(taken.iter().all(|&(at, len)| at + len <= offset || offset + size <= at));
                taken.push((offset, size));
            } else {
                let (offset, size) = taken.swap_remove(rng.random_range(0..taken.len()));
                blocks.give_back(offset, size);
            }
        }
        assert!(blocks.peak < 2 * taken.iter().map(|block| block.1).sum::<usize>());
        taken.into_iter().for_each(|(offset, size)| blocks.give_back(offset, size));
        assert_eq!((blocks.end, blocks.by_offset.len(), blocks.by_size.len()), (0, 0, 0));
    }
}
