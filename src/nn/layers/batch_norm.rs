//! Batch normalization, and its running statistics.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use crate::backend::lock;
use crate::nn::derived::{Field, Member, MemberMut, MemberRef, Named};
use crate::nn::inspect::trace;
use crate::nn::{Forward, Module, fitted};
use crate::{Context, DType, Result, Tensor, keepdim};

/// PyTorch's names for the buffers.
const BUFFERS: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// Batch normalization of images.
///
/// Unlike PyTorch's it starts in inference mode, where it is [`Tensor::batch_norm`] with the running
/// statistics. After [`Module::train`] it normalizes with each batch's own, and updates the running
/// ones. [`Module::state_dict`] has an update at once. The fields get it at the next call that
/// changes the module, such as an optimizer's step or [`Module::eval`].
///
/// ```
/// use ggml_torch::nn::{BatchNorm2d, Forward, Module};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let mut norm = BatchNorm2d::new(&ctx, 1).momentum(0.5);
/// norm.train();
/// assert_eq!(norm.forward(&ctx.full((2, 1, 1, 1), 8.0)).to_vec::<f32>()?, [0.0; 2]);
/// norm.eval();
/// assert_eq!(norm.running_mean.item::<f32>()?, 4.0);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct BatchNorm2d {
    /// `[channels]`, starting as ones.
    pub weight: Tensor,
    /// `[channels]`, starting as zeros.
    pub bias: Tensor,
    /// A buffer of `[channels]`, starting as zeros.
    pub running_mean: Tensor,
    /// A buffer of `[channels]`, starting as ones.
    pub running_var: Tensor,
    num_batches_tracked: Tensor,
    eps: f32,
    momentum: f32,
    affine: bool,
    /// `None` until a mode is chosen.
    training: Option<bool>,
    update: SharedUpdate,
}

/// `forward` takes `&self`, so what it learns waits here.
#[derive(Debug, Default)]
struct SharedUpdate(Mutex<Option<Update>>);

#[derive(Clone, Debug)]
struct Update {
    /// The fields that it started from. One that has been assigned to since is left alone.
    before: [Tensor; 3],
    after: [Tensor; 3],
    /// The batches that are not yet part of `after`, oldest first.
    waiting: Vec<Batch>,
}

/// Statistics that the layer's output depends on, so that they are computed along with it.
#[derive(Clone, Debug)]
struct Batch {
    mean: Tensor,
    var: Tensor,
    /// The number of values in each channel.
    count: usize,
}

