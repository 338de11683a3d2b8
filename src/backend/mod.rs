//! Devices, their memory and the scheduler: every call into ggml is made, and checked, here.

#![allow(unsafe_code)]

mod bytes;
pub(crate) mod quant;
mod workers;

pub(crate) use bytes::Bytes;
pub(crate) use workers::Workers;
