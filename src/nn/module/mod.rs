//! The traits of modules, and walking their fields.

mod containers;
mod list;
mod load;
mod modes;
mod packed;
pub(crate) mod pattern;
mod placement;
mod remap;
mod state_dict;
mod weight_norm;

use std::any::Any;
use std::collections::{HashMap, HashSet};

pub use self::containers::{ModuleDict, Sequential};
pub use self::list::ModuleList;
pub(crate) use self::load::{fitted, overflows};
pub(crate) use self::modes::{layers, layers_mut, require_grads};
pub use self::state_dict::StateDict;
use crate::nn::BatchNorm2d;
use crate::nn::derived::{Field, Member, MemberMut, MemberRef, Named};
use crate::{Backend, DType, LoadReport, Result, Tensor};

/// Something that holds weights. Implement it with `#[derive(Module)]`.
///
/// A field may be a [`Tensor`], which is a parameter; another module; an `Option`, `Box`, `Vec` or
/// array of those; or a plain setting, such as a number. Two fields that hold clones of one tensor
/// are tied. A field of any other type does not compile until it is marked `#[module(skip)]`, so no
/// weight is left out by mistake:
///
/// ```compile_fail,E0277
/// #[derive(ggml_torch::nn::Module)]
/// struct Hidden(std::sync::Mutex<ggml_torch::Tensor>);
/// ```
///
/// Only tensors can be buffers:
///
/// ```compile_fail,E0277
/// #[derive(ggml_torch::nn::Module)]
/// struct Frozen(#[module(buffer)] ggml_torch::nn::Linear);
/// ```
pub trait Module: Field + Any + Send + Sync {
    #[doc(hidden)]
    fn title(&self) -> &'static str;

    #[doc(hidden)]
    fn members(&self) -> Named<MemberRef<'_>>;

    #[doc(hidden)]
    fn members_mut(&mut self) -> Named<MemberMut<'_>>;

    /// The parameters, with tied ones once.
    fn parameters(&self) -> Vec<Tensor> {
        without_keys(self.named_parameters())
    }

    /// The parameters with their keys, with tied ones once.
    fn named_parameters(&self) -> Vec<(String, Tensor)> {
        parameters(self.member(false))
    }

    /// The tensors that are saved and loaded, but are not parameters.
    fn buffers(&self) -> Vec<Tensor> {
        without_keys(self.named_buffers())
    }

    /// The buffers with their keys.
    fn named_buffers(&self) -> Vec<(String, Tensor)> {
        buffers(self.member(false))
    }

    /// Every parameter and buffer by its key. A tied tensor is under each of its keys.
    #[track_caller]
    fn state_dict(&self) -> StateDict {
        state_dict(self.member(false))
    }

