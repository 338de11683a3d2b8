//! Ops that are a Rust function on dense slices, and that no pass knows anything of.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::MAX_INPUTS;
use crate::kernels::{Cpu, View};
use crate::layout::Layout;
use crate::{Error, Result};

type Body = dyn Fn(Cpu<'_>, &[View<'_>], &mut [u8]) -> Result<()> + Send + Sync;

pub(crate) struct Function {
    pub name: String,
    pub body: Box<Body>,
}

/// A call of a [`Function`].
#[derive(Clone)]
pub(crate) struct Custom {
    function: Weak<Function>,
    /// A plan has none: the function may hold tensors, and through them the plan itself.
    owner: Option<Arc<Function>>,
    /// The inputs that are empty, by position. The node has a scalar in the place of each.
    empty: Vec<(usize, Layout)>,
}

thread_local! {
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

impl Custom {
    pub fn new(function: &Arc<Function>, empty: Vec<(usize, Layout)>) -> Self {
        Self { function: Arc::downgrade(function), owner: Some(function.clone()), empty }
    }

    /// The same call, which does not keep the function alive.
    pub(super) fn unowned(&self) -> Self {
        Self { owner: None, ..self.clone() }
    }

    pub fn name(&self) -> String {
        let function = self.owner.clone().or_else(|| self.function.upgrade());
        function.map_or_else(String::new, |function| function.name.clone())
    }

    /// Fails inside a function, where an evaluation would wait forever for the one that called it.
    pub fn check_not_running() -> Result<()> {
        let reason = "the function of a custom op cannot evaluate tensors: pass them as inputs";
        if IS_RUNNING.get() { Err(Error::InvalidArgument(reason.into())) } else { Ok(()) }
    }

    pub(super) fn run(&self, cpu: Cpu<'_>, inputs: &[View<'_>], out: &mut [u8]) -> Result<()> {
        let function = self.function.upgrade().expect("the running node owns it");
        let mut inputs: SmallVec<[View<'_>; MAX_INPUTS]> = inputs.iter().copied().collect();
        for (at, layout) in &self.empty {
            inputs[*at].layout = layout;
        }
        IS_RUNNING.set(true);
        let outcome = catch_unwind(AssertUnwindSafe(|| (function.body)(cpu, &inputs, out)));
        IS_RUNNING.set(false);
        outcome.unwrap_or_else(|payload| {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(Error::Panicked(format!("{}: {text}", function.name)))
        })
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.function.ptr_eq(&other.function) && self.empty == other.empty
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
