//! A list of modules.

use std::ops::{Deref, DerefMut};

use crate::nn::{Forward, Module};

/// Modules whose keys are their positions. It has all the methods of a `Vec`.
///
/// Inside a derived module a plain `Vec` gives the same keys; this one is a module by itself too.
/// Without a type it holds layers of different kinds.
///
/// ```
/// use ggml_torch::nn::{Linear, Module, ModuleList};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let layers: ModuleList<_> = (0..2).map(|_| Linear::new(&ctx, 4, 4).bias(false)).collect();
/// assert!(layers.state_dict().keys().eq(["0.weight", "1.weight"]));
/// assert_eq!(layers[1].weight.sizes(), [4, 4]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct ModuleList<M = Box<dyn Forward>>(Vec<M>);

impl<M> ModuleList<M> {
    /// No modules yet.
    pub fn new() -> Self {
        Self(Vec::new())
    }
}

impl<M> Default for ModuleList<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> Deref for ModuleList<M> {
    type Target = Vec<M>;

    fn deref(&self) -> &Vec<M> {
        &self.0
    }
}

impl<M> DerefMut for ModuleList<M> {
    fn deref_mut(&mut self) -> &mut Vec<M> {
        &mut self.0
    }
}

impl<M> FromIterator<M> for ModuleList<M> {
    fn from_iter<I: IntoIterator<Item = M>>(modules: I) -> Self {
        Self(Vec::from_iter(modules))
    }
}

impl<'a, M> IntoIterator for &'a ModuleList<M> {
    type Item = &'a M;
    type IntoIter = std::slice::Iter<'a, M>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<'a, M> IntoIterator for &'a mut ModuleList<M> {
    type Item = &'a mut M;
    type IntoIter = std::slice::IterMut<'a, M>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter_mut()
    }
}
