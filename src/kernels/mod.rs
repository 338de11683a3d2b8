//! The Rust kernels: slices in, slices out. They know nothing of graphs or tensors.

#![allow(unsafe_code)]

mod attention;
mod isa;
mod simd;

pub(crate) use attention::{AttentionArgs, attention};
pub(crate) use isa::{Isa, Level};

use crate::DType;
use crate::backend::Workers;
use crate::layout::Layout;

/// What a kernel runs on.
#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    pub isa: Isa,
    pub workers: &'a Workers,
}

/// An input of a kernel: the elements of `data` that `layout` picks.
///
/// `data` is aligned for `dtype`. The rows of a quantized view are whole blocks.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub data: &'a [u8],
    pub dtype: DType,
    pub layout: &'a Layout,
}

impl<'a> View<'a> {
    /// All of `data` as elements, to be indexed through the layout.
    pub fn elements<T: bytemuck::Pod>(&self) -> &'a [T] {
        bytemuck::cast_slice(self.data)
    }
}
