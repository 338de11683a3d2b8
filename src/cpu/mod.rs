//! The processor: its instruction sets, our thread pool, and prefetching.

#![allow(unsafe_code)]

mod isa;
pub(crate) mod prefetch;
mod readahead;
mod workers;

pub(crate) use isa::{Feature, Isa};
pub(crate) use readahead::Reads;
pub(crate) use workers::Workers;
