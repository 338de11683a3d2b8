//! [`Request`]: the steps of one generation, on their way from the engine's thread.

use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{self, Poll, Waker};

use super::scheduler::{Client, Event};
use crate::backend::lock;
use crate::model::{Completion, Step};
use crate::{Error, Result};

/// A generation that an [`Engine`](super::Engine) is working on. Iterating waits for each step, and
/// an error is the last item. Dropping it cancels the generation.
#[must_use = "dropping a request cancels it"]
pub struct Request(Arc<Channel>);

/// The engine's end of a request.
pub(super) struct Sender(Weak<Channel>);

#[derive(Default)]
struct Channel {
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

#[derive(Default)]
struct Inbox {
    steps: VecDeque<Step>,
    has_ended: bool,
    /// An error leaves it when it is read.
    outcome: Option<Result<Completion>>,
    waker: Option<Waker>,
}

impl Request {
    pub(super) fn new() -> (Self, Sender) {
        let channel = Arc::<Channel>::default();
        let sender = Sender(Arc::downgrade(&channel));
        (Self(channel), sender)
    }

    /// [`next`](Iterator::next) without waiting, for any async runtime:
    /// `poll_fn(|cx| request.poll_next(cx)).await`.
    pub fn poll_next(&mut self, cx: &mut task::Context<'_>) -> Poll<Option<Result<Step>>> {
        let mut inbox = lock(&self.0.inbox);
        if inbox.is_ready() {
            return Poll::Ready(inbox.take());
        }
        inbox.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Waits for the end, and returns the whole generation, steps already taken included. After
    /// the last step it does not wait.
    pub fn finish(self) -> Result<Completion> {
        let outcome = self.wait_until(|inbox| inbox.has_ended).outcome.take();
        outcome.unwrap_or_else(|| Err(Error::InvalidArgument("the request has failed".into())))
    }

    fn wait_until(&self, holds: impl Fn(&Inbox) -> bool) -> MutexGuard<'_, Inbox> {
        let waited = self.0.changed.wait_while(lock(&self.0.inbox), |inbox| !holds(inbox));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inbox {
    fn is_ready(&self) -> bool {
        self.has_ended || !self.steps.is_empty()
    }

    fn take(&mut self) -> Option<Result<Step>> {
        let step = self.steps.pop_front().map(Ok);
        step.or_else(|| self.outcome.take_if(|outcome| outcome.is_err())?.err().map(Err))
    }
}

impl Iterator for Request {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        self.wait_until(Inbox::is_ready).take()
    }
}

impl FusedIterator for Request {}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl Sender {
    pub fn send(&self, Event { step, outcome }: Event) {
        let Some(channel) = self.0.upgrade() else { return };
        let mut inbox = lock(&channel.inbox);
        if inbox.has_ended {
            return;
        }
        inbox.steps.extend(step);
        (inbox.has_ended, inbox.outcome) = (outcome.is_some(), outcome);
        let waker = inbox.waker.take();
        drop(inbox);
        channel.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Client for Arc<Sender> {
    fn has_left(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Whatever becomes of the engine, no one waits for ever.
impl Drop for Sender {
    fn drop(&mut self) {
        let lost = Error::Panicked("the engine lost the request".into());
        self.send(Event { step: None, outcome: Some(Err(lost)) });
    }
}
