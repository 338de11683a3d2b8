//! Ops that carry a state of fixed size from token to token.
//!
//! Each result has the new state as its last input. So the state gets its value in the same run, and
//! does not wait, pending, with a prompt's activations behind it.

use super::Tensor;
use crate::DType::F32;
use crate::graph::{Op, Recurrence};

impl Tensor {
    /// A depthwise convolution along the tokens, in which each sees only itself and those before.
    ///
    /// `self` and the result are `[batch, tokens, channels]`. `weight` is `[channels, kernel]`, with
    /// the current token's tap last, and `bias` is `[channels]`. `state` is
    /// `[batch, kernel - 1, channels]` and holds the inputs before these: zeros at the start.
    /// The second result is the state for the next call.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let x = ctx.tensor(&[1.0, 2.0, 3.0], (1, 3, 1))?;
    /// let weight = ctx.tensor(&[10.0, 1.0], (1, 2))?;
    /// let (y, state) = x.causal_conv1d(&weight, None, &ctx.zeros((1, 1, 1)));
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 12.0, 23.0]);
    /// assert_eq!(state.to_vec::<f32>()?, [3.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn causal_conv1d(&self, weight: &Self, bias: Option<&Self>, state: &Self) -> (Self, Self) {
        const OP: &str = "causal_conv1d";
        let (&[batch, tokens, channels], &[_, kernel @ (1..)]) = (self.sizes(), weight.sizes())
        else {
            panic!(
                "{OP}: expected [batch, tokens, channels] and a weight [channels, kernel], but the shapes are {:?} and {:?}",
                self.sizes(),
                weight.sizes()
            );
        };
        let (x, past) = (self.floats_only(OP), kernel - 1);
        let weight = weight.shaped(OP, "weight", &[channels, kernel]);
        let mut bias = bias.cloned();
        if let Some(bias) = &mut bias {
            *bias = bias.shaped(OP, "bias", &[channels]);
        }
        let state = state.shaped(OP, "state", &[batch, past, channels]);
        if past == 0 || x.numel() == 0 {
            let y = x * weight.select(1, past);
            return (bias.map_or_else(|| y.clone(), |bias| &y + bias), state);
        }
        let after = match tokens.checked_sub(past) {
            Some(start) => x.sliced(1, start, past).deep_clone(),
            None => Self::cat(&[&state.sliced(1, tokens, past - tokens), &x], 1),
        };
        let mut inputs = vec![x.contiguous_rows(), weight.contiguous(), state.contiguous_rows()];
        inputs.extend(bias.as_ref().map(Self::contiguous));
        let inputs = Vec::from_iter(inputs.iter().chain([&after]));
        (Self::apply(Op::CausalConv { biased: bias.is_some() }, F32, x.sizes(), &inputs), after)
    }

    /// The gated delta rule: the linear attention of Gated DeltaNet, Qwen3-Next and Qwen3.5.
    ///
    /// For each token and head, with the state `S`:
    ///
    /// ```text
    /// S = S * exp(decay)
    /// S = S + outer(key, beta * (value - key @ S))
    /// y = query @ S / sqrt(key_dim)
    /// ```
    ///
    /// | Tensor | Shape |
    /// |---|---|
    /// | `self`, the queries, and `key` | `[batch, tokens, key_heads, key_dim]` |
    /// | `value` and the result | `[batch, tokens, heads, value_dim]` |
    /// | `decay`, a logarithm, and `beta` | `[batch, tokens, heads]` |
    /// | `state`, and the second result | `[batch, heads, key_dim, value_dim]` |
    ///
    /// Each key head serves a group of neighbouring heads. Queries and keys are not normalized here.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let (qk, v) = (ctx.ones((1, 2, 1, 1)), ctx.full((1, 2, 1, 1), 8.0));
    /// let (decay, beta) = (ctx.zeros((1, 2, 1)), ctx.full((1, 2, 1), 0.5));
    /// let (y, state) = qk.gated_delta_rule(&qk, &v, &decay, &beta, &ctx.zeros((1, 1, 1, 1)));
    /// assert_eq!(y.to_vec::<f32>()?, [4.0, 6.0]);
    /// assert_eq!(state.to_vec::<f32>()?, [6.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn gated_delta_rule(
        &self,
        key: &Self,
        value: &Self,
        decay: &Self,
        beta: &Self,
        state: &Self,
    ) -> (Self, Self) {
        const OP: &str = "gated_delta_rule";
        let [batch, tokens, heads, key_dim, value_dim] =
            scan_sizes(OP, ("queries", self), ("values", value));
        let inputs = [
            self.floats_only(OP),
            key.shaped(OP, "key", self.sizes()),
            value.floats_only(OP),
            decay.shaped(OP, "decay", &[batch, tokens, heads]),
            beta.shaped(OP, "beta", &[batch, tokens, heads]),
            // In memory it is transposed, as ggml has it.
            state.shaped(OP, "state", &[batch, heads, key_dim, value_dim]).transpose(2, 3),
        ];
        let (y, after) = scan(Recurrence::GatedDelta, inputs);
        (y, after.transpose(2, 3))
    }

    /// The selective scan of Mamba-2, a state-space model (SSM).
    ///
    /// For each token and head, with the state `S`:
    ///
    /// ```text
    /// step = softplus(dt)
    /// S = S * exp(step * a) + outer(step * x, b)
    /// y = S @ c
    /// ```
    ///
    /// | Tensor | Shape |
    /// |---|---|
    /// | `self`, which is `x`, and the result | `[batch, tokens, heads, head_dim]` |
    /// | `dt`, with its bias added | `[batch, tokens, heads]` |
    /// | `a`, which is negative | `[heads]` |
    /// | `b` and `c` | `[batch, tokens, groups, state_dim]` |
    /// | `state`, and the second result | `[batch, heads, head_dim, state_dim]` |
    ///
    /// Each group serves neighbouring heads. The skip term `D * x` is the caller's to add.
    ///
    /// ```
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let (x, dt, a) = (ctx.randn((1, 5, 4, 8)), ctx.randn((1, 5, 4)), ctx.full(4, -1.0));
    /// let (b, c) = (ctx.randn((1, 5, 2, 16)), ctx.randn((1, 5, 2, 16)));
    /// let (y, state) = x.selective_scan(&dt, &a, &b, &c, &ctx.zeros((1, 4, 8, 16)));
    /// assert_eq!((y.sizes(), state.sizes()), (x.sizes(), &[1, 4, 8, 16][..]));
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn selective_scan(
        &self,
        dt: &Self,
        a: &Self,
        b: &Self,
        c: &Self,
        state: &Self,
    ) -> (Self, Self) {
        const OP: &str = "selective_scan";
        let [batch, tokens, heads, state_dim, head_dim] = scan_sizes(OP, ("b", b), ("x", self));
        let inputs = [
            c.shaped(OP, "c", b.sizes()),
            b.floats_only(OP),
            self.floats_only(OP),
            a.shaped(OP, "a", &[heads]).broadcast(&[batch, tokens, heads]),
            dt.shaped(OP, "dt", &[batch, tokens, heads]),
            state.shaped(OP, "state", &[batch, heads, head_dim, state_dim]),
        ];
        scan(Recurrence::Selective, inputs)
    }

    /// The values as F32, for an argument of `op` that must have `sizes`.
    #[track_caller]
    pub(super) fn shaped(&self, op: &str, name: &str, sizes: &[usize]) -> Self {
        let own = self.sizes();
        assert!(own == sizes, "{op}: expected {name} of shape {sizes:?}, but it is {own:?}");
        self.floats_only(op)
    }
}

