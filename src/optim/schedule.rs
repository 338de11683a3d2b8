//! Learning rates that change with the step.

use std::f64::consts::PI;

use super::non_negative;

/// A learning rate for each step, as in transformers' `get_cosine_schedule_with_warmup`.
///
/// It has no state: call `optimizer.set_lr(schedule.lr(optimizer.steps()))` before each step.
///
/// ```
/// let schedule = ggml_torch::optim::Schedule::cosine(1.0, 110).warmup(10);
/// assert_eq!([0, 5, 10, 60, 110].map(|step| schedule.lr(step)), [0.0, 0.5, 1.0, 0.5, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    min_lr: f64,
    warmup: usize,
    /// Where the cosine ends, if there is one.
    steps: Option<usize>,
}

impl Schedule {
    /// Stays at `lr`.
    #[track_caller]
    pub fn constant(lr: f64) -> Self {
        Self { peak: non_negative("the learning rate", lr), min_lr: 0.0, warmup: 0, steps: None }
    }

    /// Falls from `lr` along half a cosine until step `steps`, and stays there.
    #[track_caller]
    pub fn cosine(lr: f64, steps: usize) -> Self {
        Self { steps: Some(steps), ..Self::constant(lr) }
    }

    /// Spends the first `steps` of the steps rising in a line from 0.
    pub fn warmup(self, steps: usize) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Where the cosine ends. The default is 0.
    #[track_caller]
    pub fn min_lr(self, lr: f64) -> Self {
        Self { min_lr: non_negative("the last learning rate", lr), ..self }
    }

    /// The learning rate after `step` steps.
    pub fn lr(&self, step: usize) -> f64 {
        let Some(done) = step.checked_sub(self.warmup) else {
            return self.peak * step as f64 / self.warmup as f64;
        };
        let Some(steps) = self.steps else { return self.peak };
        let progress = (done as f64 / steps.saturating_sub(self.warmup).max(1) as f64).min(1.0);
        self.min_lr + (self.peak - self.min_lr) * 0.5 * (1.0 + (PI * progress).cos())
    }
}