    /// Replaces every parameter and buffer with the tensor under its key, in that tensor's dtype.
    ///
    /// Ties are the module's: loading makes none, whatever `state` shares. A tied field whose own key
    /// is absent follows the field that it is tied to. Tied fields part only if they are given
    /// different values or dtypes.
    ///
    /// A weight that `state` holds as PyTorch's `weight_norm` does, as a direction and its lengths,
    /// is [computed](Tensor::weight_norm) from them.
    ///
    /// A field keeps its device and whether it requires gradients; for a frozen one on the CPU
    /// nothing is copied.
    /// On any missing, unexpected or misshapen key the module is left unchanged, and
    /// [`Error::StateDict`](crate::Error::StateDict) lists them all.
    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        load::load(self.member_mut(false), state, true).map(drop)
    }

    /// Loads the keys that fit, and returns those that do not, like PyTorch's `strict=False`.
    ///
    /// A field whose key is missing or misshapen keeps its tensor.
    fn load_state_dict_lenient(&mut self, state: &StateDict) -> Result<LoadReport> {
        load::load(self.member_mut(false), state, false)
    }

    /// Stores the weight matrices as `dtype`, such as F16 or Q8_0, and keeps ties.
    ///
    /// Vectors, buffers and matrices whose rows are not whole blocks stay as they are, except that
    /// F32 converts every float. Weights that leave F32 are frozen. It is an error if a finite weight
    /// is too large for `dtype`. After an error the module is unchanged.
    ///
    /// ```
    /// use ggml_torch::nn::{Linear, Module};
    /// use ggml_torch::{Context, DType};
    ///
    /// let mut layer = Linear::new(&Context::cpu()?, 64, 8);
    /// layer.to(DType::Q8_0)?;
    /// assert_eq!(layer.weight.dtype(), DType::Q8_0);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    fn to(&mut self, dtype: DType) -> Result<()> {
        let fits = |weight: &Tensor| weight.size(-1).is_multiple_of(dtype.block_size());
        let filter = |_: &str, weight: &Tensor| dtype == DType::F32 || fits(weight);
        self.to_where(dtype, &filter).map(drop)
    }

    /// [`to`](Self::to) for the weights that `filter` accepts by their keys and tensors. Gives the
    /// keys that it converted, each with its new type.
    ///
    /// Rows that the blocks of `dtype` do not divide take a type with smaller blocks, or else F16,
    /// as in [`convert`](crate::model::convert). A tied weight is converted only if `filter`
    /// accepts it under all of its keys.
    ///
    /// ```
    /// use ggml_torch::nn::{Activation, FeedForward, Module};
    /// use ggml_torch::{Context, DType};
    ///
    /// let mut mlp = FeedForward::gated(&Context::cpu()?, 256, 96, Activation::Silu);
    /// let converted = mlp.to_where(DType::Q4_K, &|key, _| !key.starts_with("gate"))?;
    /// assert_eq!(converted[0], ("up_proj.weight".into(), DType::Q4_K));
    /// assert_eq!(converted[1..], [("down_proj.weight".into(), DType::Q5_0)]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    fn to_where(
        &mut self,
        dtype: DType,
        filter: &dyn Fn(&str, &Tensor) -> bool,
    ) -> Result<Vec<(String, DType)>> {
        load::convert(self.member_mut(false), dtype, filter)
    }

    /// Has [`compare`](crate::nn::compare()) check `output` under this module's path: end a `forward`
    /// with it. Built-in layers do so already. At other times it only returns `output`.
    fn traced(&self, output: Tensor) -> Tensor {
        crate::nn::inspect::trace::called(self, None, output)
    }

    /// A table of every tensor's key, shape, dtype, parameters and bytes, with their totals.
    ///
    /// Tied tensors count once. Nothing is evaluated.
    fn summary(&self) -> String {
        crate::nn::inspect::summary::summary(self.member(false))
    }

    /// Moves every parameter and buffer to `backend`, which must be one of their context's.
    fn to_device(&mut self, backend: &Backend) -> Result<()> {
        self.place(&|_| Some(backend.clone()))
    }

    /// Moves each parameter and buffer to the backend that `resolve` gives for its key, if any.
    ///
    /// They go one at a time, and the pages of a mapped file are let go as they do. Tied tensors
    /// stay tied if they go to one backend. After an error, those that have moved stay moved.
    fn place(&mut self, resolve: &dyn Fn(&str) -> Option<Backend>) -> Result<()> {
        placement::place(self.member_mut(false), resolve)
    }

    /// Makes every float parameter a leaf that gets gradients, or with `false` freezes them all.
    ///
    /// Leaves are F32, so this decodes F16, BF16 and quantized weights. Call it after loading.
    fn requires_grad_(&mut self, requires_grad: bool) {
        self.requires_grad_where(&|_| requires_grad);
    }

    /// Trains the parameters whose keys `filter` accepts, and freezes the others.
    fn requires_grad_where(&mut self, filter: &dyn Fn(&str) -> bool) {
        modes::require_grads(self.member_mut(false), filter);
    }

    /// Puts every [`Dropout`](crate::nn::Dropout) and [`BatchNorm2d`] in training mode.
    fn train(&mut self) {
        modes::train(self.member_mut(false), true);
    }

    /// Puts every [`Dropout`](crate::nn::Dropout) and [`BatchNorm2d`] in inference mode.
    fn eval(&mut self) {
        modes::train(self.member_mut(false), false);
    }

    /// The submodules as indented text, like PyTorch's `print(model)`.
    fn tree(&self) -> String {
        crate::nn::inspect::tree::describe(self.member(false))
    }
}

/// A module that maps one tensor to another. A layer with more inputs has an inherent `forward`.
pub trait Forward: Module {
    /// Records the module's ops on `x`.
    fn forward(&self, x: &Tensor) -> Tensor;

