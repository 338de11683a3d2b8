//! Attention, RoPE and the cache, on every kind of device, against f64 arithmetic.

use ggml_torch::nn::KvCache;
use ggml_torch::{AttentionOptions, DType, Pairing, RopeConfig};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::naive::{Array, softmax};
use crate::support::{assert_close, every_target, values};

/// `adjust` gets a scaled score, and its batch, head, query and key.
fn attention(
    [q, k, v]: [&Array; 3],
    sinks: Option<&Array>,
    adjust: impl Fn(f64, [usize; 4]) -> f64,
) -> Array {
    let (group, keys, width) = (q.sizes[1] / k.sizes[1], k.sizes[2], q.sizes[3]);
    let mut data = Vec::new();
    Array::from_fn(&q.sizes[..3], |i| {
        let [b, h, t] = [i[0], i[1], i[2]];
        let score = |key| {
            let products = (0..width).map(|d| q.at(&[b, h, t, d]) * k.at(&[b, h / group, key, d]));
            adjust(products.sum::<f64>() / (width as f64).sqrt(), [b, h, t, key])
        };
        let weights =
            softmax(&Vec::from_iter((0..keys).map(score).chain(sinks.map(|x| x.data[h]))));
        let mix =
            |d| (0..keys).map(|key| weights[key] * v.at(&[b, h / group, key, d])).sum::<f64>();
        data.extend((0..v.sizes[3]).map(mix));
        0.0
    });
    Array { sizes: [&q.sizes[..3], &v.sizes[3..]].concat(), data }
}

#[test]
fn attention_follows_its_options() {
    for (ctx, device) in every_target() {
        for seed in 0..120 {
            let rng = &mut Pcg64Mcg::seed_from_u64(seed);
            let (batch, kv_heads) = (rng.random_range(1..3), rng.random_range(1..3));
            let heads = kv_heads << rng.random_range(0..3);
            let queries = [1, 1, 3, 17, 70][rng.random_range(0..5)];
            let keys = queries + rng.random_range(0..40);
            let width = [8, 20, 64][rng.random_range(0..3)];
            let q = Array::random(&[batch, heads, queries, width], rng);
            let [k, v] = [(); 2].map(|()| Array::random(&[batch, kv_heads, keys, width], rng));
            let bias = Array::random(&[batch, 1, queries, keys], rng);
            let [causal, windowed, capped, alibi, masked, half] =
                [(); 6].map(|()| rng.random_bool(0.35));

            let mut options = AttentionOptions::new().causal(causal);
            options = if windowed { options.window(5) } else { options };
            options = if capped { options.soft_cap(2.0) } else { options };
            options = if alibi { options.alibi(8.0) } else { options };
            options = if masked { options.mask(&bias.tensor(&ctx)) } else { options };
            let sinks =
                Some(Array::random(&[heads], rng).map(|x| 4.0 * x)).filter(|_| seed % 2 == 0);
            if let Some(sinks) = &sinks {
                options = options.sinks(&sinks.tensor(&ctx));
            }
            let expected =
                attention([&q, &k, &v], sinks.as_ref(), |mut score, [b, h, query, key]| {
                    let back = (keys - queries + query) as f64 - key as f64;
                    if causal && back < 0.0 || windowed && back.abs() >= 5.0 {
                        return f64::NEG_INFINITY;
                    }
                    score = if capped { 2.0 * (score / 2.0).tanh() } else { score };
                    let slope = 2f64.powf(-8.0 * (h + 1) as f64 / heads as f64);
                    score -= if alibi { slope * back.abs() } else { 0.0 };
                    score + if masked { bias.at(&[b, 0, query, key]) } else { 0.0 }
                });

            let dtype = if half { DType::F16 } else { DType::F32 };
            let [k, v] = [k, v].map(|x| x.tensor(&ctx).to(dtype).to_device(&device));
            let mixed = q.tensor(&ctx).to_device(&device).flash_attention(&k, &v, &options);
            let what = || format!("seed {seed} on {device:?}");
            assert_close(&values(&mixed), &expected.data, if half { 3e-3 } else { 1e-4 }, what);
        }
    }
}

#[test]
fn a_cache_that_grows_forks_and_is_cut_gives_the_whole_attention() {
    let rng = &mut Pcg64Mcg::seed_from_u64(1);
    let [q, k, v] = [4, 2, 2].map(|heads| Array::random(&[1, heads, 300, 64], rng));
    let causal = |score, [_, _, query, key]: [usize; 4]| match key > query {
        true => f64::NEG_INFINITY,
        false => score,
    };
    let sinks = Array::random(&[4], rng).map(|x| 2.0 * x);
    let expected = attention([&q, &k, &v], Some(&sinks), causal);
    for (ctx, device) in every_target() {
        let whole = expected.tensor(&ctx);
        let inputs = [&q, &k, &v].map(|x| x.tensor(&ctx).to_device(&device));
        ctx.eval(&inputs).unwrap();
        let options = AttentionOptions::new().sinks(&sinks.tensor(&ctx));
        let step = |cache: &mut KvCache, count: usize| {
            let start = cache.len();
            let [q, k, v] = inputs.each_ref().map(|x| x.narrow(2, start, count));
            let mixed = cache.layer(0).attend_with(&q, &k, &v, &options);
            let expected = whole.narrow(2, start, count).to_vec::<f32>().unwrap();
            let expected: Vec<_> = expected.into_iter().map(f64::from).collect();
            assert_close(&values(&mixed), &expected, 3e-3, || format!("{start} on {device:?}"));
        };
        for dtype in [DType::F16, DType::F32] {
            let mut cache = KvCache::with_dtype(dtype).unwrap();
            [100, 1, 1, 150, 1].into_iter().for_each(|count| step(&mut cache, count));
            let mut fork = cache.clone();
            cache.truncate(50).unwrap();
            let other = inputs.each_ref().map(|x| x.narrow(2, 200, 9));
            cache.layer(0).attend(&other[0], &other[1], &other[2]).eval().unwrap();
            [1, 1, 1, 1, 30].into_iter().for_each(|count| step(&mut fork, count));
            cache.truncate(50).unwrap();
            step(&mut cache, 2);
            cache.reset();
            step(&mut cache, 7);
        }
    }
}

