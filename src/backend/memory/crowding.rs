//! A bound on what a graph asks of ggml's allocator.
//!
//! That allocator has the intermediate values of devices, and the copies between backends. A free
//! block ends at one that is in use, so there are no more of the first than of the second.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::lifetimes::{Lifetimes, Scheduled};
use crate::backend::{Graph, Handle};

/// ggml's limit is 256. The rest is for devices that reorder neighbouring nodes.
const MOST_BLOCKS: isize = 192;

/// The most that ggml's allocator has in use at once.
#[derive(Default)]
pub(in crate::backend) struct DeviceLoad {
    /// On any one backend. Blocks that are known to be adjacent count as one.
    blocks: isize,
    /// On all backends together.
    pub bytes: usize,
}

/// A change in what is in use, before the node at `at` runs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Change {
    at: usize,
    bytes: isize,
    blocks: isize,
}

impl DeviceLoad {
    pub fn of(graph: &Graph, lifetimes: &Lifetimes) -> Self {
        let mut load = Self::default();
        for device in (0..graph.backends.len()).filter(|_| graph.backends.len() > 1) {
            let mut changes = changes(graph, lifetimes, device);
            changes.sort_unstable();
            let (mut blocks, mut bytes, mut most_bytes) = (0, 0, 0);
            for together in changes.chunk_by(|a, b| a.at == b.at) {
                blocks += together.iter().map(|change| change.blocks).sum::<isize>();
                bytes += together.iter().map(|change| change.bytes).sum::<isize>();
                (load.blocks, most_bytes) = (load.blocks.max(blocks), most_bytes.max(bytes));
            }
            load.bytes += most_bytes as usize;
        }
        load
    }

    pub fn is_crowded(&self) -> bool {
        self.blocks > MOST_BLOCKS
    }
}

fn changes(graph: &Graph, lifetimes: &Lifetimes, device: usize) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut add = |tensor: Handle, life: Range<usize>, [taken, freed]: [isize; 2]| {
        let bytes = graph.bytes(tensor) as isize;
        changes.push(Change { at: life.start, bytes, blocks: taken });
        changes.push(Change { at: life.end, bytes: -bytes, blocks: freed });
    };
    let is_here = |tensor: Handle| graph.device_of(tensor) == device;
    let (mut copies, mut positions) = (Vec::<(Handle, Range<usize>)>::new(), FxHashMap::default());
    let (mut first_split, mut split) = (None, None);
    for (at, Scheduled { node, sources }) in lifetimes.nodes.iter().enumerate() {
        if !is_here(*node) {
            split = None;
            continue;
        }
        let start = *split.get_or_insert(at);
        first_split.get_or_insert(start);
        if device != graph.cpu() && graph.is_intermediate(*node) {
            // ggml frees a value when it is read, so one that has no reader stays.
            let last = Some(lifetimes.last_read(*node)).filter(|&last| last > at);
            add(*node, at..last.unwrap_or(Lifetimes::NEVER).saturating_add(1), [1, -1]);
        }
        // All that a split reads from other backends is copied at its start.
        for &source in sources.iter().filter(|&&source| !is_here(source)) {
            let position = *positions.entry(source).or_insert_with(|| {
                copies.push((source, start..at));
                copies.len() - 1
            });
            copies[position].1.end = at + 1;
        }
    }
    // Those of the first split lie in a row, which each one that is freed shortens, cuts or ends.
    let in_a_row = copies.partition_point(|(_, life)| Some(life.start) == first_split);
    let (row, others) = copies.split_at(in_a_row);
    for (at, (source, life)) in row.iter().enumerate() {
        let left_stays = at > 0 && row[at - 1].1.end > life.end;
        let right_stays = row.get(at + 1).is_some_and(|(_, right)| right.end >= life.end);
        let freed = isize::from(left_stays) + isize::from(right_stays) - 1;
        add(*source, life.clone(), [isize::from(at == 0), freed]);
    }
    others.iter().for_each(|(source, life)| add(*source, life.clone(), [1, -1]));
    changes
}
