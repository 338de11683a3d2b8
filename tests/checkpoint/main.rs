//! Files, architectures, saving and converting.

mod architectures;
mod convert;
mod folders;
mod gguf;
mod llama_cpp;
mod mutation;
mod published;
mod refusals;
mod registered;
mod saving;
mod support;
