//! Lowering keeps clear of what GPUs do not take, whatever they claim.

use ggml_torch::{AttentionOptions, DType, Tensor};
use llama_cpp_sys_2 as sys;

use crate::mock_gpu::MockGpu;
use crate::support::{assert_close, context, values};

/// Runs `compute` on a mock GPU, where it must use `op`, and compares that with the CPU.
#[track_caller]
fn check<const N: usize>(
    gpu: &MockGpu,
    op: sys::ggml_op,
    inputs: [Tensor; N],
    tolerance: f64,
    compute: impl Fn(&[Tensor; N]) -> Tensor,
) {
    inputs.iter().for_each(|x| x.eval().unwrap());
    let expected = Vec::from_iter(values(&compute(&inputs)).into_iter().map(f64::from));
    let moved = inputs.map(|x| x.to_device(&gpu.device));
    moved.iter().for_each(|x| x.eval().unwrap());
    let got = values(&compute(&moved));
    gpu.assert_ran(op);
    assert_close(&got, &expected, tolerance, || format!("{:?}", moved[0].sizes()));
}

#[test]
fn any_number_of_experts_meets_many_tokens() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    for (tokens, used, rows) in [(31, 3, 1), (32, 3, 1), (40, 7, 7), (33, 4, 1), (32, 12, 12)] {
        let inputs = [ctx.randn((tokens, rows, 64)), ctx.randn((13, 8, 64))];
        let ids = Vec::from_iter((0..tokens * used).map(|at| (at * 5 % 13) as i64));
        let ids = ctx.tensor(&ids, (tokens, used)).unwrap();
        check(&gpu, sys::GGML_OP_MUL_MAT_ID, inputs, 1e-5, |[x, w]| x.expert_linear(w, &ids));
    }
}

#[test]
fn a_batch_shares_the_weights_of_each_head() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    for [batch, heads, tokens, distinct] in [[3, 4, 1, 4], [2, 3, 5, 3], [2, 1, 2, 1], [2, 3, 2, 1]]
    {
        let inputs = [ctx.randn((batch, heads, tokens, 32)), ctx.randn((distinct, 6, 32))];
        check(&gpu, sys::GGML_OP_MUL_MAT, inputs, 1e-5, |[x, w]| {
            x.matmul(&w.expand((batch, heads, 6, 32)).transpose(-1, -2))
        });
    }
}

#[test]
fn flash_attention_has_a_mask_for_each_sequence_and_widths_that_have_kernels() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    let flash = sys::GGML_OP_FLASH_ATTN_EXT;
    for (batch, widths, op) in
        [(1, [64, 64], flash), (3, [64, 64], flash), (2, [128, 64], sys::GGML_OP_SOFT_MAX)]
    {
        let [k, v] = widths.map(|width| ctx.randn((batch, 2, 70, width)).to(DType::F16));
        let inputs = [ctx.randn((batch, 4, 64, widths[0])), k, v];
        let options = AttentionOptions::new().causal(true);
        check(&gpu, op, inputs, 3e-3, |[q, k, v]| q.flash_attention(k, v, &options));
    }
}

#[test]
fn a_view_that_looks_like_a_transpose_is_copied_by_its_strides() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    for [a, b, c] in [[2, 3, 4], [3, 2, 5], [4, 4, 1], [2, 1, 4]] {
        check(&gpu, sys::GGML_OP_CONT, [ctx.randn((a, b, a * c))], 1e-6, |[x]| {
            x.narrow(2, 0, c).permute((1, 2, 0)).tanh()
        });
    }
}

#[test]
fn rows_are_normalized_in_any_number() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    for sizes in [&[65_536, 1, 3][..], &[65_536, 1, 2, 3], &[300, 300, 1, 1, 3]] {
        let x = || [ctx.randn(sizes)];
        check(&gpu, sys::GGML_OP_SOFT_MAX, x(), 1e-5, |[x]| x.softmax(-1) + x);
        check(&gpu, sys::GGML_OP_RMS_NORM, x(), 1e-5, |[x]| x.rms_norm(3, None, 1e-3) + x);
    }
}

#[test]
fn a_token_is_scanned_whatever_the_size_of_the_state() {
    let gpu = MockGpu::start();
    let ctx = context(&[&gpu.device]);
    let both = |(y, state): (Tensor, Tensor)| Tensor::cat(&[y.reshape(-1), state.reshape(-1)], 0);
    for [batch, groups, heads, keys, values] in [[1, 1, 1, 5, 3], [2, 2, 6, 8, 8], [3, 4, 4, 7, 2]]
    {
        let inputs = |state: [usize; 2]| {
            let [q, k] = [(); 2].map(|()| ctx.randn((batch, 1, groups, keys)));
            let [decay, rate] = [(); 2].map(|()| -ctx.rand((batch, 1, heads)));
            let state = ctx.randn((batch, heads, state[0], state[1]));
            [q, k, ctx.randn((batch, 1, heads, values)), decay, rate, state]
        };
        check(
            &gpu,
            sys::GGML_OP_SUM_ROWS,
            inputs([keys, values]),
            1e-5,
            |[q, k, v, g, beta, s]| both(q.gated_delta_rule(k, v, g, beta, s)),
        );
        check(&gpu, sys::GGML_OP_SUM_ROWS, inputs([values, keys]), 1e-5, |[c, b, x, a, dt, s]| {
            both(x.selective_scan(dt, &a.select(0, 0).select(0, 0), b, c, s))
        });
    }
}
