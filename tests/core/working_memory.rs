//! The working memory of ops that could take the square of a length, or a copy of a weight.

use ggml_torch::nn::{Linear, Module};
use ggml_torch::{AttentionOptions, Context, DType, PoolOptions, Tensor};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::naive::Array;
use crate::support::{assert_close, context, every_target, values};

/// The bytes for intermediate values that computing `results` takes, in a context that is new.
fn working_memory(results: &[Tensor]) -> usize {
    let graph = results[0].context().scheduler().allocate(results).unwrap();
    graph.memory.iter().map(|(_, bytes)| bytes).sum()
}

/// How many times the memory grows for eight times the length.
fn growth(length: usize, results: impl Fn(&Context, usize) -> Vec<Tensor>) -> f64 {
    let [short, long] =
        [length, 8 * length].map(|len| working_memory(&results(&context(&[]), len)));
    long as f64 / short as f64
}

fn gradients(y: Tensor, leaves: &[Tensor]) -> Vec<Tensor> {
    let gradients = y.square().sum(..).backward().unwrap();
    leaves.iter().map(|leaf| gradients[leaf].clone()).collect()
}

#[test]
fn attention_and_its_gradients_take_memory_for_the_keys_that_are_seen() {
    let alibi = growth(512, |ctx, tokens| {
        let x = ctx.randn((1, 8, tokens, 16));
        vec![x.flash_attention(&x, &x, &AttentionOptions::new().causal(true).alibi(8.0)).sum(..)]
    });
    let backward = growth(256, |ctx, tokens| {
        let x = ctx.randn((1, 2, tokens, 8)).requires_grad_(true);
        let options = AttentionOptions::new().causal(true).window(64).alibi(8.0);
        gradients(x.flash_attention(&x, &x, &options), &[x])
    });
    assert!(alibi < 9.0 && backward < 9.0, "{alibi}, {backward}");
}

#[test]
fn a_scans_gradients_take_less_memory_than_a_state_for_each_token() {
    let (ctx, tokens) = (context(&[]), 2048);
    let leaves = [(); 3].map(|()| ctx.randn((1, tokens, 2, 128)).requires_grad_(true));
    let ([q, k, v], gate) = (&leaves, ctx.zeros((1, tokens, 2)));
    let (y, _) = q.gated_delta_rule(k, v, &gate, &gate, &ctx.zeros((1, 2, 128, 128)));
    assert!(working_memory(&gradients(y, &leaves)) < 16 * 4 * q.numel());
}

#[test]
fn pooling_takes_no_memory_for_each_element_of_each_window() {
    let options = PoolOptions::new(63).stride(1).padding(31);
    let ops: [&dyn Fn(&Tensor) -> Tensor; 3] =
        [&|x| x.max_pool2d(&options), &|x| x.avg_pool2d(&options), &|x| x.adaptive_avg_pool2d(100)];
    for (op, is_training) in ops.into_iter().flat_map(|op| [(op, false), (op, true)]) {
        let x = context(&[]).randn((1, 2, 128, 128)).requires_grad_(is_training);
        let results =
            if is_training { gradients(op(&x), std::slice::from_ref(&x)) } else { vec![op(&x)] };
        assert!(working_memory(&results) < 16 * 4 * x.numel());
    }
}

/// Runs `product` on a quantized stack `[4, 200, 256]` where the stack is, and compares row `i` of its
/// result with row `i` of `x` times the `rows` of the matrix `matrix(i)`.
fn reads_in_place(
    x: &Array,
    rows: std::ops::Range<usize>,
    matrix: impl Fn(&[usize]) -> usize,
    product: impl Fn(&Tensor, &Tensor) -> Tensor,
) {
    let stack = Array::random(&[4, 200, 256], &mut Pcg64Mcg::seed_from_u64(1));
    for dtype in [DType::Q8_0, DType::Q4_K, DType::MXFP4] {
        for (ctx, device) in every_target() {
            let weights = stack.tensor(&ctx).to(dtype);
            let decoded = Array {
                data: values(&weights).into_iter().map(f64::from).collect(),
                ..stack.clone()
            };
            let sizes = [&x.sizes[..x.sizes.len() - 1], &[rows.len()]].concat();
            let expected = Array::from_fn(&sizes, |i| {
                let w = decoded.line(&[matrix(i), rows.start + i[i.len() - 1], 0], 2);
                x.line(i, i.len() - 1).iter().zip(w).map(|(x, w)| x * w).sum()
            });

            // A module's weights move with no graph, so the context stays new.
            let mut layer = Linear::new(&ctx, 1, 1).bias(false);
            layer.weight = weights;
            layer.to_device(&device).unwrap();
            let y = product(&x.tensor(&ctx), &layer.weight.narrow(1, rows.start, rows.len()));
            let (memory, view) =
                (working_memory(std::slice::from_ref(&y)), dtype.row_size(4 * rows.len() * 256));
            // Some GPU kernels abort on a view at any other offset, so lowering copies it for them.
            let is_gpu = std::env::var("GGML_TORCH_TEST_DEVICE") == Ok(device.info().name);
            let is_copied =
                is_gpu && !dtype.row_size(rows.start * 256).unwrap().is_multiple_of(256);
            assert!(is_copied || Some(memory) < view, "{memory} bytes for {dtype} on {device:?}");
            assert_close(&values(&y), &expected.data, 2e-2, || format!("{dtype} on {device:?}"));
        }
    }
}

#[test]
fn each_head_reads_its_slice_of_a_quantized_weight_in_place() {
    for (batch, tokens, rows) in [(1, 1, 0..200), (3, 1, 0..200), (2, 2, 33..200)] {
        let x = Array::random(&[batch, 4, tokens, 256], &mut Pcg64Mcg::seed_from_u64(2));
        reads_in_place(&x, rows, |i| i[1], |x, w| x.matmul(&w.transpose(-1, -2)));
    }
}

#[test]
fn experts_read_half_of_a_quantized_stack_in_place() {
    let rng = &mut Pcg64Mcg::seed_from_u64(3);
    for (tokens, rows) in [(1, 0..100), (9, 100..200)] {
        let x = Array::random(&[tokens, 2, 256], rng);
        let ids = Vec::from_iter((0..2 * tokens).map(|_| rng.random_range(0..4i64)));
        let product = |x: &Tensor, w: &Tensor| {
            x.expert_linear(w, &x.context().tensor(&ids, (tokens, 2)).unwrap())
        };
        reads_in_place(&x, rows, |i| ids[2 * i[0] + i[1]] as usize, product);
    }
}