/// The batch, the tokens, the heads, and the widths of the keys and of the values.
#[track_caller]
fn scan_sizes(op: &str, keys: (&str, &Tensor), values: (&str, &Tensor)) -> [usize; 5] {
    match (keys.1.sizes(), values.1.sizes()) {
        (&[b, t, groups, key_dim], &[batch, tokens, heads, value_dim])
            if (b, t) == (batch, tokens) && heads.is_multiple_of(groups) =>
        {
            [batch, tokens, heads, key_dim, value_dim]
        }
        (k, v) => panic!(
            "{op}: {} {k:?} and {} {v:?} are not [batch, tokens, groups, _] and [batch, tokens, a multiple of groups, _]",
            keys.0, values.0
        ),
    }
}

#[track_caller]
fn scan(recurrence: Recurrence, [q, k, v, decay, rate, state]: [Tensor; 6]) -> (Tensor, Tensor) {
    if v.numel() == 0 || state.numel() == 0 {
        return (v.context.zeros_of(F32, v.sizes()), state);
    }
    let (q, k, v) = (q.contiguous_rows(), k.contiguous_rows(), v.contiguous_rows());
    let state = state.contiguous();
    let inputs = [&q, &k, &v, &decay, &rate, &state];
    let after = Tensor::apply(Op::ScanState(recurrence), F32, state.sizes(), &inputs);
    let inputs = [&q, &k, &v, &decay, &rate, &state, &after];
    (Tensor::apply(Op::Scan(recurrence), F32, v.sizes(), &inputs), after)
}
