//! Where the time of evaluations goes.

use std::fmt;
use std::time::{Duration, Instant};

use super::Context;

/// The time of each kind of op that ran during [`Context::profile`]. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The slowest first.
    pub ops: Vec<OpTime>,
    /// The whole call, including the building and planning of graphs.
    pub total: Duration,
}

/// A row of a [`Profile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The op, its sizes and what was fused with it. Meant for people, and may change.
    pub name: String,
    /// How often it ran.
    pub calls: usize,
    /// The sum over its calls.
    pub time: Duration,
}

impl Context {
    /// Runs `work`, and times each op that this context evaluates meanwhile.
    ///
    /// Tensors are lazy, so `work` must read or [`eval`](Self::eval) what it computes.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let x = ctx.randn((64, 64));
    /// let (result, profile) = ctx.profile(|| x.matmul(&x).eval());
    /// result?;
    /// assert!(profile.ops.iter().any(|op| op.name.starts_with("matmul") && op.calls == 1));
    /// println!("{profile}");
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn profile<R>(&self, work: impl FnOnce() -> R) -> (R, Profile) {
        /// Stops the timing even if `work` panics.
        struct Running<'a>(&'a Context);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.executor().stop_timing();
            }
        }

        // The timings only grow while any profile runs, so profiles may nest and overlap.
        let before = self.executor().start_timing();
        let (_running, started) = (Running(self), Instant::now());
        let result = work();
        let total = started.elapsed();
        let since = |(name, (calls, time))| {
            let (earlier_calls, earlier_time) = before.get(&name).copied().unwrap_or_default();
            OpTime { name, calls: calls - earlier_calls, time: time - earlier_time }
        };
        let timings = self.executor().timings();
        let mut ops: Vec<_> = timings.into_iter().map(since).filter(|op| op.calls > 0).collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.time));
        (result, Profile { ops, total })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share =
            |time: Duration| 100.0 * time.as_secs_f64() / self.total.as_secs_f64().max(1e-9);
        let ms = |time: Duration| 1e3 * time.as_secs_f64();
        writeln!(f, " share        ms   calls    µs each  op")?;
        for &OpTime { ref name, calls, time } in &self.ops {
            let each = 1e3 * ms(time) / calls as f64;
            writeln!(f, "{:5.1}% {:9.2} {calls:7} {each:10.1}  {name}", share(time), ms(time))?;
        }
        let rest = self.total.saturating_sub(self.ops.iter().map(|op| op.time).sum());
        write!(f, "{:5.1}% {:9.2} {:18}  outside the ops", share(rest), ms(rest), "")
    }
}
