//! The attention layer.

use crate::nn::{Forward, LayerCache, Linear, Module};
use crate::{AttentionOptions, Context, DType, RopeConfig, Tensor};

/// Attention with its four projections, on `[batch, tokens, embed_dim]`.
///
/// It also loads the state dict of `torch.nn.MultiheadAttention`, with its packed `in_proj_weight`.
///
/// ```
/// use ggml_torch::nn::{KvCache, MultiheadAttention};
/// use ggml_torch::{AttentionOptions, Context, Pairing, RopeConfig};
///
/// let ctx = Context::cpu()?;
/// let rope = RopeConfig::new(Pairing::Halves, 8, 10_000.0);
/// let attention = MultiheadAttention::new(&ctx, 32, 4).kv_heads(2).rope(rope);
/// let (x, options) = (ctx.randn((1, 5, 32)), AttentionOptions::new().causal(true));
///
/// let at_once = attention.forward(&x, &x, &x, &options);
/// let mut cache = KvCache::new();
/// let cached = attention.forward_cached(&x, &ctx.arange(5), cache.layer(0), &options);
/// approx::assert_abs_diff_eq!(at_once, cached, epsilon = 1e-2);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
#[must_use]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// Makes the queries.
    pub q_proj: Linear,
    /// Makes the keys.
    pub k_proj: Linear,
    /// Makes the values.
    pub v_proj: Linear,
    /// Mixes the heads.
    pub out_proj: Linear,
    head_dim: usize,
    rope: Option<RopeConfig>,
}

/// What the projections are made from.
struct Sizes {
    embed_dim: usize,
    key_dim: usize,
    value_dim: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    bias: bool,
}

impl MultiheadAttention {
    /// A layer with biases, whose heads share `embed_dim` evenly. It is initialised as in PyTorch.
    #[track_caller]
    pub fn new(ctx: &Context, embed_dim: usize, heads: usize) -> Self {
        let divides = embed_dim > 0 && embed_dim.is_multiple_of(heads);
        assert!(divides, "MultiheadAttention: {heads} heads do not divide a width of {embed_dim}");
        Self::with_head_dim(ctx, embed_dim, heads, embed_dim / heads)
    }

    /// Like [`new`](Self::new), with heads of any size.
    #[track_caller]
    pub fn with_head_dim(ctx: &Context, embed_dim: usize, heads: usize, head_dim: usize) -> Self {
        assert!(
            heads > 0 && head_dim > 0,
            "MultiheadAttention: {heads} heads of {head_dim} are empty"
        );
        let (key_dim, value_dim) = (embed_dim, embed_dim);
        Self::build(
            ctx,
            Sizes { embed_dim, key_dim, value_dim, heads, kv_heads: heads, head_dim, bias: true },
            None,
        )
    }

