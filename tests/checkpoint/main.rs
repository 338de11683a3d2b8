//! Files, architectures, saving and converting.

mod folders;
mod gguf;
mod support;