impl BatchNorm2d {
    /// A layer that changes nothing until it is loaded or trained.
    #[track_caller]
    pub fn new(ctx: &Context, channels: usize) -> Self {
        Self {
            weight: ctx.ones(channels),
            bias: ctx.zeros(channels),
            running_mean: ctx.zeros(channels),
            running_var: ctx.ones(channels),
            num_batches_tracked: ctx.new_tensor(DType::I64, ()),
            eps: 1e-5,
            momentum: 0.1,
            affine: true,
            training: None,
            update: SharedUpdate::default(),
        }
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// The share of each batch's statistics in the running ones. The default is 0.1.
    #[track_caller]
    pub fn momentum(self, momentum: f32) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "BatchNorm2d: {momentum} is not a momentum");
        Self { momentum, ..self }
    }

    /// Whether it has parameters. Without them it has no keys for them, and ignores its `weight` and `bias`.
    pub fn affine(self, affine: bool) -> Self {
        Self { affine, ..self }
    }

    /// Whether it is in training mode.
    pub fn training(&self) -> bool {
        self.training == Some(true)
    }

    /// Whether neither `train` nor `eval` was ever called.
    pub(crate) fn has_no_mode(&self) -> bool {
        self.training.is_none()
    }

    pub(in crate::nn) fn set_training(&mut self, training: bool) {
        self.apply_update();
        self.training = Some(training);
    }

    /// The buffers by name, after every batch so far.
    pub(in crate::nn) fn current_buffers(&self) -> [(&'static str, Tensor); 3] {
        let buffers = self.updated(&mut lock(&self.update.0));
        std::array::from_fn(|at| (BUFFERS[at], buffers[at].clone()))
    }

    fn fields(&self) -> [Tensor; 3] {
        [&self.running_mean, &self.running_var, &self.num_batches_tracked].map(Tensor::clone)
    }

    /// The fields, with what `update` has for those that it started from.
    fn updated(&self, update: &mut Option<Update>) -> [Tensor; 3] {
        let mut buffers = self.fields();
        if let Some(update) = update {
            update.absorb(update.waiting.len(), self.momentum);
            for (at, buffer) in buffers.iter_mut().enumerate() {
                if buffer.identity() == update.before[at].identity() {
                    *buffer = update.after[at].clone();
                }
            }
        }
        buffers
    }

    fn apply_update(&mut self) {
        let mut update = lock(&self.update.0).take();
        [self.running_mean, self.running_var, self.num_batches_tracked] = self.updated(&mut update);
    }

    /// `x` is `[batch, channels, ..]`.
    #[track_caller]
    fn normalize(&self, name: &str, x: &Tensor) -> Tensor {
        let [weight, bias] = [&self.weight, &self.bias].map(|own| self.affine.then_some(own));
        match self.training() && x.numel() > 0 {
            true => self.normalize_by_batch(name, x),
            false => x.batch_norm(&self.running_mean, &self.running_var, weight, bias, self.eps),
        }
    }

    #[track_caller]
    fn normalize_by_batch(&self, name: &str, x: &Tensor) -> Tensor {
        let (sizes, channels) = (x.sizes(), self.running_mean.numel());
        let count = x.numel() / sizes[1];
        assert!(
            sizes[1] == channels && count > 1,
            "{name}: training needs {channels} channels of over one value, not shape {sizes:?}"
        );
        let (x, others) = (x.float(), Vec::from_iter((0..x.dim()).filter(|&dim| dim != 1)));
        let mean = x.mean(keepdim(&others));
        let centered = x - &mean;
        let var = centered.square().mean(keepdim(&others));
        let scale = (&var + self.eps).rsqrt();
        let output = match self.affine {
            true => centered * (scale * self.weight.view_as(&var)) + self.bias.view_as(&var),
            false => centered * scale,
        };
        self.track(Batch { mean, var, count });
        output
    }

    fn track(&self, batch: Batch) {
        let (mut slot, fields) = (lock(&self.update.0), self.fields());
        let is_current = |update: &Update| {
            update.before.iter().map(Tensor::identity).eq(fields.iter().map(Tensor::identity))
        };
        let mut update = match slot.take() {
            Some(update) if is_current(&update) => update,
            mut earlier => {
                Update { after: self.updated(&mut earlier), before: fields, waiting: Vec::new() }
            }
        };
        // A batch that has been computed, and any before it, need keep their inputs alive no longer.
        let last_computed = update.waiting.iter().rposition(|batch| !batch.var.is_pending());
        update.absorb(last_computed.map_or(0, |at| at + 1), self.momentum);
        update.waiting.push(batch);
        *slot = Some(update);
    }
}

impl Update {
    /// Takes in the oldest `count` batches. One that cannot be computed gave no output either, and
    /// does not count.
    fn absorb(&mut self, count: usize, momentum: f32) {
        for batch in self.waiting.drain(..count) {
            if let Ok(after) = batch.added_to(&self.after, momentum) {
                self.after = after;
            }
        }
    }
}

impl Batch {
    /// On the host, since a graph for these few numbers would displace the model's plan.
    fn added_to(&self, [mean, var, steps]: &[Tensor; 3], momentum: f32) -> Result<[Tensor; 3]> {
        let ctx = mean.context();
        let blend = |running: &Tensor, new: &Tensor, scale: f32| {
            let pairs = running.to_vec::<f32>()?.into_iter().zip(new.to_vec::<f32>()?);
            let values = pairs.map(|(old, new)| (1.0 - momentum) * old + momentum * scale * new);
            fitted(&ctx.tensor(&Vec::from_iter(values), running.sizes())?, running)
        };
        let unbiased = self.count as f32 / (self.count - 1) as f32;
        let next_step = ctx.tensor(&[steps.item::<i64>()?.saturating_add(1)], ())?;
        Ok([
            blend(mean, &self.mean, 1.0)?,
            blend(var, &self.var, unbiased)?,
            fitted(&next_step, steps)?,
        ])
    }
}

