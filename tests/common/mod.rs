//! What several test programs need.
#![allow(dead_code)]

use ggml_torch::Kernels;

/// Our kernels for the least instruction set, which every processor of this kind has.
pub const BASELINE: Kernels =
    if cfg!(target_arch = "aarch64") { Kernels::Neon } else { Kernels::Avx2 };

/// The rounds of a long random test. An emulator is some thirty times slower, and gets fewer.
pub fn rounds(usual: usize) -> usize {
    if std::env::var_os("GGML_TORCH_TEST_EMULATOR").is_some() { usual.div_ceil(8) } else { usual }
}
