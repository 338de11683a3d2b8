//! The Rust kernels: slices in, slices out. They know nothing of graphs or tensors.

#![allow(unsafe_code)]

mod attention;
mod causal_conv;
pub(crate) mod chain;
mod conv;
mod copy;
mod elementwise;
pub(crate) mod functions;
mod generate;
mod index;
mod integer_matmul;
mod math;
pub(crate) mod matmul;
mod pool;
mod q8_0;
mod reduce;
mod resample;
mod rnn;
mod rope;
mod rows;
mod runs;
mod scan;
mod simd;
mod sort;
mod weighted_sum;

pub(crate) use attention::{Alibi, AttentionArgs, alibi_slopes, attention};
pub(crate) use causal_conv::causal_conv;
pub(crate) use conv::{Convolution, ConvolveArgs, Slide, convolve, filter_gradient};
pub(crate) use copy::{concat, copy};
pub(crate) use elementwise::{Binary, Comparison, Unary, binary, compare, select, unary};
pub(crate) use generate::{arange, bounds_mask, distances, random};
pub(crate) use index::{checked_indices, gather, scatter, unview};
pub(crate) use integer_matmul::integer_matmul;
pub(crate) use pool::{Pooling, Sliding, Windows, pool};
pub(crate) use reduce::{Reduction, cumsum, reduce};
pub(crate) use resample::resample;
pub(crate) use rnn::{Cell, Recurrent, rnn, rnn_gradients};
pub(crate) use rope::{rope, rope_table};
pub(crate) use rows::{normalize, softmax};
pub(crate) use scan::{Known, Recurrence, ScanArgs, scan, scan_gradients};
pub(crate) use sort::argsort;
pub(crate) use weighted_sum::weighted_sum;

use crate::DType;
use crate::cpu::{Feature, Isa, Workers};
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

    /// `len` neighbouring floats, from the start of the sub-tensor at `index`.
    #[inline(always)]
    pub fn floats_at(&self, index: &[usize], len: usize) -> &'a [f32] {
        &self.elements()[self.start(index)..][..len]
    }

    /// Where the sub-tensor at `index` starts.
    #[inline(always)]
    pub fn start(&self, index: &[usize]) -> usize {
        let steps = index.iter().zip(&self.layout.strides).map(|(index, stride)| index * stride);
        self.layout.offset + steps.sum::<usize>()
    }

    /// The elements of a contiguous view.
    pub fn dense<T: bytemuck::Pod>(&self) -> &'a [T] {
        debug_assert!(self.layout.is_contiguous());
        &self.elements()[self.layout.offset..][..self.layout.numel()]
    }
}

/// Evaluates `$body` with `$unit` as the integer type of `$size` bytes, for moving any dtype.
macro_rules! by_size {
    ($size:expr, |$unit:ident| $body:expr) => {
        match $size {
            1 => {
                type $unit = u8;
                $body
            }
            2 => {
                type $unit = u16;
                $body
            }
            4 => {
                type $unit = u32;
                $body
            }
            _ => {
                type $unit = u64;
                $body
            }
        }
    };
}
use by_size;
