//! transformers' `ViTForImageClassification`.

use std::collections::HashMap;

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{Activation, Conv2d, Forward, LayerNorm, Linear, Module};
use ggml_torch::{AttentionOptions, Context, Result, Tensor};

#[derive(serde::Deserialize)]
pub struct Config {
    pub image_size: usize,
    patch_size: usize,
    num_channels: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    layer_norm_eps: f32,
    pub id2label: HashMap<usize, String>,
}

#[derive(Module)]
struct Embeddings {
    cls_token: Tensor,
    position_embeddings: Tensor,
    #[module(rename = "patch_embeddings.projection")]
    projection: Conv2d,
}

impl Forward for Embeddings {
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let patches = self.projection.forward(pixels).flatten(2, 3).transpose(1, 2);
        let cls_tokens = self.cls_token.expand((pixels.size(0), -1, -1));
        Tensor::cat(&[cls_tokens, patches], 1) + &self.position_embeddings
    }
}

#[derive(Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    heads: usize,
}

impl Forward for Attention {
    fn forward(&self, x: &Tensor) -> Tensor {
        let heads = |y: Tensor| y.unflatten(-1, (self.heads, -1)).transpose(1, 2);
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|p| heads(p.forward(x)));
        let mixed = q.scaled_dot_product_attention(&k, &v, &AttentionOptions::new());
        self.o_proj.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}

#[derive(Module)]
struct Mlp {
    fc1: Linear,
    activation_fn: Activation,
    fc2: Linear,
}

impl Forward for Mlp {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.fc2.forward(&self.activation_fn.forward(&self.fc1.forward(x)))
    }
}

#[derive(Module)]
struct Layer {
    layernorm_before: LayerNorm,
    attention: Attention,
    layernorm_after: LayerNorm,
    mlp: Mlp,
}

impl Forward for Layer {
    fn forward(&self, x: &Tensor) -> Tensor {
        let x = self.attention.forward(&self.layernorm_before.forward(x)) + x;
        self.mlp.forward(&self.layernorm_after.forward(&x)) + x
    }
}

#[derive(Module)]
pub struct Vit {
    #[module(rename = "vit.embeddings")]
    embeddings: Embeddings,
    #[module(rename = "vit.layers")]
    layers: Vec<Layer>,
    #[module(rename = "vit.layernorm")]
    layernorm: LayerNorm,
    classifier: Linear,
}

impl Vit {
    pub fn new(ctx: &Context, config: &Config) -> Self {
        let (width, patch) = (config.hidden_size, config.patch_size);
        let norm = || LayerNorm::new(ctx, width).eps(config.layer_norm_eps);
        let layer = |_| {
            let [q_proj, k_proj, v_proj, o_proj] = [(); 4].map(|()| Linear::new(ctx, width, width));
            let attention =
                Attention { q_proj, k_proj, v_proj, o_proj, heads: config.num_attention_heads };
            let mlp = Mlp {
                fc1: Linear::new(ctx, width, config.intermediate_size),
                activation_fn: config.hidden_act,
                fc2: Linear::new(ctx, config.intermediate_size, width),
            };
            Layer { layernorm_before: norm(), attention, layernorm_after: norm(), mlp }
        };
        let embeddings = Embeddings {
            cls_token: ctx.randn((1, 1, width)),
            position_embeddings: ctx.randn((1, (config.image_size / patch).pow(2) + 1, width)),
            projection: Conv2d::new(ctx, config.num_channels, width, patch).stride(patch),
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect();
        let classifier = Linear::new(ctx, width, config.id2label.len());
        Self { embeddings, layers, layernorm: norm(), classifier }
    }

    pub fn from_pretrained(ctx: &Context, checkpoint: &Checkpoint) -> Result<Self> {
        let mut model = Self::new(ctx, &checkpoint.config()?);
        // The hub's files have the module names of transformers 4.
        let state = (checkpoint.state_dict(ctx)?.rename("vit.encoder.layer", "vit.layers")?)
            .rename("**.attention.attention.query", "**.attention.q_proj")?
            .rename("**.attention.attention.key", "**.attention.k_proj")?
            .rename("**.attention.attention.value", "**.attention.v_proj")?
            .rename("**.attention.output.dense", "**.attention.o_proj")?
            .rename("**.intermediate.dense", "**.mlp.fc1")?
            .rename("**.output.dense", "**.mlp.fc2")?;
        model.load_state_dict(&state)?;
        Ok(model)
    }
}

impl Forward for Vit {
    /// From `[batch, channels, height, width]` to the logits of each label.
    fn forward(&self, pixels: &Tensor) -> Tensor {
        let x = self.layers.iter().fold(self.embeddings.forward(pixels), |x, l| l.forward(&x));
        self.classifier.forward(&self.layernorm.forward(&x).select(1, 0))
    }
}
