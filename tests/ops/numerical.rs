//! The numerical ops and the losses, against what `tests/data/ops/make_numerical.py` recorded and
//! against naive references at sizes that several threads share.

use std::f64::consts::TAU;

use approx::assert_abs_diff_eq;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{Activation, Forward};
use ggml_torch::{DType, Error, StftOptions, Tensor, TriangularOptions};

use crate::recorded::check_with_each_set_of_kernels;
use crate::{context, floats, ints, refusal};

const CASES: &str = include_str!("../data/ops/numerical.jsonl");

#[test]
fn every_op_gives_pytorchs_answers_and_gradients_with_each_set_of_kernels() {
    let (ops, differentiated) = check_with_each_set_of_kernels(CASES);
    assert_eq!((ops, differentiated), (58, 41));
}

#[test]
fn long_transforms_equal_the_defining_sum_and_invert() {
    let ctx = context();
    for len in [400, 509, 1024, 1155] {
        let signals = ctx.randn((90, len));
        let spectra = signals.rfft(-1);
        for (row, bin) in [(0, 0), (41, 7), (89, len / 2)] {
            let mut sum = [0.0; 2];
            for (at, x) in floats(&signals.select(0, row)).into_iter().enumerate() {
                let (sin, cos) = (TAU * (at * bin) as f64 / len as f64).sin_cos();
                sum = [sum[0] + f64::from(x) * cos, sum[1] - f64::from(x) * sin];
            }
            let pair: Vec<f64> = spectra.select(0, row).select(0, bin).to_vec().unwrap();
            assert_abs_diff_eq!(pair[..], sum[..], epsilon = 1e-4);
        }
        assert_abs_diff_eq!(spectra.irfft(len, -1), signals, epsilon = 1e-5);
    }
}

#[test]
fn a_signal_is_restored_from_its_frames_unless_the_windows_miss_a_sample() {
    let ctx = context();
    let (sound, hann) = (ctx.randn((2, 5000)), ctx.hann_window(300, true));
    let options = StftOptions::new(512).hop_length(100).window(&hann);
    assert_abs_diff_eq!(sound.stft(&options).istft(&options, Some(5000)), sound, epsilon = 1e-5);
    let options = options.center(false);
    let error = sound.stft(&options).istft(&options, None).eval().unwrap_err();
    assert_eq!(error.to_string(), "istft: no window covers sample 0");
    assert!(refusal(|| ctx.ones(100).stft(&options)).contains("too short"));
}

#[test]
fn large_systems_products_and_distances_meet_their_definitions() {
    let ctx = context();
    let (a, b) = (ctx.randn((9, 64, 64)) / 16.0, ctx.randn((9, 64, 37)));
    let x = a.solve_triangular(&b, &TriangularOptions::lower().unitriangular(true));
    assert_abs_diff_eq!((a.tril(-1) + ctx.eye(64)).matmul(&x), b, epsilon = 1e-4);

    let factors = ctx.rand((300, 200)) * 0.1 + 0.95;
    assert_abs_diff_eq!(factors.cumprod(0).log(), factors.log().cumsum(0), epsilon = 1e-4);

    let (own, other) = (ctx.randn((3, 70, 20)), ctx.randn((50, 20)));
    for p in [1.0, 2.0, 3.0] {
        let norms = (own.unsqueeze(2) - &other).norm(p, -1);
        assert_abs_diff_eq!(own.cdist(&other, p), norms, epsilon = 1e-4);
    }

    let (sorted, values) =
        (ctx.randint(0, 50, (4, 99)).sort(-1, false).0, ctx.randint(-1, 52, (4, 2000)));
    let below = sorted.unsqueeze(1).lt(values.unsqueeze(2)).sum(-1);
    assert_eq!(sorted.searchsorted(&values, false), below);
}

#[test]
fn powers_and_logarithms_of_whole_exponents_are_exact() {
    let ctx = context();
    let powers = Vec::from_iter((-20..20).map(|exponent| 2f32.powi(exponent)));
    assert_eq!(floats(&ctx.arange(-20..20).exp2()), powers);
    assert_eq!(floats(&ctx.full((), 10).pow(ctx.arange(8)).log10()), floats(&ctx.arange(8)));
}

/// How often each of `0..classes` occurs, as a share.
fn shares(draws: &Tensor, classes: usize) -> Vec<f32> {
    floats(&draws.flatten(0, -1).one_hot(classes).to(DType::F32).mean(0))
}

