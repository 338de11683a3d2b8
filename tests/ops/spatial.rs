//! The ops on signals and images, against what `tests/data/ops/make_spatial.py` recorded.

use std::collections::HashSet;

use approx::assert_abs_diff_eq;
use ggml_torch::InterpolationMode::{Bicubic, Bilinear, Linear, Nearest};
use ggml_torch::{
    Backend, BackendScheduler, Context, ConvOptions, CpuOptions, DType, GridSampleOptions,
    InterpolateOptions, Kernels, PaddingMode, Tensor,
};

use crate::case::{Case, Verdict};
use crate::common::BASELINE;
use crate::{context, floats, refusal};

const CASES: &str = include_str!("../data/ops/spatial.jsonl");

#[test]
fn every_op_gives_pytorchs_answers_and_gradients_with_each_set_of_kernels() {
    for kernels in [Kernels::Auto, BASELINE, Kernels::Ggml] {
        let backend = Backend::cpu(CpuOptions::new().threads(1).kernels(kernels)).unwrap();
        let ctx = Context::new(BackendScheduler::new([backend]).unwrap());
        let (mut differentiated, mut faults) = (HashSet::new(), Vec::new());
        for line in CASES.lines() {
            let case = Case::parse(&ctx, line).unwrap();
            let of_gradients = case.has_grads().then(|| case.check_grads());
            differentiated.extend(case.has_grads().then(|| case.call.op.clone()));
            for verdict in of_gradients.into_iter().chain([case.check()]) {
                match verdict {
                    Verdict::Passed => {}
                    Verdict::Failed(reason) => faults.push(format!("{}: {reason}", case.call)),
                    Verdict::Skipped(reason) => faults.push(format!("{}: {reason}", case.call)),
                }
            }
        }
        assert!(faults.is_empty(), "with {kernels:?}:\n{}", faults.join("\n"));
        assert_eq!(differentiated.len(), 34);
    }
}

#[test]
fn sampling_an_even_grid_is_interpolating() {
    let ctx = context();
    let image = ctx.randn((2, 3, 37, 50));
    let identity = ctx.eye(3).narrow(0, 0, 2).expand((2, 2, 3));
    for size in [(90, 71), (11, 160), (37, 9)] {
        let grid = identity.affine_grid((2, 3, size.0, size.1), true);
        for mode in [Bilinear, Bicubic] {
            let sampling = GridSampleOptions::new().mode(mode).align_corners(true);
            let sampling = sampling.padding_mode(ggml_torch::GridPadding::Border);
            let resizing = InterpolateOptions::size(size).mode(mode).align_corners(true);
            let (sampled, resized) =
                (image.grid_sample(&grid, &sampling), image.interpolate(&resizing));
            assert_abs_diff_eq!(sampled, resized, epsilon = 1e-4);
        }
    }
}

#[test]
fn a_transposed_convolution_is_the_gradient_of_a_plain_one() {
    let ctx = context();
    let options = ConvOptions::new().stride((2, 3)).padding((1, 2)).dilation((1, 2)).groups(2);
    let (x, weight) = (ctx.randn((3, 6, 31, 43)).requires_grad_(true), ctx.randn((8, 3, 3, 3)));
    let y = x.conv2d(&weight, None, &options);
    let cotangent = ctx.randn(y.sizes());
    let gradients = (y * &cotangent).sum(..).backward().unwrap();
    let transposed = cotangent.conv_transpose2d(&weight, None, &options);
    assert_abs_diff_eq!(transposed, gradients[&x], epsilon = 1e-4);
}

