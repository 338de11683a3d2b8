//! What ggml allocates during a run without a check.

use ggml_torch_sys as sys;

use super::lifetimes::{Lifetimes, Scheduled};
use crate::backend::{Graph, Handle};

/// A bound on the tiles of one thread in a product.
const TILES: usize = 4 << 20;

/// At least the scratch buffer of ggml's CPU kernels, and the staging of a copy between backends.
pub(in crate::backend) fn unchecked_bytes(graph: &Graph, lifetimes: &Lifetimes) -> usize {
    let (mut scratch, mut staging) = (0, 0);
    for Scheduled { node, sources } in &lifetimes.nodes {
        let device = graph.device_of(*node);
        if device == graph.cpu() {
            scratch = scratch.max(scratch_of(graph, *node, sources));
            continue;
        }
        for &source in sources.iter().filter(|&&source| graph.device_of(source) != device) {
            // A value from another device passes through the host, and a worker gets a message.
            let copies = usize::from(graph.device_of(source) != graph.cpu())
                + usize::from(graph.backends[device].is_remote());
            staging = staging.max(copies * graph.bytes(source));
        }
    }
    scratch.saturating_add(staging)
}

fn scratch_of(graph: &Graph, node: Handle, sources: &[Handle]) -> usize {
    let size = |tensor: Handle, dim: usize| graph.extents(tensor)[dim] as usize;
    let threads = graph.workers.threads();
    let product = || graph.bytes(sources[1]) + threads * TILES;
    match graph.header(node).op {
        sys::GGML_OP_MUL_MAT => product(),
        // Each expert has a list with room for every row.
        sys::GGML_OP_MUL_MAT_ID => {
            let list = 2 * graph.bytes(sources[2]) + 128;
            product().saturating_add(list.saturating_mul(size(sources[0], 2)))
        }
        sys::GGML_OP_FLASH_ATTN_EXT => {
            let width = size(sources[1], 0) + size(sources[2], 0);
            threads * (TILES + 4 * width * (256 + size(sources[0], 2)))
        }
        sys::GGML_OP_SOFT_MAX | sys::GGML_OP_ROPE => threads * 4 * size(node, 0),
        _ => 0,
    }
}