impl Clone for SharedUpdate {
    fn clone(&self) -> Self {
        Self(Mutex::new(lock(&self.0).clone()))
    }
}

impl Forward for BatchNorm2d {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        assert!(x.dim() == 4, "BatchNorm2d: shape {:?} is not a batch of images", x.sizes());
        trace::layer(self, x, self.normalize("BatchNorm2d", x))
    }
}

/// Not derived, since whoever may change the buffers must find them up to date.
impl Module for BatchNorm2d {
    fn title(&self) -> &'static str {
        "BatchNorm2d"
    }

    fn members(&self) -> Named<MemberRef<'_>> {
        let mut members = vec![
            ("weight".into(), self.weight.member(false)),
            ("bias".into(), self.bias.member(false)),
            (BUFFERS[0].into(), self.running_mean.member(true)),
            (BUFFERS[1].into(), self.running_var.member(true)),
            (BUFFERS[2].into(), self.num_batches_tracked.member(true)),
            ("eps".into(), self.eps.member(false)),
        ];
        members.split_off(if self.affine { 0 } else { 2 })
    }

    fn members_mut(&mut self) -> Named<MemberMut<'_>> {
        self.apply_update();
        let mut members = vec![
            ("weight".into(), self.weight.member_mut(false)),
            ("bias".into(), self.bias.member_mut(false)),
            (BUFFERS[0].into(), self.running_mean.member_mut(true)),
            (BUFFERS[1].into(), self.running_var.member_mut(true)),
            (BUFFERS[2].into(), self.num_batches_tracked.member_mut(true)),
        ];
        members.split_off(if self.affine { 0 } else { 2 })
    }
}

impl Field for BatchNorm2d {
    fn member(&self, _: bool) -> MemberRef<'_> {
        Member::Module(self)
    }

    fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
        Member::Module(self)
    }
}

/// Declares a layer that differs from [`BatchNorm2d`] only in the ranks that it takes.
macro_rules! batch_norm {
    ($name:ident, $ranks:pat, $shapes:literal) => {
        #[doc = concat!("[`BatchNorm2d`] for `", $shapes, "`, with the same fields.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $name(BatchNorm2d);

        impl $name {
            /// A layer that changes nothing until it is loaded or trained.
            #[track_caller]
            pub fn new(ctx: &Context, channels: usize) -> Self {
                Self(BatchNorm2d::new(ctx, channels))
            }

            /// See [`BatchNorm2d::eps`].
            pub fn eps(self, eps: f32) -> Self {
                Self(self.0.eps(eps))
            }

            /// See [`BatchNorm2d::momentum`].
            #[track_caller]
            pub fn momentum(self, momentum: f32) -> Self {
                Self(self.0.momentum(momentum))
            }

            /// See [`BatchNorm2d::affine`].
            pub fn affine(self, affine: bool) -> Self {
                Self(self.0.affine(affine))
            }
        }

        impl Deref for $name {
            type Target = BatchNorm2d;

            fn deref(&self) -> &BatchNorm2d {
                &self.0
            }
        }

        impl DerefMut for $name {
            fn deref_mut(&mut self) -> &mut BatchNorm2d {
                &mut self.0
            }
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let (name, sizes) = (stringify!($name), x.sizes());
                assert!(matches!(x.dim(), $ranks), "{name}: shape {sizes:?} is not {}", $shapes);
                trace::layer(self, x, self.0.normalize(name, x))
            }
        }
    };
}

batch_norm!(BatchNorm1d, 2 | 3, "[batch, channels] or [batch, channels, length]");
batch_norm!(BatchNorm3d, 5, "[batch, channels, depth, height, width]");
