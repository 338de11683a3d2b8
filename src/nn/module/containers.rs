//! Modules that are assembled at run time.

use std::any::Any;
use std::fmt;

use indexmap::IndexMap;

use crate::Tensor;
use crate::nn::derived::{Field, Member, MemberMut, MemberRef};
use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};

/// Layers that run one after the other. Their keys are their positions, as in PyTorch.
///
/// ```
/// use ggml_torch::nn::{Activation, Forward, Linear, Module, Sequential};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let net = Sequential::new()
///     .append(Linear::new(&ctx, 4, 8))
///     .append(Activation::Relu)
///     .append(Linear::new(&ctx, 8, 2).bias(false));
/// assert!(net.state_dict().keys().eq(["0.weight", "0.bias", "2.weight"]));
/// assert_eq!(net.forward(&ctx.ones(4)).sizes(), [2]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Default, Module)]
#[must_use]
pub struct Sequential(Vec<Box<dyn Forward>>);

impl Sequential {
    /// No layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    pub fn append(mut self, layer: impl Forward) -> Self {
        self.0.push(Box::new(layer));
        self
    }

    /// Adds a function at the end. It takes a position, and has no keys: a tensor that it captures
    /// is neither saved nor trained.
    ///
    /// ```
    /// use ggml_torch::nn::{Forward, Linear, Sequential};
    ///
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let net = Sequential::new().append_fn(|x| x.mean(1)).append(Linear::new(&ctx, 4, 2));
    /// assert_eq!(net.forward(&ctx.ones((3, 5, 4))).sizes(), [3, 2]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    pub fn append_fn(self, function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        self.append(Function(function))
    }
}

#[derive(Module)]
struct Function<F>(#[module(skip)] F);

impl<F: Fn(&Tensor) -> Tensor + Send + Sync + 'static> Forward for Function<F> {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.0(x)
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tree())
    }
}

impl Forward for Sequential {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        let mut output = x.clone();
        for layer in &self.0 {
            output = layer.forward_contained(&output);
        }
        trace::layer(self, x, output)
    }
}

/// Parameters, buffers and modules under names that are chosen at run time.
///
/// Registering a name again replaces its entry. A name must not be empty or hold a dot.
#[derive(Default, Module)]
pub struct ModuleDict(Entries);

#[derive(Default)]
struct Entries(IndexMap<String, Entry>);

enum Entry {
    Tensor { tensor: Tensor, is_buffer: bool },
    Module(Box<dyn Module>),
}

impl ModuleDict {
    /// No entries yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a parameter.
    #[track_caller]
    pub fn register_parameter(&mut self, name: &str, tensor: Tensor) {
        self.register(name, Entry::Tensor { tensor, is_buffer: false });
    }

    /// Adds a tensor that is saved and loaded, but is not a parameter.
    #[track_caller]
    pub fn register_buffer(&mut self, name: &str, tensor: Tensor) {
        self.register(name, Entry::Tensor { tensor, is_buffer: true });
    }

    /// Adds a submodule.
    #[track_caller]
    pub fn register_module(&mut self, name: &str, module: impl Module) {
        self.register(name, Entry::Module(Box::new(module)));
    }

    #[track_caller]
    fn register(&mut self, name: &str, entry: Entry) {
        assert!(
            !name.is_empty() && !name.contains('.'),
            "{name:?} cannot name an entry of a module"
        );
        self.0.0.insert(name.to_owned(), entry);
    }

    /// The parameter or buffer called `name`.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        match self.0.0.get(name)? {
            Entry::Tensor { tensor, .. } => Some(tensor),
            Entry::Module(_) => None,
        }
    }

    /// The submodule called `name`, if it is an `M`.
    pub fn module<M: Module>(&self, name: &str) -> Option<&M> {
        match self.0.0.get(name)? {
            Entry::Module(module) => (&**module as &dyn Any).downcast_ref(),
            Entry::Tensor { .. } => None,
        }
    }
}

impl fmt::Debug for ModuleDict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tree())
    }
}

impl Field for Entries {
    fn member(&self, _: bool) -> MemberRef<'_> {
        let members = self.0.iter().map(|(name, entry)| match entry {
            Entry::Tensor { tensor, is_buffer } => (name.clone().into(), tensor.member(*is_buffer)),
            Entry::Module(module) => (name.clone().into(), module.member(false)),
        });
        Member::List(members.collect())
    }

    fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
        let members = self.0.iter_mut().map(|(name, entry)| match entry {
            Entry::Tensor { tensor, is_buffer } => {
                (name.clone().into(), tensor.member_mut(*is_buffer))
            }
            Entry::Module(module) => (name.clone().into(), module.member_mut(false)),
        });
        Member::List(members.collect())
    }
}
