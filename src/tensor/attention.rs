//! Fused attention.

use super::{Context, Tensor, must};
use crate::DType;
use crate::graph::{Attention, Op};
use crate::layout::broadcast_sizes;

/// The options of [`Tensor::flash_attention`]. By default every query sees every key.
///
/// The queries stand at the positions of the last keys, as they do when keys come from a cache.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(crate) causal: Option<bool>,
    pub(crate) window: Option<usize>,
    pub(crate) mask: Option<Tensor>,
    sinks: Option<Tensor>,
    pub(crate) alibi: Option<f32>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys that come after each query. With a cache this is the default.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal: Some(causal), ..self }
    }

    /// Hides the keys that are `size` or more positions away from each query.
    #[track_caller]
    pub fn window(self, size: usize) -> Self {
        assert!(size > 0, "a window must hold at least the query's own position");
        Self { window: Some(size), ..self }
    }

    /// A mask that broadcasts to `[.., heads, queries, keys]`: Bool, where true takes part, or
    /// floats that are added to the scores.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Attention sinks, as in gpt-oss: a logit for each head, `[heads]`, that joins the denominator
    /// of each softmax and has no value. It is neither scaled nor capped.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// Multiplies the scores by `scale`, in place of `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// ALiBi: lowers each score by the distance to its key, times a slope for each head.
    ///
    /// The smallest slope is `2^-max_bias`. The paper and BLOOM use 8.
    pub fn alibi(self, max_bias: f32) -> Self {
        Self { alibi: Some(max_bias), ..self }
    }

    /// Squashes the scaled scores to `cap * tanh(score / cap)`, before any mask.
    #[track_caller]
    pub fn soft_cap(self, cap: f32) -> Self {
        assert!(cap > 0.0 && cap.is_finite(), "the soft cap is {cap}, but must be positive");
        Self { soft_cap: Some(cap), ..self }
    }

    /// I32 `[rows, queries, 2]`: the keys that each query sees, if row `i` has `ends[i]` of them.
    #[track_caller]
    pub(crate) fn visible_ranges(
        &self,
        context: &Context,
        ends: &[usize],
        queries: usize,
    ) -> Tensor {
        self.ranges_from(context, ends, queries, |end| end - queries as i64)
    }

    /// `first_position` gives the position of a row's first query from the number of its keys.
    #[track_caller]
    fn ranges_from(
        &self,
        context: &Context,
        ends: &[usize],
        queries: usize,
        first_position: impl Fn(i64) -> i64,
    ) -> Tensor {
        assert!(ends.iter().all(|&end| end <= i32::MAX as usize), "attention: 2^31 keys or more");
        let behind =
            self.window.map_or(i64::from(i32::MAX), |size| size.min(i32::MAX as usize) as i64) - 1;
        let ahead = if self.causal == Some(true) { 0 } else { behind };
        must(context.written_by::<i32>(&[ends.len(), queries, 2], |bounds| {
            for (row, &end) in bounds.as_chunks_mut().0.chunks_mut(queries.max(1)).zip(ends) {
                for (range, position) in row.iter_mut().zip(first_position(end as i64)..) {
                    *range = [position - behind, position + ahead + 1]
                        .map(|bound| bound.clamp(0, end as i64) as i32);
                }
            }
        }))
    }
}

