//! The built-in families of models, one in each file.
//!
//! They use the public API alone, so any of them can be copied into another crate and changed.

mod bert;
mod deepseek;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mamba2;
mod ministral3;
mod nemotron_h;
mod olmo;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

use ggml_torch::model::architecture::Architecture;

pub const BUILT_IN: &[&dyn Architecture] = &[
    &llama::Llama,
    &bert::Bert,
    &deepseek::DeepSeek,
    &gemma2::Gemma2,
    &gemma3::Gemma3,
    &gemma4::Gemma4,
    &glm4_moe::Glm4Moe,
    &gpt2::Gpt2,
    &gpt_oss::GptOss,
    &granite::Granite,
    &lfm2::Lfm2,
    &mamba2::Mamba2,
    &ministral3::Ministral3,
    &nemotron_h::NemotronH,
    &olmo::Olmo,
    &phi3::Phi3,
    &qwen2::Qwen2,
    &qwen3::Qwen3,
    &qwen3_5::Qwen35,
    &smollm3::SmolLm3,
];