    /// Has groups of query heads share each of `kv_heads` heads of keys and values.
    #[track_caller]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let sizes = self.sizes();
        assert!(
            sizes.heads.is_multiple_of(kv_heads),
            "MultiheadAttention: {kv_heads} does not divide {} heads",
            sizes.heads
        );
        Self::build(self.q_proj.weight.context(), Sizes { kv_heads, ..sizes }, self.rope)
    }

    /// The widths of the inputs that keys and values are made from: PyTorch's `kdim` and `vdim`.
    pub fn kv_dims(self, key_dim: usize, value_dim: usize) -> Self {
        let sizes = Sizes { key_dim, value_dim, ..self.sizes() };
        Self::build(self.q_proj.weight.context(), sizes, self.rope)
    }

    /// Whether the projections have biases.
    pub fn bias(self, bias: bool) -> Self {
        let sizes = Sizes { bias, ..self.sizes() };
        Self::build(self.q_proj.weight.context(), sizes, self.rope)
    }

    /// Turns queries and keys by their positions.
    pub fn rope(self, config: RopeConfig) -> Self {
        Self { rope: Some(config), ..self }
    }

    fn sizes(&self) -> Sizes {
        let ([width, embed_dim], [kv_width, key_dim]) =
            (self.q_proj.weight.dims(), self.k_proj.weight.dims());
        let (head_dim, value_dim, bias) =
            (self.head_dim, self.v_proj.weight.size(1), self.q_proj.bias.is_some());
        Sizes {
            embed_dim,
            key_dim,
            value_dim,
            heads: width / head_dim,
            kv_heads: kv_width / head_dim,
            head_dim,
            bias,
        }
    }

    fn build(ctx: &Context, sizes: Sizes, rope: Option<RopeConfig>) -> Self {
        let Sizes { embed_dim, key_dim, value_dim, head_dim, .. } = sizes;
        let (width, kv_width) = (sizes.heads * head_dim, sizes.kv_heads * head_dim);
        let zero_bias = |outputs: usize| sizes.bias.then(|| ctx.zeros(outputs));
        // Xavier's bound, for the three as one matrix where PyTorch stores them so.
        let is_packed = key_dim == embed_dim && value_dim == embed_dim;
        let projection = |inputs: usize, outputs: usize| {
            let bound = (6.0
                / (inputs + if is_packed { width + 2 * kv_width } else { outputs }) as f32)
                .sqrt();
            let mut layer = Linear::new(ctx, inputs, outputs);
            (layer.weight, layer.bias) =
                (ctx.rand((outputs, inputs)) * (2.0 * bound) - bound, zero_bias(outputs));
            layer
        };
        let mut out_proj = Linear::new(ctx, width, embed_dim);
        out_proj.bias = zero_bias(embed_dim);
        let (k_proj, v_proj) = (projection(key_dim, kv_width), projection(value_dim, kv_width));
        Self { q_proj: projection(embed_dim, width), k_proj, v_proj, out_proj, head_dim, rope }
    }

    /// Self-attention when all three inputs are one tensor, and otherwise cross-attention.
    ///
    /// With RoPE, the positions of each input count from 0.
    #[track_caller]
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Tensor {
        self.attend(query, &self.key_value_heads(key, value), options)
    }

    /// The heads of the keys and values, which [`attend`](Self::attend) can use again and again.
    ///
    /// A decoder projects the encoder's output once in this way, and not for every token.
    #[track_caller]
    pub fn project(&self, key: &Tensor, value: &Tensor) -> (Tensor, Tensor) {
        self.project_as(key, value, DType::F32)
    }

    /// [`project`](Self::project), kept as `dtype`. A decoder reads all of them for each token, so
    /// F16 makes that about twice as fast. Q8_0 needs heads that are a multiple of 32.
    ///
    /// ```
    /// use ggml_torch::{AttentionOptions, Context, DType, nn::MultiheadAttention};
    ///
    /// let (ctx, all) = (Context::cpu()?, AttentionOptions::new());
    /// let layer = MultiheadAttention::new(&ctx, 64, 2);
    /// let (audio, token) = (ctx.randn((1, 100, 64)), ctx.randn((1, 1, 64)));
    /// let kept = layer.project_as(&audio, &audio, DType::F16);
    /// let exact = layer.forward(&token, &audio, &audio, &all);
    /// approx::assert_abs_diff_eq!(layer.attend(&token, &kept, &all), exact, epsilon = 1e-3);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn project_as(&self, key: &Tensor, value: &Tensor, dtype: DType) -> (Tensor, Tensor) {
        // Each head's rows lie together, so that attention reads memory in order.
        let (keys, values) = self.key_value_heads(key, value);
        (keys.to(dtype).contiguous(), values.to(dtype).contiguous())
    }

    #[track_caller]
    fn key_value_heads(&self, key: &Tensor, value: &Tensor) -> (Tensor, Tensor) {
        let keys = self.turned(self.heads(&self.k_proj, key), &from_zero(key));
        (keys, self.heads(&self.v_proj, value))
    }

    /// Cross-attention of `query` over keys and values from [`project`](Self::project).
    #[track_caller]
    pub fn attend(
        &self,
        query: &Tensor,
        (keys, values): &(Tensor, Tensor),
        options: &AttentionOptions,
    ) -> Tensor {
        let queries = self.turned(self.heads(&self.q_proj, query), &from_zero(query));
        self.mix(&queries.flash_attention(keys, values, options))
    }

    /// Causal self-attention of `x` and of the earlier tokens in `cache`, to which `x` is added.
    #[track_caller]
    pub fn forward_cached(
        &self,
        x: &Tensor,
        positions: &Tensor,
        cache: &mut LayerCache,
        options: &AttentionOptions,
    ) -> Tensor {
        let q = self.turned(self.heads(&self.q_proj, x), positions);
        let k = self.turned(self.heads(&self.k_proj, x), positions);
        self.mix(&cache.attend_with(&q, &k, &self.heads(&self.v_proj, x), options))
    }

    /// Projects an encoder's output, and keeps it in `cache` for
    /// [`forward_cross`](Self::forward_cross).
    #[track_caller]
    pub fn set_cross(&self, encoded: &Tensor, cache: &mut LayerCache) {
        let (keys, values) = self.key_value_heads(encoded, encoded);
        cache.set_cross(&keys, &values);
    }

    /// Cross-attention of `x`, at `positions`, over what [`set_cross`](Self::set_cross) kept.
    #[track_caller]
    pub fn forward_cross(
        &self,
        x: &Tensor,
        positions: &Tensor,
        cache: &LayerCache,
        options: &AttentionOptions,
    ) -> Tensor {
        self.mix(&cache.attend_cross(&self.turned(self.heads(&self.q_proj, x), positions), options))
    }

    #[track_caller]
    fn heads(&self, projection: &Linear, x: &Tensor) -> Tensor {
        let y = projection.forward(x);
        let outer = &y.sizes()[..y.dim() - 1];
        y.reshape([outer, &[y.size(-1) / self.head_dim, self.head_dim]].concat()).transpose(-3, -2)
    }

    #[track_caller]
    fn turned(&self, heads: Tensor, positions: &Tensor) -> Tensor {
        match &self.rope {
            Some(rope) => heads.rope(positions, rope),
            None => heads,
        }
    }

    #[track_caller]
    fn mix(&self, heads: &Tensor) -> Tensor {
        self.traced(self.out_proj.forward(&heads.transpose(-3, -2).flatten(-2, -1)))
    }
}

#[track_caller]
fn from_zero(tokens: &Tensor) -> Tensor {
    tokens.context().arange(tokens.size(-2))
}
