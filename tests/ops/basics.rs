//! What PyTorch's samples do not reach: other dtypes, making tensors, printing and our spellings.

use approx::assert_abs_diff_eq;
use ggml_torch::{ConvOptions, DType, Error, PoolOptions, Tensor, bf16, f16, s};

use crate::{context, floats, ints, refusal};

#[test]
fn i64_never_passes_through_a_float() {
    let (ctx, big) = (context(), (1i64 << 60) + 1);
    let x = ctx.tensor(&[big, big - 1, -big], 3).unwrap();
    assert_eq!(ints(&(&x + 2)), [big + 2, big + 1, 2 - big]);
    assert_eq!(ints(&x.eq(big)), [1, 0, 0]);
    assert_eq!(ints(&x.cumsum(0)), [big, 2 * big - 1, big - 1]);
    assert_eq!(ints(&x.sort(0, false).0), [-big, big - 1, big]);
    assert_eq!(ints(&x.argmax(0)), [0]);
    assert_eq!(ints(&(x.floor_divide(7) * 7 + &x % 7)), ints(&x));
    assert_eq!(ints(&x.dot(&ctx.tensor(&[1i64, -1, 0], 3).unwrap())), [1]);
    assert_eq!(ints(&x.pad((1, -3), big)), [big]);
    assert_eq!(ints(&x.clamp(0, big - 1).index_put(s![2], big)), [big - 1, big - 1, big]);
    assert!(matches!(x.floor_divide(0).eval(), Err(Error::InvalidArgument(_))));
}

#[test]
fn dtypes_promote_as_in_pytorch_but_floats_give_f32() {
    let ctx = context();
    let of = |dtype| ctx.ones(2).to(dtype);
    let (flag, small, half) = (of(DType::Bool), of(DType::I32), of(DType::F16));
    for (result, dtype) in [
        (&small + 1, DType::I32),
        (&small + &flag, DType::I32),
        (&small + ctx.full((), 1), DType::I32),
        (&small + of(DType::I64), DType::I64),
        (&small * 0.5, DType::F32),
        (&small / &small, DType::F32),
        (&flag + &flag, DType::Bool),
        (&flag + 1, DType::I64),
        (small.sum(0), DType::I64),
        (small.amax(0), DType::I32),
        (small.sign(), DType::I32),
        (&half + &half, DType::F32),
        (half.flip(0).pad((1, 1), 0), DType::F16),
        (half.index_put(s![0], 3), DType::F16),
        (half.zeros_like(), DType::F16),
    ] {
        assert_eq!(result.dtype(), dtype);
        result.eval().unwrap();
    }
    assert!(refusal(|| &small & &flag).contains("bool"));
}

#[test]
fn half_types_are_elements() {
    let ctx = context();
    let halves = [0.1, -65504.0].map(f16::from_f32);
    let x = ctx.tensor(&halves, 2).unwrap();
    assert_eq!((x.dtype(), x.to_vec::<f16>().unwrap()), (DType::F16, halves.to_vec()));
    assert_eq!(x.to_vec::<bf16>().unwrap(), halves.map(|half| bf16::from_f32(half.to_f32())));
}

#[test]
fn ops_on_stored_types_equal_those_on_their_f32_values() {
    let ctx = context();
    let ops: [fn(&Tensor) -> Tensor; 14] = [
        |x| x.t().exp(),
        |x| x.sum(0),
        |x| x.max(0).0,
        |x| x.index(s![[2, -1], 3..;5]),
        |x| x.index(s![[0, 1], [7, 9]]),
        |x| x.index_put(s![1], 0),
        |x| x.flip((0, 1)),
        |x| x.roll(3, 1),
        |x| x.pad((1, 2, 1, 0), 0),
        |x| x.pad_reflect((2, 2)),
        |x| x.triu(1),
        |x| x.diag(1).diag(0),
        |x| x.unsqueeze(0).max_pool2d(&PoolOptions::new(2)),
        |x| x.conv1d(&x.narrow(1, 0, 3).unsqueeze(0), None, &ConvOptions::new().padding(1)),
    ];
    for (dtype, error) in
        [(DType::F16, 4e-3), (DType::BF16, 2e-2), (DType::Q8_0, 2e-2), (DType::Q4_K, 0.4)]
    {
        let x = ctx.randn((4, 256));
        let (stored, values) = (x.to(dtype), x.to(dtype).to(DType::F32));
        assert_abs_diff_eq!(values, x, epsilon = error);
        for (at, op) in ops.iter().enumerate() {
            assert!(
                approx::abs_diff_eq!(op(&stored), op(&values), epsilon = 1e-5),
                "{dtype}: op {at}"
            );
        }
    }
    assert!(refusal(|| ctx.ones(33).to(DType::Q8_0)).contains("multiple of 32"));
}

