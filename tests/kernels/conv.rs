use approx::assert_abs_diff_eq;
use ggml_torch::{Context, ConvOptions, Kernels, Tensor};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::context;

fn stored(x: Tensor) -> Tensor {
    x.eval().unwrap();
    x
}

fn labels(ctx: &Context, result: &Tensor) -> String {
    let (outcome, profile) = ctx.profile(|| result.eval());
    outcome.unwrap();
    profile.to_string()
}

#[test]
fn batch_norm_a_residual_and_an_activation_are_part_of_the_convolution() {
    let ctx = &context(Kernels::Auto, 2);
    let (x, weight) = (stored(ctx.randn((2, 6, 9, 9))), stored(ctx.randn((6, 6, 3, 3))));
    let [bias, mean, var, gain, shift] = [(); 5].map(|()| stored(ctx.rand(6) + 0.5));
    let conv = x.conv2d(&weight, Some(&bias), &ConvOptions::new().padding(1));
    let result = (&x + conv.batch_norm(&mean, &var, Some(&gain), Some(&shift), 1e-5)).relu();
    drop(conv);
    let labels = labels(ctx, &result);
    assert!(labels.contains("+ bias + scale + shift + residual + relu"), "{labels}");
}

#[test]
fn whatever_follows_a_convolution_gives_what_it_gives_step_by_step() {
    let ctx = &context(Kernels::Auto, 2);
    for seed in 0..200 {
        let chain = |see: fn(Tensor) -> Tensor| {
            let mut rng = Pcg64::seed_from_u64(seed);
            ctx.manual_seed(seed);
            // Equal sizes let an operand along the wrong dimension pass for one along the channels.
            let (x, weight) = (stored(ctx.randn((4, 4, 4, 4))), stored(ctx.randn((4, 4, 1, 1))));
            let mut y = see(match rng.random_bool(0.5) {
                true => x.conv2d(&weight, None, &ConvOptions::new()),
                false => x.conv_transpose2d(&weight, None, &ConvOptions::new()),
            });
            for _ in 0..4 {
                let other = match rng.random_range(0..8) {
                    0..3 => stored(ctx.randn((4, 1, 1))),
                    3 => stored(ctx.randn((4, 2, 1))).narrow(1, 1, 1),
                    4 => stored(ctx.randn((4, 1, 1, 1))),
                    5 => stored(ctx.randn(4)),
                    6 => x.transpose(1, 2),
                    _ => see(x.conv2d(&weight, None, &ConvOptions::new())),
                };
                y = see(match rng.random_range(0..9) {
                    0..2 => y * other,
                    2..4 => y + other,
                    4 => other + y,
                    5 => y + &x,
                    6 => y.transpose(0, 1),
                    7 => y.silu(),
                    _ => y.relu(),
                });
            }
            y
        };
        assert_abs_diff_eq!(chain(|y| y), chain(stored), epsilon = 1e-3);
    }
}

/// A convolution is linear in each operand, so the gradient times a change is the loss of the change.
#[test]
fn gradients_of_convolutions_are_their_adjoints() {
    let (ctx, mut rng) = (&context(Kernels::Auto, 2), Pcg64::seed_from_u64(3));
    for round in 0..120 {
        let mut among = |choices: &[usize]| choices[rng.random_range(0..choices.len())];
        let (groups, inputs, outputs) = (among(&[1, 1, 2]), among(&[1, 3, 17]), among(&[1, 3, 17]));
        let (kernel, stride, dilation) =
            (among(&[1, 2, 3, 5]), among(&[1, 2, 4]), among(&[1, 1, 2]));
        let options = ConvOptions::new().stride(stride).dilation(dilation).groups(groups);
        let is_transposed = round % 2 == 1;
        let options = match stride == 1 && !is_transposed && round % 4 == 0 {
            true => options.same_padding(),
            false => options.padding(among(&[0, 1, 3])),
        };
        let x = ctx.randn((2, groups * inputs, among(&[9, 10]), among(&[11, 12])));
        let channels =
            if is_transposed { [groups * inputs, outputs] } else { [groups * outputs, inputs] };
        let weight = ctx.randn((channels[0], channels[1], kernel, kernel));
        let convolve = if is_transposed { Tensor::conv_transpose2d } else { Tensor::conv2d };

        let [x, weight, bias] =
            [x, weight, ctx.randn(groups * outputs)].map(|x| x.requires_grad_(true));
        let y = convolve(&x, &weight, Some(&bias), &options);
        let g = ctx.randn(y.sizes());
        let grads = (y * &g).sum(..).backward().unwrap();
        let [dx, dw] = [&x, &weight].map(|x| ctx.randn(x.sizes()));
        for (leaf, change, result) in [
            (&x, &dx, convolve(&dx, &weight, None, &options)),
            (&weight, &dw, convolve(&x, &dw, None, &options)),
        ] {
            let terms = result * &g;
            let error = (&grads[leaf] * change).sum(..) - terms.sum(..);
            let relative = (error.abs() / terms.square().sum(..).sqrt()).item::<f32>().unwrap();
            assert!(relative < 1e-4, "round {round}: {relative}");
        }
        assert_abs_diff_eq!(grads[&bias], g.transpose(0, 1).flatten(1, 3).sum(1), epsilon = 1e-3);
    }
}
