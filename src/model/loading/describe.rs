//! The settings that families share, from `config.json` to GGUF keys.

use super::{GgufConfig, HfConfig};
use crate::Result;

/// # Shared settings
///
/// Each of these writes a group of GGUF keys. Values are checked when they are read back.
impl HfConfig {
    /// [`describe_sizes`](Self::describe_sizes), [`describe_attention`](Self::describe_attention)
    /// and [`describe_rope`](Self::describe_rope) for whole heads.
    pub fn describe_transformer(&self, out: &mut GgufConfig) -> Result<()> {
        self.describe_sizes(out)?;
        self.describe_attention(out)?;
        self.describe_rope(out, self.head_dim()?)
    }

    /// The layers, the context, the widths, the norms' epsilon and the activation.
    pub fn describe_sizes(&self, out: &mut GgufConfig) -> Result<()> {
        out.set_count("block_count", self.layers()?);
        out.set_count("context_length", self.context_length()?);
        out.set_count("embedding_length", self.require("hidden_size")?);
        out.set_count("feed_forward_length", self.require("intermediate_size")?);
        out.set("attention.layer_norm_rms_epsilon", self.get("rms_norm_eps")?.unwrap_or(1e-6_f32));
        let activation = match self.get::<String>("hidden_act")?.as_deref() {
            None | Some("swish") => "silu".to_owned(),
            Some("gelu_new" | "gelu_fast") => "gelu_pytorch_tanh".to_owned(),
            Some(name) => name.to_owned(),
        };
        out.set("hidden_activation", activation);
        Ok(())
    }

    /// The number and the size of the heads.
    pub fn describe_attention(&self, out: &mut GgufConfig) -> Result<()> {
        self.refuse("add_cross_attention")?;
        // Gemma 4's image tokens alone see each other.
        if self.get::<String>("use_bidirectional_attention").ok().flatten().as_deref()
            != Some("vision")
        {
            self.refuse("use_bidirectional_attention")?;
        }
        if self.get("is_causal")? == Some(false) {
            return Err(super::hf_config::unsupported("is_causal = false"));
        }
        let (heads, head_dim) = (self.require("num_attention_heads")?, self.head_dim()?);
        let kv_heads = self.get("num_key_value_heads")?.unwrap_or(heads);
        if !usize::is_multiple_of(heads, kv_heads) {
            return Err(self.invalid("num_key_value_heads does not divide num_attention_heads"));
        }
        out.set_count("attention.head_count", heads);
        out.set_count("attention.head_count_kv", kv_heads);
        out.set_count("attention.key_length", head_dim);
        out.set_count("attention.value_length", head_dim);
        Ok(())
    }

    /// `sliding_window`, if there is one, for the layers that `slides` marks.
    pub fn describe_windows(&self, out: &mut GgufConfig, slides: Vec<bool>) -> Result<()> {
        let Some(size) = self.get("sliding_window")? else { return Ok(()) };
        out.set_count("attention.sliding_window", size);
        let period = slides.iter().position(|slides| !slides).map_or(0, |layer| layer + 1);
        if (1..).zip(&slides).all(|(nth, &slides)| slides != usize::is_multiple_of(nth, period)) {
            out.set_count("attention.sliding_window_pattern", period);
        } else {
            out.set("attention.sliding_window_pattern", slides);
        }
        Ok(())
    }

    /// The experts and their router: every one of the usual keys that is there.
    pub fn describe_experts(&self, out: &mut GgufConfig) -> Result<()> {
        out.set_count("expert_count", self.require("num_experts")?);
        out.set_count("expert_used_count", self.require("num_experts_per_tok")?);
        for (theirs, ours) in [
            ("moe_intermediate_size", "expert_feed_forward_length"),
            ("n_shared_experts", "expert_shared_count"),
            ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
            ("first_k_dense_replace", "leading_dense_block_count"),
        ] {
            if let Some(count) = self.get(theirs)? {
                out.set_count(ours, count);
            }
        }
        // llama.cpp aborts on groups that rule nothing out.
        if let (Some(groups), Some(used)) = (self.get("n_group")?, self.get("topk_group")?)
            && used != groups
        {
            out.set_count("expert_group_count", groups);
            out.set_count("expert_group_used_count", used);
        }
        if let Some(scale) = self.get::<f32>("routed_scaling_factor")? {
            out.set("expert_weights_scale", scale);
        }
        out.set("expert_weights_norm", self.get("norm_topk_prob")?.unwrap_or(true));
        Ok(())
    }

    /// `head_dim`, or else the width that each head has of `hidden_size`.
    pub fn head_dim(&self) -> Result<usize> {
        let (width, heads) = (self.require("hidden_size")?, self.require("num_attention_heads")?);
        let Some(share) = usize::checked_div(width, heads) else {
            return Err(self.invalid("num_attention_heads is 0"));
        };
        Ok(self.get("head_dim")?.unwrap_or(share))
    }

    pub(super) fn context_length(&self) -> Result<usize> {
        Ok(self.get("max_position_embeddings")?.unwrap_or(2048))
    }
}
