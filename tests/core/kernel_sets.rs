//! Which set of kernels runs, and what ggml's fusions must leave alone.

use ggml_torch::{Backend, Context, CpuOptions, Kernels};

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
    // On Arm the default depends on how ggml was built.
    let has_ours =
        cfg!(target_arch = "x86_64") || Backend::cpu(1).unwrap().kernels() != Kernels::Ggml;
    assert_eq!(are_ours, has_ours && !wants_ggml, "{profile}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_set_is_forced_if_the_processor_has_it_and_is_otherwise_refused() {
    use std::arch::is_x86_feature_detected as has;

    let cpu = |kernels| Backend::cpu(CpuOptions::new().threads(1).kernels(kernels));
    let sets = [
        (Kernels::Avx512Vnni, has!("avx512vnni"), "avx512-vnni"),
        (Kernels::Avx512, has!("avx512bw"), "avx512"),
        (Kernels::AvxVnni, has!("avxvnni"), "avx-vnni"),
        (Kernels::Avx2, true, "avx2"),
        (Kernels::Neon, false, "neon"),
    ];
    for (kernels, is_there, name) in sets {
        match cpu(kernels) {
            Ok(backend) => assert!(is_there && backend.kernels().to_string() == name, "{name}"),
            Err(error) => assert!(!is_there && error.to_string().contains(name), "{error}"),
        }
    }
    let best = sets.iter().find(|(_, is_there, _)| *is_there).unwrap().0;
    assert_eq!(cpu(Kernels::Auto).unwrap().kernels(), best);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn a_set_is_forced_if_the_processor_has_it_and_is_otherwise_refused() {
    use std::arch::is_aarch64_feature_detected as has;

    let sets = [
        (Kernels::NeonI8mm, has!("i8mm"), "neon-i8mm"),
        (Kernels::NeonDotprod, has!("dotprod"), "neon-dotprod"),
        (Kernels::Neon, true, "neon"),
        (Kernels::Avx512, false, "avx512"),
    ];
    for (kernels, is_there, name) in sets {
        match Backend::cpu(CpuOptions::new().threads(1).kernels(kernels)) {
            Ok(backend) => assert!(is_there && backend.kernels().to_string() == name, "{name}"),
            Err(error) => assert!(!is_there && error.to_string().contains(name), "{error}"),
        }
    }
}
