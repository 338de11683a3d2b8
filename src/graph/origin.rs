//! Which of the user's lines a node answers to.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;

thread_local! {
    static DIFFERENTIATING: Cell<Option<Origin>> = const { Cell::new(None) };
}

/// The call that made a node, or for a part of a gradient, the call that it differentiates.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Origin {
    call: &'static Location<'static>,
    is_gradient: bool,
}

/// Ends [`Origin::differentiate`] when it is dropped.
pub(crate) struct Differentiating(Option<Origin>);

impl Origin {
    #[track_caller]
    pub(super) fn caller() -> Self {
        DIFFERENTIATING.get().unwrap_or(Self { call: Location::caller(), is_gradient: false })
    }

    /// Has the nodes that this thread makes next answer to this call.
    pub fn differentiate(self) -> Differentiating {
        Differentiating(DIFFERENTIATING.replace(Some(Self { is_gradient: true, ..self })))
    }
}

impl Drop for Differentiating {
    fn drop(&mut self) {
        DIFFERENTIATING.set(self.0);
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.call, if self.is_gradient { " (backward)" } else { "" })
    }
}
