//! Evaluating unread values once they keep much memory alive.
//!
//! A loss that is summed over a data set, and read at the end, would otherwise keep every batch.
//! While memory is steady, an op only compares two counters. Once it grows, new ops are watched,
//! and now and then checked for what they pin.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use super::{Context, Tensor, must};
use crate::backend::{Storage, lock};
use crate::fallible;
use crate::graph::{NODE_BYTES, Node, Operand, Request, Unread, unread_values};

/// The growth at which watching starts.
const WATCH_BYTES: usize = 2 << 20;
/// The growth between two checks.
const CHECK_BYTES: usize = 8 << 20;
/// Unread values are evaluated if that frees this much.
const MOST_PINNED_BYTES: usize = 16 << 20;
/// Watching ends after so many evaluations in a row that left no new work unread.
const QUIET_EVALUATIONS: usize = 32;
/// Ops that gradients flow through stay, so recording alone can use up all memory. It is a prime,
/// since a loop's constants take serials too.
const NODES_PER_HEADROOM_CHECK: u64 = 1021;

pub(super) struct Backlog {
    /// Growth is measured from the fewest bytes that values have taken since the last check,
    lowest_bytes: AtomicUsize,
    /// and includes the nodes from this one on.
    first_serial: AtomicU64,
    /// Zero while ops are watched.
    watch_from: AtomicUsize,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    /// Oldest first.
    nodes: Vec<Weak<Node>>,
    /// What the last check walked. The next waits for as much growth, so that time stays linear.
    bytes_visited: usize,
    serial_at_last_evaluation: u64,
    quiet_evaluations: usize,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            lowest_bytes: Storage::live_bytes().into(),
            first_serial: Node::next_serial().into(),
            watch_from: WATCH_BYTES.into(),
            watched: Mutex::default(),
        }
    }

    #[inline]
    fn growth(&self, newest: &Node) -> usize {
        let (bytes, lowest) = (Storage::live_bytes(), self.lowest_bytes.load(Relaxed));
        if bytes < lowest {
            self.lowest_bytes.store(bytes, Relaxed);
        }
        let nodes = newest.serial.saturating_sub(self.first_serial.load(Relaxed)) as usize;
        bytes.saturating_sub(lowest) + nodes * NODE_BYTES
    }

    fn measure_from_here(&self) {
        self.lowest_bytes.store(Storage::live_bytes(), Relaxed);
        self.first_serial.store(Node::next_serial(), Relaxed);
    }

    pub fn note_evaluation(&self) {
        let serial = Node::next_serial();
        if self.watch_from.load(Relaxed) > 0 {
            return self.first_serial.store(serial, Relaxed);
        }
        let watched = &mut *lock(&self.watched);
        while watched.nodes.pop_if(|node| still_pending(node).is_none()).is_some() {}
        let since = std::mem::replace(&mut watched.serial_at_last_evaluation, serial);
        let newest = watched.nodes.last().and_then(still_pending);
        let is_quiet = newest.is_none_or(|node| node.serial < since);
        watched.quiet_evaluations = if is_quiet { watched.quiet_evaluations + 1 } else { 0 };
        if watched.quiet_evaluations >= QUIET_EVALUATIONS {
            watched.quiet_evaluations = 0;
            watched.nodes.retain(|node| node.strong_count() > 0);
            self.watch_from.store(WATCH_BYTES, Relaxed);
            self.measure_from_here();
        }
    }
}

fn still_pending(node: &Weak<Node>) -> Option<Arc<Node>> {
    node.upgrade().filter(|node| node.is_pending())
}

impl Context {
    /// The tensor of an op that was just recorded. Older ones may be evaluated on the way.
    #[inline]
    #[track_caller]
    pub(super) fn recorded(&self, view: Operand) -> Tensor {
        let growth = self.backlog().growth(&view.node);
        if growth >= self.backlog().watch_from.load(Relaxed) {
            self.watch(&view.node, growth);
        }
        Tensor { view, context: self.clone() }
    }

    #[inline(never)]
    #[track_caller]
    fn watch(&self, node: &Arc<Node>, growth: usize) {
        if node.serial.is_multiple_of(NODES_PER_HEADROOM_CHECK) {
            must(fallible::check_headroom());
        }
        let (backlog, mut due) = (self.backlog(), Vec::new());
        backlog.watch_from.store(0, Relaxed);
        let mut watched = lock(&backlog.watched);
        // A running graph may be overwriting a value that it found no other handle to.
        if growth >= CHECK_BYTES.max(watched.bytes_visited)
            && let Some(_no_evaluation) = self.scheduler().idle_executor()
        {
            due = watched.check();
            backlog.measure_from_here();
        }
        if !node.tracking.needs_inputs() {
            watched.nodes.push(Arc::downgrade(node));
        }
        drop(watched);
        // An anomaly is reported only once, and must not be lost here.
        if !due.is_empty() && !self.detects_anomalies() {
            let tensor = |node| Tensor { view: Operand::whole(node), context: self.clone() };
            let due = Vec::from_iter(due.into_iter().map(tensor));
            let request = Request { in_short_runs: true, ..Request::default() };
            // After a failure they are still pending, and whoever reads them gets the error.
            let _ = self.evaluate(&Vec::from_iter(&due), request);
        }
    }
}

impl Watched {
    /// Takes out the values to evaluate now, and keeps only the other unread ones.
    fn check(&mut self) -> Vec<Arc<Node>> {
        let (unread, visited) =
            unread_values(self.nodes.iter().filter_map(still_pending).collect());
        let is_due = unread.iter().map(Unread::gain).sum::<usize>() >= MOST_PINNED_BYTES;
        let (due, rest): (Vec<_>, Vec<_>) =
            unread.into_iter().partition(|x| is_due && x.gain() > 0);
        self.nodes = rest.iter().rev().map(|x| Arc::downgrade(&x.node)).collect();
        self.bytes_visited = visited * NODE_BYTES / 2;
        due.into_iter().map(|x| x.node).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Model, Session};

    #[test]
    fn a_pass_over_large_caches_gains_nothing_from_being_split() {
        let ctx = Context::cpu().unwrap();
        let mut caches = Vec::from_iter((0..4).map(|_| ctx.zeros((4096, 1024))));
        ctx.eval(&caches).unwrap();
        let (row, mut x) = (ctx.arange(1), ctx.ones((1, 1024)));
        for cache in &mut caches {
            *cache = cache.set_rows(&row, &x);
            x += cache.sum(0);
        }
        let nodes = caches.iter().chain([&x]).map(|x| Arc::downgrade(&x.view.node)).collect();
        let mut watched = Watched { nodes, ..Watched::default() };
        assert!(watched.check().is_empty());
        assert_eq!(watched.nodes.len(), 5);
    }

    #[test]
    fn watching_ends_in_steady_decoding() {
        let ctx = Context::cpu().unwrap();
        let model = Model::open(&ctx, "tests/data/generation/model.gguf").unwrap();
        let mut session = Session::new(&model);
        ctx.backlog().watch_from.store(0, Relaxed);
        let ends = |_| {
            session.feed(&[1]).unwrap().eval().unwrap();
            ctx.backlog().watch_from.load(Relaxed) > 0
        };
        assert!((0..QUIET_EVALUATIONS + 4).any(ends));
    }
}
