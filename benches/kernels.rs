//! The kernels and the cost of an op, through the public API: `cargo bench --bench kernels`.
//!
//! An element of a throughput is one multiply-add, or in `overhead` one op.

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_main};
use ggml_torch::DType::{self, *};
use ggml_torch::{AttentionOptions, Context, Tensor};

/// Times `op`, whose inputs are computed by the warm-up.
fn time(c: &mut Criterion, group: &str, name: &str, elements: usize, op: impl Fn() -> Tensor) {
    let mut group = c.benchmark_group(group);
    group.throughput(Throughput::Elements(elements as u64));
    group.bench_function(name, |b| b.iter(|| op().eval().unwrap()));
}

fn random(ctx: &Context, sizes: &[usize], dtype: DType) -> Tensor {
    ctx.randn(sizes).to(dtype)
}

fn linear(c: &mut Criterion, ctx: &Context) {
    for dtype in [Q8_0, Q4_0, Q5_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, MXFP4, F16, BF16, F32] {
        let weight = random(ctx, &[8192, 2048], dtype);
        for tokens in [1, 8, 32, 512] {
            let x = ctx.randn((tokens, 2048));
            let name = format!("{dtype}/{tokens}");
            time(c, "linear", &name, tokens * weight.numel(), || x.linear(&weight, None));
        }
    }
}

/// The three products of a training step.
fn transposed(c: &mut Criterion, ctx: &Context) {
    let [a, b] = [(); 2].map(|()| ctx.randn((768, 768)));
    for (name, a, b) in [("a@b", &a, &b), ("a@b.T", &a, &b.t()), ("a.T@b", &a.t(), &b)] {
        time(c, "matmul", name, 768 * a.numel(), || a.matmul(b));
    }
}

fn experts(c: &mut Criterion, ctx: &Context) {
    let experts = random(ctx, &[32, 768, 2048], Q4_K);
    for tokens in [1, 512] {
        let (x, ids) = (ctx.randn((tokens, 1, 2048)), ctx.rand((tokens, 32)).topk(4, -1).1);
        let work = tokens * 4 * 768 * 2048;
        time(c, "experts", &tokens.to_string(), work, || x.expert_linear(&experts, &ids));
    }
}

fn attention(c: &mut Criterion, ctx: &Context) {
    for (queries, keys, dtype) in [(1, 256, F16), (1, 4096, F16), (512, 4096, F16), (128, 128, F32)]
    {
        let q = ctx.randn((1, 32, queries, 64));
        let [k, v] = [(); 2].map(|()| random(ctx, &[1, 8, keys, 64], dtype));
        let (name, options) = (format!("{dtype}/{queries}x{keys}"), AttentionOptions::new());
        time(c, "attention", &name, 2 * q.numel() * keys, || q.flash_attention(&k, &v, &options));
    }
    // The last is latent attention, whose values are the start of its keys.
    for (heads, dim, value_dim) in [(4, 256, 256), (8, 512, 512), (20, 576, 512)] {
        let k = random(ctx, &[1, 1, 2048, dim], F16);
        let (v, options) = (k.narrow(3, 0, value_dim), AttentionOptions::new());
        for queries in [1, 128] {
            let (q, name) = (ctx.randn((1, heads, queries, dim)), format!("{dim}/{queries}x2048"));
            let work = heads * queries * 2048 * (dim + value_dim);
            time(c, "attention", &name, work, || q.flash_attention(&k, &v, &options));
        }
    }
}

/// The sizes of Qwen3.5 0.8B, and of Mamba-2 370M.
fn recurrent(c: &mut Criterion, ctx: &Context) {
    for tokens in [1, 512] {
        let (x, weight) = (ctx.randn((1, tokens, 6144)), ctx.randn((6144, 4)));
        let (past, name) = (ctx.randn((1, 3, 6144)), tokens.to_string());
        time(c, "causal_conv1d", &name, 4 * x.numel(), || x.causal_conv1d(&weight, None, &past).0);

        let (x, gate) = (ctx.randn((1, tokens, 16, 128)).normalize(-1), ctx.rand((1, tokens, 16)));
        let (decay, state) = (-&gate, ctx.randn((1, 16, 128, 128)).transpose(2, 3));
        time(c, "gated_delta_rule", &name, 3 * tokens * state.numel(), || {
            x.gated_delta_rule(&x, &x, &decay, &gate, &state).0
        });

        let (x, dt) = (ctx.randn((1, tokens, 32, 64)), ctx.randn((1, tokens, 32)));
        let (a, b) = (-ctx.rand(32), ctx.randn((1, tokens, 1, 128)));
        let state = ctx.randn((1, 32, 64, 128));
        time(c, "selective_scan", &name, 2 * tokens * state.numel(), || {
            x.selective_scan(&dt, &a, &b, &b, &state).0
        });
    }
}

fn overhead(c: &mut Criterion, ctx: &Context) {
    let x = ctx.randn(16);
    let chain = |ops: usize| (0..ops).fold(x.clone(), |sum, _| sum + &x);
    time(c, "overhead", "one op", 1, || chain(1));
    time(c, "overhead", "chain", 1000, || chain(1000));
    // Two graphs in turn, so that neither finds its plan.
    time(c, "overhead", "chain with a new plan", 1999, || {
        chain(999).eval().unwrap();
        chain(1000)
    });
}

fn all() {
    let quick = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
    let mut criterion = quick.measurement_time(Duration::from_secs(1)).configure_from_args();
    let ctx = Context::cpu().unwrap();
    for group in [linear, transposed, experts, attention, recurrent, overhead] {
        group(&mut criterion, &ctx);
    }
}

criterion_main!(all);