#[test]
fn the_gradient_of_each_linear_op_is_its_adjoint_at_sizes_that_threads_share() {
    let backend = Backend::cpu(3).unwrap();
    let ctx = Context::new(BackendScheduler::new([backend]).unwrap());
    ctx.manual_seed(9);
    let (grid, windows) =
        (ctx.randn((3, 50, 41, 2)) * 0.6, ConvOptions::new().stride(2).padding(1));
    let [larger, smaller] = [(97, 150), (13, 17)].map(InterpolateOptions::size);
    let ops: [&dyn Fn(&Tensor) -> Tensor; 9] = [
        &|x| x.interpolate(&larger),
        &|x| x.interpolate(&larger.clone().mode(Bilinear)),
        &|x| x.interpolate(&larger.clone().mode(Bicubic)),
        &|x| x.interpolate(&smaller.clone().mode(Bicubic).antialias(true)),
        &|x| x.grid_sample(&grid, &GridSampleOptions::new()),
        &|x| x.pad_replicate((3, 2, 1, 0)),
        &|x| x.im2col(3, &windows),
        &|x| x.unfold(0, 2, 1),
        &|x| x.pixel_unshuffle(3).pixel_shuffle(2),
    ];
    let dot = |a: &Tensor, b: &Tensor| -> f64 {
        floats(a).into_iter().zip(floats(b)).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
    };
    for op in ops {
        let x = ctx.randn((3, 4, 66, 93)).requires_grad_(true);
        let y = op(&x);
        let cotangent = ctx.randn(y.sizes());
        let gradients = (&y * &cotangent).sum(..).backward().unwrap();
        assert_abs_diff_eq!(dot(&y, &cotangent), dot(&x, &gradients[&x]), epsilon = 1e-3);
    }
}

#[test]
fn stored_floats_are_resized_as_their_values() {
    let x = context().randn((1, 2, 3, 32));
    for dtype in [DType::F16, DType::Q8_0] {
        let (stored, exact) = (x.to(dtype), x.to(dtype).to(DType::F32));
        for mode in [Nearest, Bilinear] {
            let options = InterpolateOptions::scale_factor(1.5).mode(mode);
            assert_eq!(stored.interpolate(&options).to(DType::F32), exact.interpolate(&options));
        }
        assert_eq!(stored.unfold(-1, 5, 3).to(DType::F32), exact.unfold(-1, 5, 3));
        assert_eq!(stored.pad_circular((3, 1)).to(DType::F32), exact.pad_circular((3, 1)));
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let (ctx, plain) = (context(), ConvOptions::new());
    let (image, size) = (ctx.ones((1, 4, 3, 3)), InterpolateOptions::size);
    let resizing = |options: InterpolateOptions| refusal(|| image.interpolate(&options));
    assert!(resizing(size(2).mode(Linear)).contains("[1, 4, 3, 3]"));
    assert!(resizing(size(2).align_corners(true)).contains("align_corners"));
    assert!(resizing(size(2).antialias(true)).contains("antialias"));
    assert!(resizing(size(1 << 30)).contains("2^44"));
    for factor in [0.1, -1.0, f64::NAN] {
        assert!(resizing(InterpolateOptions::scale_factor(factor)).contains("leaves nothing"));
    }
    assert!(resizing(InterpolateOptions::scale_factor(f64::INFINITY)).contains("2^44"));
    assert!(refusal(|| image.grid_sample(&image, &GridSampleOptions::new())).contains("grid"));
    assert!(refusal(|| image.pixel_shuffle(0)).contains("pixel_shuffle"));
    assert!(refusal(|| image.pixel_unshuffle(0)).contains("pixel_unshuffle"));
    assert!(refusal(|| image.pad_circular((4, 0))).contains("more than once"));
    assert!(refusal(|| image.im2col(4, &plain)).contains("exceeds"));
    assert!(refusal(|| image.select(0, 0).fold(i32::MAX, 1, &plain)).contains("windows"));
    let reflected = plain.padding_mode(PaddingMode::Reflect);
    let weight = ctx.ones((4, 1, 1, 1));
    assert!(refusal(|| image.conv_transpose2d(&weight, None, &reflected)).contains("padding mode"));
}