#[test]
fn random_integers_and_orders_are_uniform_and_repeatable() {
    let ctx = context();
    assert_abs_diff_eq!(shares(&(ctx.randint(-2, 3, 20_000) + 2), 5)[..], [0.2; 5], epsilon = 0.01);
    assert_eq!(ctx.randperm(1000).sort(0, false).0, ctx.arange(1000));
    let firsts = Vec::from_iter((0..4000).map(|_| ctx.randperm(4).select(0, 0)));
    assert_abs_diff_eq!(shares(&Tensor::stack(&firsts, 0), 4)[..], [0.25; 4], epsilon = 0.025);
    let draw = || {
        ctx.manual_seed(1);
        [ctx.randint(0, i64::MAX, 9), ctx.randperm(9), ctx.ones(99).multinomial(9, false)]
    };
    assert_eq!(draw(), draw());
    assert!(refusal(|| ctx.randint(3, 3, 1)).contains("empty"));
}

#[test]
fn categories_are_drawn_by_their_weights() {
    let ctx = context();
    let weights = ctx.tensor(&[5.0, 0.0, 3.0, 2.0], 4).unwrap();
    let expected = [0.5, 0.0, 0.3, 0.2];
    assert_abs_diff_eq!(
        shares(&weights.multinomial(20_000, true), 4)[..],
        expected,
        epsilon = 0.012
    );
    let orders = weights.expand((20_000, 4)).multinomial(4, false);
    assert_abs_diff_eq!(shares(&orders.select(1, 0), 4)[..], expected, epsilon = 0.012);
    let second = shares(&orders.select(1, 1), 4)[0];
    assert_abs_diff_eq!(second, 0.3 * 5.0 / 7.0 + 0.2 * 5.0 / 8.0, epsilon = 0.012);
    assert_eq!(ints(&orders.select(1, 3)), [1; 20_000]);
    assert_eq!(orders.sort(1, false).0, ctx.arange(4).expand((20_000, 4)));

    for unusable in [[0.0, 0.0], [1.0, -0.5], [1.0, f32::NAN], [1.0, f32::INFINITY]] {
        let draws = ctx.tensor(&unusable, 2).unwrap().multinomial(1, true);
        assert!(matches!(draws.eval(), Err(Error::InvalidArgument(_))));
    }
    assert!(refusal(|| weights.multinomial(5, false)).contains("5 of 4"));
}

#[test]
fn narrow_integers_keep_their_values_and_are_checked_on_the_way_out() {
    let ctx = context();
    let (pixels, samples) = (ctx.tensor(&[0u8, 200, 255], 3).unwrap(), [i16::MIN, -1, i16::MAX]);
    assert_eq!(floats(&(&pixels / 255.0)), [0.0, 200.0 / 255.0, 1.0]);
    assert_eq!((&pixels * 0.5).to_vec::<u8>().unwrap(), [0, 100, 127]);
    assert!((&pixels + 1).to_vec::<u8>().is_err() && pixels.to_vec::<i8>().is_err());
    assert_eq!(ctx.tensor(&samples, 3).unwrap().to_vec::<i16>().unwrap(), samples);

    let entry = |name, dtype, len, start| {
        let offsets = format!("[{start},{}]", start + 2);
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{len}],"data_offsets":{offsets}}}"#)
    };
    let entries = [entry("a", "U8", 2, 0), entry("b", "I8", 2, 2), entry("c", "I16", 1, 4)];
    let (header, file) =
        (format!("{{{}}}", entries.join(",")), tempfile::NamedTempFile::new().unwrap());
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[1, 255].repeat(3)];
    std::fs::write(&file, parts.concat()).unwrap();
    let stored = Checkpoint::open(file.path()).unwrap().state_dict(&ctx).unwrap();
    assert_eq!(stored.get("a").unwrap().to_vec::<u8>().unwrap(), [1, 255]);
    assert_eq!(stored.get("b").unwrap().to_vec::<i8>().unwrap(), [1, -1]);
    assert_eq!(stored.get("c").unwrap().to_vec::<i16>().unwrap(), [-255]);
}

#[test]
fn activations_answer_to_transformers_names() {
    let x = context().linspace(-8, 8, 9);
    let named = |name: &str| serde_json::from_value::<Activation>(name.into()).unwrap().forward(&x);
    assert_eq!(named("quick_gelu"), x.quick_gelu());
    assert_eq!(named("relu6"), x.clamp(0, 6));
    assert_eq!(Activation::Hardtanh(-3.0, 1.0).forward(&x), x.clamp(-3, 1));
    assert_abs_diff_eq!(Activation::LogSigmoid.forward(&x), x.sigmoid().log(), epsilon = 1e-5);
}
