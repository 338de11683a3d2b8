//! The processor: its instruction sets, our thread pool, and prefetching.

#![allow(unsafe_code)]

mod isa;
pub(crate) mod prefetch;
mod readahead;
mod workers;

pub(crate) use isa::{Isa, Level};
pub(crate) use readahead::Reads;
pub(crate) use workers::Workers;
