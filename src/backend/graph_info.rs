//! How a graph is divided among the backends.

use std::fmt;

use ggml_torch_sys as sys;

use super::Backend;

/// How a graph is divided among the backends, and the memory that it takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GraphInfo {
    /// The parts in the order that they run. Values are copied wherever one follows another.
    pub splits: Vec<Split>,
    /// The bytes that each backend holds for intermediate values. They serve one graph after
    /// another, so they are this graph's need unless a recent or a reserved one needed more.
    pub memory: Vec<(Backend, usize)>,
}

/// Consecutive ops that run on one backend.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// Where they run.
    pub backend: Backend,
    /// How many there are, as the backend counts them.
    pub ops: usize,
}

impl GraphInfo {
    /// # Safety
    /// `scheduler` is over `backends`, and has allocated `graph`. They hold `memory`.
    pub(super) unsafe fn of(
        scheduler: sys::ggml_backend_sched_t,
        graph: *mut sys::ggml_cgraph,
        backends: &[Backend],
        memory: impl Iterator<Item = usize>,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let places: Vec<_> = (0..sys::ggml_graph_n_nodes(graph))
                .map(|at| sys::ggml_graph_node(graph, at))
                .filter(|&node| !matches!((*node).op, sys::GGML_OP_NONE | sys::GGML_OP_VIEW))
                .map(|node| sys::ggml_backend_sched_get_tensor_backend(scheduler, node))
                .collect();
            let split = |run: &[sys::ggml_backend_t]| {
                let backend = backends.iter().find(|backend| backend.raw() == run[0])?;
                Some(Split { backend: backend.clone(), ops: run.len() })
            };
            Self {
                splits: places.chunk_by(|a, b| a == b).filter_map(split).collect(),
                memory: backends.iter().cloned().zip(memory).collect(),
            }
        }
    }
}

impl fmt::Display for GraphInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let split = |split: &Split| format!("{} ({} ops)", split.backend.name(), split.ops);
        let memory = |(backend, bytes): &(Backend, usize)| format!("{} {bytes}", backend.name());
        let splits: Vec<_> = self.splits.iter().map(split).collect();
        let memory: Vec<_> = self.memory.iter().map(memory).collect();
        write!(f, "{}; bytes of working memory: {}", splits.join(" -> "), memory.join(", "))
    }
}
