//! Runs the thread pool in every order that the memory model allows, of which Arm has more than x86.

#[path = "../src/cpu/workers.rs"]
#[allow(dead_code)]
mod workers;

mod readahead {
    pub fn advance() -> bool {
        false
    }
}

use std::time::Duration;

use loom::cell::UnsafeCell;
use workers::Workers;

/// Plain memory, on which loom reports any two accesses that nothing orders.
struct Slots([UnsafeCell<usize>; 2]);

// SAFETY: that is what is being checked.
unsafe impl Sync for Slots {}

impl Slots {
    fn add_one(&self, at: usize) -> usize {
        // SAFETY: as above.
        self.0[at].with_mut(|slot| unsafe { slot.replace(*slot + 1) })
    }
}

/// Each task must see what the caller wrote before it, and the caller what each task wrote.
fn run_jobs(workers: &Workers, jobs: usize) {
    let slots = Slots([(); 2].map(|()| UnsafeCell::new(0)));
    for job in 0..jobs {
        workers.for_each(2, |at| assert_eq!(slots.add_one(at), 2 * job));
        (0..2).for_each(|at| assert_eq!(slots.add_one(at), 2 * job + 1));
    }
}

fn main() {
    for (threads, jobs, preemptions) in [(2, 2, 3), (3, 1, 2)] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || run_jobs(&Workers::with_poll(threads, Duration::ZERO), jobs));
        println!("{threads} threads, {jobs} jobs, up to {preemptions} preemptions: no race");
    }
}
