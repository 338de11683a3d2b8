//! What a cache holds and forgets, on every kind of device.

use ggml_torch::nn::KvCache;
use ggml_torch::{AttentionOptions, Context, DType, Tensor};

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

#[test]
fn values_that_were_cut_off_do_not_reach_the_next_sequence() {
    for (ctx, device) in every_target() {
        for dtype in [DType::F16, DType::F32] {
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
                            3e-3,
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
        for (dtype, value_dim) in [(DType::F16, 64), (DType::F16, 40), (DType::F32, 24)] {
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
                    assert_close(&values(&mixed), &expected, 3e-3, what);
                }
            }
        }
    }
}
