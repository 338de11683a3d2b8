//! What a cache holds and forgets, on every kind of device.

use ggml_torch::DType::{self, F16, F32, Q8_0};
use ggml_torch::nn::KvCache;
use ggml_torch::{AttentionOptions, Context, Tensor};

use crate::support::{assert_close, every_target, values};

/// Causal attention in f64 of the last `count` of `x`'s tokens, which are queries and keys alike.
/// The values are their first `value_dim` elements.
fn attention(x: &Tensor, count: usize, value_dim: usize, window: usize) -> Vec<f64> {
    let [_, _, tokens, width] = x.dims();
    let (data, mut mixed) = (Vec::from_iter(values(x).into_iter().map(f64::from)), Vec::new());
    for head in data.chunks(tokens * width) {
        let rows = Vec::from_iter(head.chunks(width));
        for query in tokens - count..tokens {
            let seen = &rows[(query + 1).saturating_sub(window)..=query];
            let score = |key: &&[f64]| key.iter().zip(rows[query]).map(|(a, b)| a * b).sum::<f64>();
            let weights = seen.iter().map(|key| (score(key) / (width as f64).sqrt()).exp());
            let weights = Vec::from_iter(weights);
            let mix = |at| seen.iter().zip(&weights).map(|(key, w)| key[at] * w).sum::<f64>();
            mixed.extend((0..value_dim).map(|at| mix(at) / weights.iter().sum::<f64>()));
        }
    }
    mixed
}

fn tokens(ctx: &Context, count: usize) -> Tensor {
    ctx.rand((2, 2, count, 64)) - 0.5
}

fn tolerance(dtype: DType) -> f64 {
    if dtype == Q8_0 { 5e-3 } else { 3e-3 }
}

#[test]
fn values_that_were_cut_off_do_not_reach_the_next_sequence() {
    for (ctx, device) in every_target() {
        for dtype in [F16, F32, Q8_0] {
            for (kept, poisoned, count) in [(0, 9, 1), (0, 300, 70), (5, 2, 1), (250, 90, 64)] {
                for poison in [f32::NAN, f32::INFINITY, 1e30] {
                    let x = tokens(&ctx, kept + count + 1).to_device(&device);
                    let mut cache = KvCache::with_dtype(dtype).unwrap();
                    let add =
                        |cache: &mut KvCache, x: Tensor| values(&cache.layer(0).attend(&x, &x, &x));
                    add(&mut cache, x.narrow(2, 0, kept));
                    add(&mut cache, (tokens(&ctx, poisoned) * poison).to_device(&device));
                    cache.truncate(kept).unwrap();
                    for (start, count) in [(kept, count), (kept + count, 1)] {
                        let expected =
                            attention(&x.narrow(2, 0, start + count), count, 64, usize::MAX);
                        let what = || format!("{poison} after {kept} in {dtype} on {device:?}");
                        assert_close(
                            &add(&mut cache, x.narrow(2, start, count)),
                            &expected,
                            tolerance(dtype),
                            what,
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn latent_and_shared_keys_give_the_whole_attention() {
    for (ctx, device) in every_target() {
        for (dtype, value_dim) in [(F16, 64), (F16, 40), (F32, 24), (Q8_0, 32), (Q8_0, 40)] {
            let x = tokens(&ctx, 290).to_device(&device);
            let (mut cache, all) = (KvCache::with_dtype(dtype).unwrap(), AttentionOptions::new());
            for count in [70, 1, 3, 180, 1, 1, 1, 33] {
                let so_far = x.narrow(2, 0, cache.len() + count);
                let new = x.narrow(2, cache.len(), count);
                let own = cache.layer(0).attend_latent(&new, &new, value_dim, &all);
                let shared = cache.layer(0).attend_shared(&new, &all.clone().window(6));
                ctx.eval([&own, &shared]).unwrap();
                for (mixed, window) in [(own, usize::MAX), (shared, 6)] {
                    let expected = attention(&so_far, count, value_dim, window);
                    let what = || format!("{value_dim} of {dtype} on {device:?}");
                    assert_close(&values(&mixed), &expected, tolerance(dtype), what);
                }
            }
        }
    }
}

#[test]
fn a_q8_0_cache_slides_its_window_and_forks() {
    for (ctx, device) in every_target() {
        let x = tokens(&ctx, 700).to_device(&device);
        let step = |cache: &mut KvCache, count: usize| {
            let (so_far, new) =
                (x.narrow(2, 0, cache.len() + count), x.narrow(2, cache.len(), count));
            let mixed =
                cache.layer(0).attend_with(&new, &new, &new, &AttentionOptions::new().window(9));
            let what = || format!("{:?} on {device:?}", so_far.sizes());
            assert_close(&values(&mixed), &attention(&so_far, count, 64, 9), tolerance(Q8_0), what);
        };
        let mut cache = KvCache::with_dtype(Q8_0).unwrap();
        [250, 1, 3, 70, 1, 300, 1].into_iter().for_each(|count| step(&mut cache, count));
        let mut fork = cache.clone();
        cache.truncate(600).unwrap();
        let other = tokens(&ctx, 20).to_device(&device);
        values(&cache.layer(0).attend_with(
            &other,
            &other,
            &other,
            &AttentionOptions::new().window(9),
        ));
        [1, 1, 30].into_iter().for_each(|count| step(&mut fork, count));
    }
}

#[test]
fn a_q8_0_cache_rounds_as_ggml_does_and_keeps_other_widths_in_f16() {
    for (ctx, device) in every_target() {
        // Integers up to 127 are exact, and the first token's attention is its own value.
        let first = |width: usize, fraction: f32| {
            let x = (ctx.arange(width) % 32 * 4 + 3) - fraction * ctx.arange(width).eq(5);
            let x = x.reshape((1, 1, 1, width)).to_device(&device);
            values(&KvCache::with_dtype(Q8_0).unwrap().layer(0).attend(&(&x * 0.0), &x, &x))[5]
        };
        assert_eq!([first(64, 0.25), first(64, 0.75), first(48, 0.25)], [23.0, 22.0, 22.75]);
    }
}

#[test]
fn nan_in_a_q8_0_cache_reaches_the_tokens_that_see_it() {
    for (ctx, _) in &every_target()[..2] {
        let x = tokens(ctx, 40);
        let spoiled = x.index_put(ggml_torch::s![.., .., 30, 3], f32::NAN);
        let mixed = KvCache::with_dtype(Q8_0).unwrap().layer(0).attend(&x, &x, &spoiled);
        let is_nan = Vec::from_iter(values(&mixed.sum([0, 1, 3])).into_iter().map(f32::is_nan));
        assert_eq!(is_nan, [&[false; 30][..], &[true; 10]].concat());
    }
}
