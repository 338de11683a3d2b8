//! The working memory of a graph: where its intermediate values lie, and how much is held.
//!
//! ggml's allocator ends the process once a buffer has 256 free blocks. So the CPU's values are
//! placed here, and a graph that might leave a device with so many is refused, to run in pieces.

mod crowding;
mod lifetimes;
mod results;
mod scratch;
mod slack;
mod workspace;

pub(super) use crowding::DeviceLoad;
pub(super) use lifetimes::Lifetimes;
pub(super) use results::Home;
pub(crate) use results::ResultPool;
pub(super) use scratch::unchecked_bytes;
pub(super) use slack::{Footprint, Slack};
pub(super) use workspace::Workspace;
