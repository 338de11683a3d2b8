//! Qwen2, Qwen3 and Qwen3-MoE, which differ from Llama in their attention alone.

use super::llama::{Attention, Llama};
use crate::model::loading::Config;
use crate::{Context, Pairing};

/// Its queries, keys and values have biases, which any linear layer takes from the checkpoint.
pub(in crate::model) fn qwen2(ctx: &Context, config: &Config) -> Llama {
    let rope = config.rope.paired(Pairing::Halves);
    Llama::with_attention(ctx, config, |layer| Attention::new(ctx, config, layer, &rope))
}

/// With experts in the configuration, this is Qwen3-MoE.
pub(in crate::model) fn qwen3(ctx: &Context, config: &Config) -> Llama {
    let rope = config.rope.paired(Pairing::Halves);
    let attention = |layer| Attention::new(ctx, config, layer, &rope).normalized(ctx, config);
    Llama::with_attention(ctx, config, attention)
}
