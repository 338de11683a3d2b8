//! The lazy graph and the devices that run it.

mod attention;
mod buffers;
mod cache;
mod chains;
#[path = "../common/mod.rs"]
mod common;
mod custom_ops;
mod devices;
mod export;
mod gpu_limits;
mod kernel_sets;
mod loops;
mod memory;
mod mock_gpu;
mod models;
mod naive;
mod recorded_gradients;
mod recurrent;
mod scheduler;
mod subnormals;
mod support;
mod threads;
mod training;
mod workers;
mod working_memory;
