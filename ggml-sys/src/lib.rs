//! The one crate that knows where ggml comes from.
//!
//! It re-exports the part of ggml's C API that ggml-torch uses. The names are listed one by one,
//! so that nothing of llama.cpp's runtime comes along.

pub use llama_cpp_sys_2::{
    ggml_get_type_traits, ggml_quantize_chunk, ggml_quantize_requires_imatrix, ggml_type,
};
