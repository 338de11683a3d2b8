//! Faults that users of similar libraries met.

use approx::assert_abs_diff_eq;
use ggml_torch::nn::{Embedding, Forward, KvCache};
use ggml_torch::{ConvOptions, Error, Tensor, s};

use crate::{context, floats, ints, refusal};

#[test]
fn ops_take_transposed_sliced_and_expanded_inputs() {
    let x = context().arange(12.0).reshape((3, 4));
    assert_eq!(x.index(s![.., ..2]).t().sum(..).item::<f32>().unwrap(), 27.0);

    let ops: [fn(&Tensor) -> Tensor; 14] = [
        |x| x.exp(),
        |x| x * x + 1,
        |x| x.gt(4).if_else(x, -x),
        |x| x.sum(0),
        |x| x.amax(-1),
        |x| x.argmin(0),
        |x| x.cumsum(1),
        |x| x.softmax(0),
        |x| x.layer_norm(x.size(-1), None, None, 1e-5),
        |x| x.matmul(&x.t()),
        |x| x.sort(0, true).0,
        |x| x.index(s![[1, 0]]),
        |x| Tensor::cat(&[x, x], 1),
        |x| x.unsqueeze(0).conv1d(&x.unsqueeze(0), None, &ConvOptions::new().padding(1)),
    ];
    for view in [x.t(), x.index(s![1.., 1..;2]), x.index(s![.., ..1]).expand((3, 5))] {
        let dense = x.context().tensor(&floats(&view), view.sizes()).unwrap();
        for op in ops {
            assert_abs_diff_eq!(op(&view), op(&dense), epsilon = 1e-5);
        }
    }
}

#[test]
fn a_cyclic_permutation_is_pytorchs() {
    let x = context().arange(24).reshape((2, 3, 4)).permute((2, 0, 1));
    assert_eq!(x.sizes(), [4, 2, 3]);
    assert_eq!(ints(&x), Vec::from_iter((0..24).map(|at| at % 6 * 4 + at / 6)));
}

#[test]
fn operands_broadcast_on_both_sides_and_never_tile() {
    let ctx = context();
    assert!(refusal(|| ctx.ones(4) + ctx.ones(2)).contains("[4] and [2]"));
    assert_eq!((ctx.ones((3, 1)) + ctx.ones((1, 4))).sizes(), [3, 4]);
}

#[test]
fn a_wrong_product_names_both_shapes_and_the_callers_line() {
    let ctx = context();
    let (thread, (sender, places)) = (std::thread::current().id(), std::sync::mpsc::channel());
    let others = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.location() {
        Some(at) if std::thread::current().id() == thread => {
            sender.send((at.file().to_owned(), at.line())).unwrap_or_else(|_| others(panic))
        }
        _ => others(panic),
    }));
    let (message, line) = (refusal(|| ctx.ones((2, 3)).matmul(&ctx.ones((4, 5)))), line!());
    let place = { places }.try_recv();
    assert_eq!(place, Ok((file!().to_owned(), line)));
    assert!(message.contains("[2, 3]") && message.contains("[4, 5]"), "{message}");
    assert_eq!(floats(&ctx.ones(3).matmul(&ctx.ones(3))), [3.0]);
}

#[test]
fn too_few_values_for_a_shape_are_an_error() {
    assert!(matches!(context().tensor(&[1.0, 2.0, 3.0], (2, 3)), Err(Error::Shape(_))));
}

#[test]
fn both_gelus_are_exact() {
    let ctx = context();
    assert_abs_diff_eq!(floats(&ctx.new_f32(4.001).gelu_tanh())[0], 4.00093, epsilon = 1e-5);
    let x = ctx.arange((-8.0, 8.001, 0.003));
    for ((x, exact), tanh) in
        floats(&x).into_iter().zip(floats(&x.gelu())).zip(floats(&x.gelu_tanh()))
    {
        let x = f64::from(x);
        let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
        assert_abs_diff_eq!(
            f64::from(exact),
            x / 2.0 * (1.0 + libm::erf(x / 2f64.sqrt())),
            epsilon = 1e-5
        );
        assert_abs_diff_eq!(f64::from(tanh), x / 2.0 * (1.0 + inner.tanh()), epsilon = 1e-5);
    }
}

#[test]
fn clamp_leaves_its_input_alone() {
    let x = context().tensor(&[-2.0, 0.5, 3.0], 3).unwrap();
    assert_eq!(floats(&(x.clamp(0, 1) + &x)), [-2.0, 1.0, 4.0]);
    assert_eq!(floats(&x), [-2.0, 0.5, 3.0]);
}

#[test]
fn argmax_takes_the_first_of_equals() {
    assert_eq!(ints(&context().tensor(&[1.0, 3.0, 3.0, 2.0], 4).unwrap().argmax(0)), [1]);
}

#[test]
fn a_slice_with_a_step_is_read_and_assigned() {
    let ctx = context();
    let (x, nines) = (ctx.arange(8), ctx.tensor(&[9, 9], 2).unwrap());
    assert_eq!(ints(&x.index(s![1..;4])), [1, 5]);
    assert_eq!(ints(&x.index_put(s![1..;4], nines)), [0, 9, 2, 3, 4, 9, 6, 7]);
    assert_eq!(ints(&x), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn choosing_an_infinity_gives_no_nan() {
    let mask = context().tensor(&[true, false], 2).unwrap();
    assert_eq!(floats(&mask.if_else(0.0, f32::NEG_INFINITY)), [0.0, f32::NEG_INFINITY]);
}

#[test]
fn conv1d_keeps_the_batch_and_the_channels_apart() {
    let ctx = context();
    let x = ctx.tensor(&[1.0001, 2.0, 3.0, 10.0, 20.0, 30.0], (2, 1, 3)).unwrap();
    let weight = ctx.tensor(&[1.0, 0.0, 1.0, -2.0], (2, 1, 2)).unwrap();
    let expected = [1.0001, 2.0, -2.9999, -4.0, 10.0, 20.0, -30.0, -40.0];
    let expected = ctx.tensor(&expected, (2, 2, 2)).unwrap();
    assert_abs_diff_eq!(x.conv1d(&weight, None, &ConvOptions::new()), expected, epsilon = 1e-5);
}

#[test]
fn an_index_past_the_table_is_an_error_whether_given_or_computed() {
    let ctx = context();
    let table = Embedding::new(&ctx, 5, 4);
    for index in [ctx.full(1, 5), ctx.arange(6.0).argmax(0)] {
        let error = table.forward(&index).eval().unwrap_err();
        assert!(matches!(error, Error::IndexOutOfRange { index: 5, size: 5, .. }), "{error}");
    }
    assert!(table.forward(&ctx.full(1, 4)).eval().is_ok());
}

#[test]
fn one_query_over_a_long_f16_cache_adds_up_in_f32() {
    let (ctx, mut cache) = (context(), KvCache::new());
    let (zeros, ones) = (ctx.zeros((1, 1, 8191, 16)), ctx.ones((1, 1, 8191, 16)));
    cache.layer(0).attend(&zeros, &zeros, &ones).eval().unwrap();
    let (zero, one) = (zeros.narrow(2, 0, 1), ones.narrow(2, 0, 1));
    assert_abs_diff_eq!(cache.layer(0).attend(&zero, &zero, &one), one, epsilon = 1e-3);
}
