//! The lazy graph and the devices that run it.

mod attention;
mod buffers;
mod cache;
mod chains;
mod devices;
mod kernel_sets;
mod loops;
mod memory;
mod models;
mod naive;
mod recorded_gradients;
mod recurrent;
mod scheduler;
mod support;
mod threads;
mod training;
mod workers;
mod working_memory;