#[test]
fn tensors_are_made_as_in_pytorch() {
    let ctx = context();
    assert_eq!(floats(&ctx.eye(2)), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(ints(&ctx.arange((5, -1, -2))), [5, 3, 1]);
    assert_eq!(ints(&ctx.arange(10_000).index(s![-1])), [9999]);
    assert_eq!(ints(&(ctx.new_i32(2) + ctx.new_tensor(DType::I32, 2).ones_like())), [3, 3]);
    assert_eq!(ints(&ctx.arange(2).repeat_like(&ctx.zeros((1, 4)))), [0, 1, 0, 1]);
    assert_eq!(floats(&ctx.ones((2, 3)).diag_mask_zero(1)), [1.0, 1.0, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(ints(&ctx.ones((2, 2)).diag_mask_inf(0).isinf()), [0, 1, 0, 0]);

    let (uniform, normal) = (ctx.rand(100_000), ctx.randn(100_000));
    let moments =
        Tensor::stack(&[uniform.mean(0), uniform.var(0), normal.mean(0), normal.var(0)], 0);
    assert_abs_diff_eq!(floats(&moments)[..], [0.5, 1.0 / 12.0, 0.0, 1.0][..], epsilon = 0.02);
    assert_eq!(floats(&context().rand(5)), floats(&context().rand(5)));
}

#[test]
fn printing_is_pytorchs() {
    let ctx = context();
    let x = ctx.arange(4).reshape((2, 2));
    assert_eq!((&x / 4).to_string(), "tensor([[0.0000, 0.2500],\n        [0.5000, 0.7500]])");
    assert_eq!(x.gt(0).select(0, 0).to_string(), "tensor([False,  True])");
    assert_eq!(ctx.arange(2000).to_string(), "tensor([   0,    1,    2,  ..., 1997, 1998, 1999])");
}

#[test]
fn an_index_is_checked_against_its_own_dimension() {
    let x = context().arange(12).reshape((3, 4));
    let error = x.index(s![[0], [4]]).eval().unwrap_err();
    assert!(matches!(error, Error::IndexOutOfRange { index: 4, size: 4, .. }), "{error}");
    let error = x.index_put(s![[-4]], 0).eval().unwrap_err();
    assert!(matches!(error, Error::IndexOutOfRange { index: -4, size: 3, .. }), "{error}");
    assert!(refusal(|| x.index(s![0, 0, 0])).contains("3 indices"));
    assert!(refusal(|| x.index(s![..;-1])).contains("flip"));
    assert_eq!(x.index(s![]).sizes(), [3, 4]);
    assert_eq!(x.index(s![None, 1..-1, ..., -100..100,]).sizes(), [1, 1, 4]);
}

#[test]
fn absurd_sizes_are_refused_at_the_call() {
    let (x, huge) = (context().ones((1, 2, 2)), i64::MAX);
    assert!(refusal(|| x.pad((huge, huge), 0)).contains("2^44"));
    assert!(refusal(|| x.pad((i64::MIN, 0), 0)).contains("crops"));
    assert!(refusal(|| x.repeat_interleave(huge, 1)).contains("2^44"));
    assert!(refusal(|| x.flatten(0, -1).diag(huge)).contains("2^44"));
    assert!(refusal(|| x.conv1d(&x, None, &ConvOptions::new().stride(0))).contains("stride"));
    assert!(refusal(|| x.conv1d(&x, None, &ConvOptions::new().groups(0))).contains("0 groups"));
    assert!(refusal(|| x.adaptive_avg_pool2d(1 << 30)).contains("2^44"));
    assert!(x.repeat_interleave_by(&x.context().full(2, huge), 1).is_err());
    assert_eq!(x.tril(huge), x.triu(i64::MIN));
}

#[cfg(feature = "ndarray")]
#[test]
fn arrays_convert_in_any_memory_order() {
    let array = ndarray::arr2(&[[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    let x = context().from_ndarray(&array.t()).unwrap();
    assert_eq!(floats(&x), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(x.t().to_ndarray::<f32>().unwrap(), array.into_dyn());
}