impl Tensor {
    /// `softmax(self @ key.T * scale + mask) @ value`, without ever holding all the scores.
    ///
    /// The shapes are `[.., heads, tokens, head_dim]`. Keys and values may have fewer heads, each
    /// of which then serves a group of neighbouring query heads. Sums are taken in F32, and a query
    /// that sees no key gives zeros. Keys and values that are both F16 or both Q8_0 are read as they
    /// are.
    ///
    /// ```
    /// use ggml_torch::{AttentionOptions, Context};
    ///
    /// let ctx = Context::cpu()?;
    /// let (q, kv) = (ctx.randn((1, 8, 5, 16)), ctx.randn((1, 2, 5, 16)));
    /// let mixed = q.flash_attention(&kv, &kv, &AttentionOptions::new().causal(true));
    /// assert_eq!(mixed.sizes(), [1, 8, 5, 16]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn flash_attention(&self, key: &Self, value: &Self, options: &AttentionOptions) -> Self {
        let (_, [_, _, queries, keys]) = self.attention_sizes(key, value);
        let is_bounded = options.causal == Some(true) || options.window.is_some();
        let ranges = if is_bounded {
            Some(options.visible_ranges(&self.context, &[keys], queries))
        } else {
            None
        };
        self.attend(key, value, options, &[keys], ranges.as_ref())
    }

    /// `F.scaled_dot_product_attention`, with `enable_gqa=True`.
    ///
    /// It differs from [`flash_attention`](Self::flash_attention) in one thing: the first query
    /// stands at the position of the **first** key, as with PyTorch's `is_causal`. That matters only
    /// to `causal`, `window` and `alibi`, and only if there are not as many queries as keys.
    #[track_caller]
    pub fn scaled_dot_product_attention(
        &self,
        key: &Self,
        value: &Self,
        options: &AttentionOptions,
    ) -> Self {
        let heads = |x: &Self| if x.dim() > 2 { x.size(-3) } else { 1 };
        let kv_heads = heads(key).max(heads(value));
        let spread = |x: &Self| match x.dim() {
            2.. if heads(x) == 1 && kv_heads > 1 => {
                let outer = &x.sizes()[..x.dim().saturating_sub(3)];
                x.broadcast(&[outer, &[kv_heads, x.size(-2), x.size(-1)]].concat())
            }
            _ => x.clone(),
        };
        let [query, key, value] = [self, key, value].map(spread);
        let (_, [_, _, queries, keys]) = query.attention_sizes(&key, &value);
        let is_bounded = options.causal == Some(true) || options.window.is_some();
        let ranges =
            is_bounded.then(|| options.ranges_from(&self.context, &[keys], queries, |_| 0));
        query.attend(&key, &value, options, &[queries], ranges.as_ref())
    }

    /// The batch sizes, and then the heads, the heads of the keys, the queries and the keys.
    #[track_caller]
    fn attention_sizes(&self, key: &Self, value: &Self) -> (Vec<usize>, [usize; 4]) {
        fn split(sizes: &[usize]) -> Option<(&[usize], [usize; 3])> {
            match *sizes {
                [tokens, width] => Some((&[], [1, tokens, width])),
                [ref batch @ .., heads, tokens, width] => Some((batch, [heads, tokens, width])),
                _ => None,
            }
        }
        let (q, k, v) = (self.sizes(), key.sizes(), value.sizes());
        let fitted = || {
            let ((q_batch, [heads, queries, width]), (k_batch, [kv_heads, keys, k_width])) =
                (split(q)?, split(k)?);
            let (v_batch, [v_heads, values, _]) = split(v)?;
            let batch = broadcast_sizes(&broadcast_sizes(q_batch, k_batch)?, v_batch)?;
            let fits = width == k_width && width > 0 && (kv_heads, keys) == (v_heads, values);
            (fits && heads.is_multiple_of(kv_heads))
                .then(|| (batch.to_vec(), [heads, kv_heads, queries, keys]))
        };
        match fitted() {
            Some(sizes) => sizes,
            None => {
                panic!("attention: queries {q:?}, keys {k:?} and values {v:?} do not fit together")
            }
        }
    }

    /// Attention within `ranges`, which [`AttentionOptions::visible_ranges`] made from `ends`.
    #[track_caller]
    pub(crate) fn attend(
        &self,
        key: &Self,
        value: &Self,
        options: &AttentionOptions,
        ends: &[usize],
        ranges: Option<&Self>,
    ) -> Self {
        let (batch, [heads, kv_heads, queries, keys]) = self.attention_sizes(key, value);
        let (rows, width, rank) =
            (batch.iter().product(), value.size(-1), self.dim().max(key.dim()).max(value.dim()));
        let sizes = [&batch[..], &[heads, queries, width]].concat();
        let sizes = &sizes[sizes.len() - rank..];
        if keys == 0 || sizes.contains(&0) {
            return self.context.zeros_of(DType::F32, sizes);
        }
        let is_read_in_place = matches!(key.dtype(), DType::F16 | DType::Q8_0)
            && [key, value].iter().all(|x| x.dtype() == key.dtype() && x.has_whole_blocks());
        let mut inputs = vec![
            self.floats_only("attention").in_one_batch(&batch, [heads, queries]).contiguous_rows(),
        ];
        for x in [key, value] {
            let x = if is_read_in_place { x.clone() } else { x.floats_only("attention") };
            inputs.push(x.in_one_batch(&batch, [kv_heads, keys]).contiguous_rows());
        }
        let mut mask = None;
        if let Some(given) = &options.mask {
            let scores = [&batch[..], &[heads, queries, keys]].concat();
            let fits = given.layout().broadcast(&scores).is_some();
            assert!(
                fits,
                "attention: a mask of shape {:?} does not broadcast to {scores:?}",
                given.sizes()
            );
            let additive = match given.dtype() {
                DType::Bool => given.if_else(0.0, f32::NEG_INFINITY),
                _ => given.floats_only("attention mask"),
            };
            mask = Some(additive.broadcast(&scores).in_one_batch(&batch, [heads, queries]));
        }
        let mut sinks = options.sinks.clone();
        if let Some(sinks) = &mut sinks {
            *sinks = sinks.shaped("attention", "sinks", &[heads]).contiguous();
        }
        let origins = options.alibi.map(|_| {
            let origins = Vec::from_iter(ends.iter().map(|&end| end as i64 - queries as i64));
            must(self.context.tensor(&origins, ends.len())).broadcast(&[rows])
        });
        let op = Op::Attention(Attention {
            scale: options.scale.unwrap_or((self.size(-1) as f32).sqrt().recip()),
            soft_cap: options.soft_cap,
            alibi: options.alibi,
            masked: mask.is_some(),
            has_sinks: sinks.is_some(),
            bounded: ranges.is_some(),
        });
        let bounds = ranges.map(|ranges| ranges.broadcast(&[rows, queries, 2]));
        inputs.extend([mask, sinks, origins, bounds].into_iter().flatten());
        let mixed =
            Self::apply(op, DType::F32, &[rows, queries, heads, width], &Vec::from_iter(&inputs));
        mixed.transpose(1, 2).reshaped(sizes)
    }

    /// Broadcasts to `[batch.., heads, tokens, _]`, and merges the batch into one dimension.
    #[track_caller]
    fn in_one_batch(&self, batch: &[usize], [heads, tokens]: [usize; 2]) -> Self {
        let tail = [heads, tokens, self.size(-1)];
        self.broadcast(&[batch, &tail].concat())
            .reshaped(&[&[batch.iter().product()], &tail[..]].concat())
    }
}
