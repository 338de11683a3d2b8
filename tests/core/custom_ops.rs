//! Ops and gradients of the user's own, on every kind of device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ggml_torch::{CustomOp, DType, Error, Tensor, no_grad};

use crate::support::{context, every_target, values};

/// Sums each row's elements where the mask is true.
fn masked_sums() -> CustomOp {
    CustomOp::new("masked_sums", |inputs, out| {
        let width = inputs[0].sizes()[1];
        for (at, (x, flag)) in inputs[0].floats().iter().zip(inputs[1].ints()).enumerate() {
            out[at / width] += x * *flag as f32;
        }
        Ok(())
    })
}

#[test]
fn an_op_takes_any_dtype_and_view_between_other_ops() {
    for (ctx, device) in every_target() {
        let op = masked_sums();
        for dtype in [DType::F32, DType::F16, DType::Q8_0].repeat(2) {
            let weight = ctx.randn((5, 32)).to(dtype).to_device(&device);
            let (x, mask) = (weight.t(), (weight.t() * 2.0).gt(0));
            let expected = (&x * &mask).sum(1).exp();
            let actual = op.apply(&[&x, &mask], 32).exp();
            approx::assert_relative_eq!(actual, expected, max_relative = 1e-5);
        }
    }
}

#[test]
fn an_op_is_lazy_and_is_never_taken_for_another_of_its_name() {
    let (ctx, calls) = (context(&[]), Arc::new(AtomicUsize::new(0)));
    for value in 0..40 {
        let counter = calls.clone();
        let op = CustomOp::new_i64("fill", move |_, out| {
            counter.fetch_add(1, Ordering::Relaxed);
            out.fill(value as i64);
            Ok(())
        });
        let result = op.apply(&[&ctx.ones(1)], 2);
        drop(op);
        assert_eq!(calls.load(Ordering::Relaxed), value);
        assert_eq!(result.to_vec::<i64>().unwrap(), [value as i64; 2]);
    }
    assert_eq!(Arc::strong_count(&calls), 1, "a plan keeps a function alive");
}

#[test]
fn an_op_sees_empty_inputs() {
    let ctx = context(&[]);
    let op = CustomOp::new_i64("measure", |inputs, out| {
        out.copy_from_slice(&[inputs[0].floats().len(), inputs[0].sizes()[1]].map(|n| n as i64));
        Ok(())
    });
    for (rows, columns) in [(0, 3), (0, 4), (1, 1)] {
        let measured = op.apply(&[&ctx.ones((rows, columns))], 2);
        assert_eq!(measured.to_vec::<i64>().unwrap(), [rows * columns, columns]);
    }
}

#[derive(Debug, PartialEq)]
struct Negative(f32);

impl fmt::Display for Negative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is negative", self.0)
    }
}

impl std::error::Error for Negative {}

#[test]
fn a_failure_in_an_op_is_an_error_of_the_evaluation_and_the_context_goes_on() {
    for (ctx, device) in every_target() {
        let pending = ctx.ones(2) + 1.0;
        let op = CustomOp::new("fussy", move |inputs, out| {
            out[0] = match inputs[0].floats()[0] {
                x @ ..0.0 => return Err(Error::other(Negative(x))),
                0.0 => panic!("it is zero"),
                1.0 => pending.sum(..).item()?,
                x => x,
            };
            Ok(())
        });
        let run = |x: f32| {
            let x = ctx.tensor(&[x], 1).unwrap().to_device(&device);
            (op.apply(&[&(&x * 1.0)], 1) + x).item::<f32>()
        };
        let error = run(-2.0).unwrap_err();
        assert_eq!(error.downcast_ref(), Some(&Negative(-2.0)));
        assert_eq!(error.to_string(), "-2 is negative");
        assert!(matches!(run(0.0), Err(Error::Panicked(text)) if text == "fussy: it is zero"));
        assert!(run(1.0).unwrap_err().to_string().contains("cannot evaluate"));
        assert_eq!(run(3.0).unwrap(), 6.0);
    }
}

#[test]
fn an_op_has_only_the_gradient_that_it_is_given() {
    for (ctx, device) in every_target() {
        let x = ctx.randn((3, 4)).to_device(&device).requires_grad_(true);
        let mask = x.gt(0);
        let sums = masked_sums().apply(&[&x, &mask], 3);
        let error = sums.sum(..).backward().unwrap_err().to_string();
        assert!(
            error.contains("masked_sums has no gradient, at tests/core/custom_ops.rs"),
            "{error}"
        );

        let flags = mask.clone();
        let sums = sums.with_gradient([&x], move |g, _, _| [g.unsqueeze(1) * &flags]);
        let [actual, expected] =
            [sums, (&x * mask).sum(1)].map(|y| y.square().sum(..).backward().unwrap()[&x].clone());
        approx::assert_relative_eq!(actual, expected, max_relative = 1e-5);
    }
}

#[test]
fn a_given_gradient_reaches_any_number_of_inputs_and_replaces_the_automatic_one() {
    for (ctx, device) in every_target() {
        let leaves: [Tensor; 11] = std::array::from_fn(|at| {
            ctx.tensor(&vec![1.0; at % 3], at % 3).unwrap().to_device(&device).requires_grad_(true)
        });
        let joined = || Tensor::cat(&leaves, 0).sum(..);
        for total in [joined(), no_grad(joined)] {
            let total = total.with_gradient(leaves.each_ref(), |g, total, inputs| {
                inputs.map(|x| (g * total * x).expand((2, -1)))
            });
            let grads = (total * 3.0).backward().unwrap();
            for leaf in leaves.iter().filter(|leaf| leaf.numel() > 0) {
                assert_eq!(values(&grads[leaf]), vec![2.0 * 3.0 * 10.0; leaf.numel()]);
            }
        }
    }
}

#[test]
#[should_panic(expected = "input 0 has shape [3], but its gradient [2]")]
fn a_gradient_of_the_wrong_shape_is_named() {
    let x = context(&[]).ones(3).requires_grad_(true);
    let _ = x.sum(..).with_gradient([&x], |g, _, _| [g.expand(2)]).backward();
}
