//! The lazy graph and the devices that run it.

mod attention;
mod buffers;
mod cache;
mod chains;
mod devices;
mod models;
mod naive;
mod recurrent;
mod scheduler;
mod support;
mod threads;
mod training;
mod workers;
