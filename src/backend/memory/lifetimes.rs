//! When each value of a graph is made, and when it is last read.

use ggml_torch_sys as sys;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::backend::{Graph, Handle};

/// The nodes that do work, in the order that they run.
pub(in crate::backend) struct Lifetimes {
    pub(super) nodes: Vec<Scheduled>,
    /// For each tensor that owns memory, the position of the last node that needs it.
    last_reads: Vec<usize>,
}

pub(super) struct Scheduled {
    pub node: Handle,
    pub sources: SmallVec<[Handle; 4]>,
}

impl Lifetimes {
    /// The end of a value that outlives the run.
    pub(super) const NEVER: usize = usize::MAX;

    /// # Safety
    /// `order` is what `graph` has just [finished](Graph::finish) as.
    pub unsafe fn of(graph: &Graph, order: *mut sys::ggml_cgraph) -> Self {
        let handles: FxHashMap<_, _> = graph.handles().map(|x| (graph.raw(x), x)).collect();
        let handle = |raw| *handles.get(&raw).expect("each ggml tensor is recorded in its graph");
        // SAFETY: the caller's promise.
        let count = unsafe { sys::ggml_graph_n_nodes(order) };
        let mut nodes = Vec::with_capacity(count as usize);
        let mut last_reads = vec![0; graph.entries.len()];
        // SAFETY: as above, and the position is in range.
        for node in (0..count).map(|at| handle(unsafe { sys::ggml_graph_node(order, at) })) {
            let header = graph.header(node);
            if header.op == sys::GGML_OP_VIEW {
                continue;
            }
            let sources = header.src.iter().filter(|source| !source.is_null());
            let sources: SmallVec<_> = sources.map(|&source| handle(source)).collect();
            // The CPU may put a norm off until the product after it, which must not take its source.
            let until = nodes.len() + if header.op == sys::GGML_OP_RMS_NORM { 2 } else { 0 };
            for &source in &sources {
                let last = &mut last_reads[graph.entry(source).root.index()];
                *last = until.max(*last);
            }
            let root = graph.entry(node).root;
            // The flag is signed with MSVC alone.
            let flags = i64::from(graph.header(root).flags);
            let is_kept = flags & i64::from(sys::GGML_TENSOR_FLAG_OUTPUT) != 0;
            let last = &mut last_reads[root.index()];
            *last = if is_kept { Self::NEVER } else { nodes.len().max(*last) };
            nodes.push(Scheduled { node, sources });
        }
        Self { nodes, last_reads }
    }

    pub(super) fn last_read(&self, root: Handle) -> usize {
        self.last_reads[root.index()]
    }
}

impl Graph {
    /// Whether `tensor` needs memory of its own, and no run supplies that.
    pub(super) fn is_intermediate(&self, tensor: Handle) -> bool {
        let entry = self.entry(tensor);
        entry.root == tensor && entry.binding.is_none()
    }

    pub(super) fn bytes(&self, tensor: Handle) -> usize {
        // SAFETY: the header is this graph's.
        unsafe { sys::ggml_nbytes(self.raw(tensor)) }
    }
}
