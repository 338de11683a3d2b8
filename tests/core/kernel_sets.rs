//! Which set of kernels runs, and what ggml's fusions must leave alone.

use ggml_torch::Context;

use crate::support::{assert_close, every_target, values};

#[test]
fn a_norm_that_is_held_is_written_though_a_product_follows_it() {
    for (ctx, device) in every_target() {
        let x = ctx.tensor(&[3.0, 4.0, 0.0, 0.0], (1, 4)).unwrap().to_device(&device);
        let weight = ctx.tensor(&[1.0, 2.0, 3.0, 4.0], 4).unwrap().to_device(&device);
        let normed = x.rms_norm(4, None, 0.0);
        let scaled = values(&(&normed * &weight));
        assert_close(&scaled, &[1.2, 3.2, 0.0, 0.0], 1e-6, || format!("{device:?}"));
        assert_close(&values(&normed), &[1.2, 1.6, 0.0, 0.0], 1e-6, || format!("{device:?}"));
    }
}

/// CI runs the tests once for each set, and nearly all of them take the default.
#[test]
fn the_environment_chooses_the_default_kernels() {
    let ctx = Context::cpu().unwrap();
    let x = ctx.ones((4, 4));
    let y = x.matmul(&x).silu();
    let ((), profile) = ctx.profile(|| y.eval().unwrap());
    // Only our kernels fuse these two.
    let are_ours = profile.ops.iter().any(|op| op.name.ends_with("+ silu"));
    let wants_ggml =
        std::env::var("GGML_TORCH_KERNELS").is_ok_and(|set| set.eq_ignore_ascii_case("ggml"));
    assert_eq!(are_ours, cfg!(target_arch = "x86_64") && !wants_ggml, "{profile}");
}
