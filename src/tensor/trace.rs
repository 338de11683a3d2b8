//! Keeps the tensors that a forward pass gives names to, while a comparison runs.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::fmt::Display;

use super::Tensor;

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static EVENTS: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Event {
    pub source: Source,
    pub input: Option<Tensor>,
    pub output: Tensor,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// A module's first field can share its address, but not its type.
    Module {
        address: usize,
        kind: TypeId,
    },
    Name(String),
}

/// Notes an event, which is only made while this thread is inside [`capture`].
#[inline]
pub(crate) fn note(event: impl FnOnce() -> Event) {
    if IS_ON.get() {
        let event = event();
        EVENTS.with_borrow_mut(|events| events.push(event));
    }
}

/// Whether this thread is inside [`capture`].
#[inline]
pub(crate) fn is_on() -> bool {
    IS_ON.get()
}

/// Runs `work`, and returns the events that it noted, in order.
pub(crate) fn capture<T>(work: impl FnOnce() -> T) -> (T, Vec<Event>) {
    /// Restores the state of before, also when `work` panics.
    struct Outer(bool, Vec<Event>);

    impl Drop for Outer {
        fn drop(&mut self) {
            IS_ON.set(self.0);
            EVENTS.set(std::mem::take(&mut self.1));
        }
    }

    let _outer = Outer(IS_ON.replace(true), EVENTS.take());
    (work(), EVENTS.take())
}

impl Tensor {
    /// Has [`nn::compare`](crate::nn::compare) check this tensor against the one that PyTorch
    /// recorded under `name`, which may be a module's path. At other times it does nothing.
    pub fn named(self, name: impl Display) -> Self {
        note(|| Event {
            source: Source::Name(name.to_string()),
            input: None,
            output: self.clone(),
        });
        self
    }
}