#[test]
fn q8_0_keys_and_values_are_read_as_what_they_stand_for() {
    let rng = &mut Pcg64Mcg::seed_from_u64(4);
    for (queries, width, masked) in
        [(1, 64, false), (70, 256, false), (3, 96, true), (20, 512, true)]
    {
        let q = Array::random(&[2, 4, queries, width], rng);
        let bias = Array::random(&[1, 1, 1, 90], rng).map(|x| if masked { x } else { 0.0 });
        for (ctx, device) in every_target() {
            let stored = [(); 2].map(|()| ctx.randn((2, 2, 90, width)).to(DType::Q8_0));
            let [k, v] = stored.each_ref().map(|x| Array {
                sizes: x.sizes().to_vec(),
                data: values(x).into_iter().map(f64::from).collect(),
            });
            let expected = attention([&q, &k, &v], None, |score, i| score + bias.data[i[3]]);
            let mut options = AttentionOptions::new();
            options = if masked { options.mask(&bias.tensor(&ctx)) } else { options };
            let [k, v] = stored.map(|x| x.to_device(&device));
            let mixed = q.tensor(&ctx).flash_attention(&k, &v, &options);
            // A device may round the queries to bytes too.
            let tolerance = if device.name() == "CPU" { 1e-5 } else { 2e-2 };
            assert_close(&values(&mixed), &expected.data, tolerance, || format!("{device:?}"));
        }
    }
}

#[test]
fn one_query_over_8192_ones_in_an_f16_cache_gives_one() {
    for (ctx, device) in every_target() {
        let ones = ctx.ones((1, 1, 8192, 64)).to(DType::F16).to_device(&device);
        let query = ctx.zeros((1, 1, 1, 64)).to_device(&device);
        let mixed = query.flash_attention(&ones, &ones, &AttentionOptions::new());
        assert_close(&values(&mixed), &[1.0; 64], 1e-3, || format!("{device:?}"));
    }
}

#[test]
fn rope_turns_either_pairing_in_part_or_whole() {
    let x = Array::random(&[2, 3, 4, 16], &mut Pcg64Mcg::seed_from_u64(2));
    let positions = [0i64, 1, 2, 3, 7, 100, 5, 40];
    for (ctx, device) in every_target() {
        for (halves, dims) in [(true, 16), (false, 16), (true, 8), (false, 6)] {
            let expected = Array::from_fn(&x.sizes, |i| {
                let (d, pairs) = (i[3], dims / 2);
                if d >= dims {
                    return x.at(i);
                }
                let (pair, is_first) =
                    if halves { (d % pairs, d < pairs) } else { (d / 2, d % 2 == 0) };
                let gap = if halves { pairs } else { 1 };
                let other = if is_first { -x.along(i, 3, d + gap) } else { x.along(i, 3, d - gap) };
                let frequency = 1e4f64.powf(-2.0 * pair as f64 / dims as f64) / 2.0;
                let angle = positions[i[0] * 4 + i[2]] as f64 * frequency;
                x.at(i) * angle.cos() + other * angle.sin()
            });
            let pairing = if halves { Pairing::Halves } else { Pairing::Interleaved };
            let config = RopeConfig::new(pairing, dims, 1e4).linear(2.0);
            let positions = ctx.tensor(&positions, (2, 4)).unwrap();
            let turned = x.tensor(&ctx).to_device(&device).rope(&positions, &config);
            assert_close(&values(&turned), &expected.data, 1e-4, || format!("{device:?}"));
        }
    }
}

#[test]
fn the_values_may_be_part_of_the_keys_as_in_latent_attention() {
    let rng = &mut Pcg64Mcg::seed_from_u64(3);
    let keys = Array::random(&[2, 1, 70, 576], rng);
    let latents = Array::from_fn(&[2, 1, 70, 512], |i| keys.at(i));
    let targets = every_target();
    for queries in [1, 66] {
        let q = Array::random(&[2, 2, queries, 576], rng);
        let causal = |score, [_, _, query, key]: [usize; 4]| match key + queries > query + 70 {
            true => f64::NEG_INFINITY,
            false => score,
        };
        let expected = attention([&q, &keys, &latents], None, causal);
        for ((ctx, device), dtype) in
            targets.iter().flat_map(|x| [(x, DType::F16), (x, DType::F32)])
        {
            let k = keys.tensor(ctx).to(dtype).to_device(device);
            let options = AttentionOptions::new().causal(true);
            let mixed = q.tensor(ctx).flash_attention(&k, &k.narrow(3, 0, 512), &options);
            assert_close(&values(&mixed), &expected.data, 3e-3, || {
                format!("{dtype} on {device:?}")
            });
        }
    }
}