    /// For containers: a call through `dyn Forward` that still knows the user's line. On `forward`
    /// itself, `track_caller` would hide the lines inside every implementation.
    #[doc(hidden)]
    #[track_caller]
    fn forward_contained(&self, x: &Tensor) -> Tensor {
        crate::nn::inspect::trace::layer(self, x, self.forward(x))
    }
}

/// A field that holds a tensor.
pub(crate) struct Slot<T> {
    pub key: String,
    pub tensor: T,
    pub is_buffer: bool,
}

impl Slot<&Tensor> {
    fn cloned(self) -> Slot<Tensor> {
        Slot { key: self.key, tensor: self.tensor.clone(), is_buffer: self.is_buffer }
    }
}

/// A shared or a mutable reference to a module.
pub(crate) trait Open<'a>: Sized {
    type Tensor;

    fn open(self) -> Named<Member<'a, Self::Tensor, Self>>;
}

impl<'a> Open<'a> for &'a dyn Module {
    type Tensor = &'a Tensor;

    fn open(self) -> Named<MemberRef<'a>> {
        self.members()
    }
}

impl<'a> Open<'a> for &'a mut dyn Module {
    type Tensor = &'a mut Tensor;

    fn open(self) -> Named<MemberMut<'a>> {
        self.members_mut()
    }
}

/// The tensors in and below `root`, in the order of their fields.
pub(crate) fn slots<'a, M: Open<'a>>(root: Member<'a, M::Tensor, M>) -> Vec<Slot<M::Tensor>> {
    let (mut slots, mut stack) = (Vec::new(), vec![(String::new(), root)]);
    while let Some((key, member)) = stack.pop() {
        let members = match member {
            Member::Nothing | Member::Setting(_) => continue,
            Member::Tensor { tensor, is_buffer } => {
                slots.push(Slot { key, tensor, is_buffer });
                continue;
            }
            Member::Module(module) => module.open(),
            Member::List(members) => members,
        };
        stack.extend(members.into_iter().rev().map(|(name, member)| (join(&key, &name), member)));
    }
    slots
}

/// The key of `name` inside `path`. Either may be empty.
pub(crate) fn join(path: &str, name: &str) -> String {
    let dot = if path.is_empty() || name.is_empty() { "" } else { "." };
    format!("{path}{dot}{name}")
}

// What follows is not generic, or it would be compiled again for each type of module.

fn parameters(root: MemberRef<'_>) -> Vec<(String, Tensor)> {
    distinct(slots(root).into_iter().map(Slot::cloned).collect(), false)
}

fn buffers(root: MemberRef<'_>) -> Vec<(String, Tensor)> {
    distinct(current_slots(root), true)
}

fn without_keys(named: Vec<(String, Tensor)>) -> Vec<Tensor> {
    named.into_iter().map(|(_, tensor)| tensor).collect()
}

#[track_caller]
fn state_dict(root: MemberRef<'_>) -> StateDict {
    let mut state = StateDict::new();
    for Slot { key, tensor, .. } in current_slots(root) {
        // Flattened and renamed fields can collide in ways that the derive cannot see.
        assert!(state.get(&key).is_none(), "two fields of the module have the key {key:?}");
        state.insert(key, tensor);
    }
    state
}

/// [`slots`], with the running statistics that have not reached their fields yet.
fn current_slots(root: MemberRef<'_>) -> Vec<Slot<Tensor>> {
    let mut updated = HashMap::new();
    for (path, norm) in layers::<BatchNorm2d>(root.clone()) {
        updated.extend(norm.current_buffers().map(|(name, tensor)| (join(&path, name), tensor)));
    }
    let current = slots(root).into_iter().map(|slot| match updated.remove(&slot.key) {
        Some(tensor) => Slot { tensor, ..slot.cloned() },
        None => slot.cloned(),
    });
    current.collect()
}

fn distinct(slots: Vec<Slot<Tensor>>, buffers: bool) -> Vec<(String, Tensor)> {
    let mut seen = HashSet::new();
    let wanted = (slots.into_iter())
        .filter(|slot| slot.is_buffer == buffers && seen.insert(slot.tensor.identity()));
    wanted.map(|slot| (slot.key, slot.tensor)).collect()
}
