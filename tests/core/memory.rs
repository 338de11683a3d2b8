//! Each test has a process to itself, whose memory it measures or limits.
#![cfg(target_os = "linux")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use ggml_torch::model::{GenerateOptions, Model, Session};
use ggml_torch::nn::{Forward, KvCache, MixtureOfExperts};
use ggml_torch::{
    AttentionOptions, Backend, Context, CpuOptions, DType, Error, Kernels, Pairing, Result,
    RopeConfig, Tensor, no_grad, s,
};

use crate::support::{alone, context, every_target, values};

fn kilobytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches([':', ' ', '\t', 'k', 'B']).parse().unwrap()
}

fn megabytes(field: &str) -> u64 {
    kilobytes(field) / 1024
}

#[test]
fn rounds_of_generate_and_reset_do_not_grow_memory() {
    if !alone("memory::rounds_of_generate_and_reset_do_not_grow_memory") {
        return;
    }
    let model = Model::open(&Context::cpu().unwrap(), "tests/data/generation/model.gguf").unwrap();
    let (mut session, options) =
        (Session::new(&model), GenerateOptions::new().ignore_eos(true).max_tokens(8));
    let mut after = |rounds: u32| {
        for round in 0..rounds {
            let prompt: Vec<u32> = (0..=round % 20).collect();
            assert_eq!(session.generate(&prompt, &options).unwrap().count(), 8);
            session.reset();
        }
        // The pages of code that happen to be loaded are left out.
        kilobytes("RssAnon") as f64
    };
    let (warm, last) = (after(60), after(200));
    assert!(last <= warm * 1.05, "{warm} kB grew to {last} kB");
}

/// 256 kB of the number `step`.
fn batch(ctx: &Context, step: usize) -> Tensor {
    ctx.tensor(&vec![step as f32; 1 << 16], (256, 256)).unwrap()
}

#[test]
fn unread_values_do_not_keep_every_batch() {
    if !alone("memory::unread_values_do_not_keep_every_batch") {
        return;
    }
    const STEPS: usize = 600;
    const SUM: f32 = (STEPS * (STEPS - 1) / 2) as f32;
    let ctx = context(&[]);
    let weight = ctx.ones(256).requires_grad_(true);
    let loss = |step| (batch(&ctx, step) * &weight).amax(..);
    let sum_of =
        |term: &dyn Fn(usize) -> Tensor| (1..STEPS).fold(term(0), |sum, at| sum + term(at));
    let list_of =
        |term: &dyn Fn(usize) -> Tensor| Tensor::stack(&Vec::from_iter((0..STEPS).map(term)), 0);
    let before_a_step = |step| {
        let loss = loss(step);
        let logged = loss.detach();
        loss.backward().unwrap()[&weight].eval().unwrap();
        logged
    };
    let habits: [(&str, &dyn Fn() -> Tensor); 7] = [
        ("a sum", &|| no_grad(|| sum_of(&loss))),
        ("a detached sum", &|| sum_of(&|step| loss(step).detach())),
        ("a list", &|| no_grad(|| list_of(&loss))),
        ("a sum in training", &|| sum_of(&before_a_step)),
        ("a list in training", &|| list_of(&before_a_step)),
        ("gradients", &|| sum_of(&|step| loss(step).backward().unwrap()[&weight].clone())),
        ("ops alone", &|| (0..SUM as usize).fold(ctx.zeros(()), |sum, _| -(-sum - 1.0))),
    ];
    let start = megabytes("VmHWM");
    for (name, habit) in habits {
        assert_eq!(values(&habit().sum(..)), [SUM], "{name}");
        let grown = megabytes("VmHWM") - start;
        assert!(grown < 75, "{name} took {grown} MB");
    }
}

#[test]
fn an_error_in_an_unread_value_waits_for_its_reader() {
    let ctx = context(&[]);
    let bad = ctx.ones(2).index_select(0, &ctx.arange(2..3));
    let total = (0..200).fold(bad, |total, step| total + batch(&ctx, step).amax(..));
    assert!(matches!(total.eval(), Err(Error::IndexOutOfRange { index: 2, .. })));
}

/// Leaves this process 300 MB more than it has.
fn limit_memory() {
    let (own, limit) = (std::process::id(), (megabytes("VmSize") + 300) << 20);
    let arguments = [format!("--pid={own}"), format!("--as={limit}")];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
}

type Case<'a> = (&'a str, &'a dyn Fn() -> Result<()>);

/// An op that gives no `Result` may panic with the same error. None may end the process.
fn assert_out_of_memory(cases: &[Case<'_>]) {
    for (name, case) in cases {
        eprintln!("{name}");
        let message = match catch_unwind(AssertUnwindSafe(case)) {
            Ok(outcome) => outcome.expect_err(name).to_string(),
            Err(panic) => *panic.downcast().unwrap(),
        };
        assert!(message.contains("out of memory"), "{name}: {message}");
    }
}

#[test]
fn sizes_beyond_memory_are_errors() {
    if !alone("memory::sizes_beyond_memory_are_errors") {
        return;
    }
    const HUGE: usize = 1 << 30;
    // It fits by itself as F32, but not with what an op needs beside it.
    const LARGE: usize = 50 << 20;
    let targets = every_target();
    limit_memory();
    for (ctx, _) in &targets[..2] {
        let flags = || ctx.full(LARGE, true);
        assert_out_of_memory(&[
            ("zeros", &|| ctx.zeros(HUGE).eval()),
            ("randn", &|| ctx.randn(HUGE).eval()),
            ("arange", &|| ctx.arange(HUGE).eval()),
            ("eye", &|| ctx.eye(1 << 16).eval()),
            ("an intermediate", &|| ctx.ones(HUGE).cumsum(0).amax(..).eval()),
            ("to_vec", &|| ctx.zeros(LARGE).to_vec::<f64>().map(drop)),
            ("nonzero", &|| flags().nonzero().map(drop)),
            ("masked_select", &|| ctx.ones(()).masked_select(&flags()).map(drop)),
            ("a mask", &|| ctx.ones(LARGE).index(s![flags()]).eval()),
            ("repeats", &|| ctx.ones(2).repeat_interleave_by(&ctx.full(2, HUGE), 0).map(drop)),
            ("index_put", &|| ctx.zeros(HUGE).index_put(s![..], 1.0).eval()),
            ("pad_reflect", &|| ctx.zeros(HUGE).pad_reflect((1, 1)).eval()),
            ("flip", &|| ctx.zeros(HUGE).flip(0).eval()),
            ("one_hot", &|| ctx.arange(4).one_hot(HUGE).eval()),
            ("unbind", &|| ctx.ones(HUGE).unbind(0)[0].eval()),
            ("split", &|| ctx.ones(HUGE).split(1, 0)[0].eval()),
            ("chunk", &|| ctx.ones(0).chunk(HUGE, 0)[0].eval()),
            ("argsort", &|| ctx.zeros(LARGE * 2 / 5).argsort(0, false).eval()),
            ("attention", &|| {
                let x = ctx.zeros((1, 1, HUGE, 8));
                x.flash_attention(&x, &x, &AttentionOptions::new().causal(true)).eval()
            }),
            ("pooling", &|| ctx.ones((1, 1, 7, 7)).adaptive_avg_pool2d((HUGE, 3)).eval()),
            ("many tensors", &|| {
                let mut all = Vec::with_capacity(1 << 17);
                loop {
                    all.push((ctx.tensor(&[1.0; 500], 500)?, vec![0u8; 1000]));
                }
            }),
            ("rope", &|| {
                ctx.zeros(RopeConfig::new(Pairing::Halves, HUGE, 1e4).frequencies().len()).eval()
            }),
            ("a cache's layers", &|| KvCache::new().layer(HUGE).state(0).unwrap().eval()),
            ("a cache's rows", &|| {
                let x = ctx.ones((HUGE, 1, 1, 8));
                KvCache::new().layer(0).attend(&x, &x, &x).eval()
            }),
            ("attention's gradients", &|| {
                let x = ctx.ones((1, 1, HUGE, 1)).requires_grad_(true);
                x.flash_attention(&x, &x, &AttentionOptions::new()).sum(..).backward().map(drop)
            }),
            ("quantizing", &|| ctx.zeros((HUGE / 32, 32)).to(DType::Q8_0).eval()),
        ]);
        let wide = ctx.arange(40_000).expand((2, 40_000)).cumsum(0).select(0, 1);
        assert_eq!(wide, ctx.arange(40_000) * 2);
        assert!(ctx.ones([4; 12]).to_string().contains("too many"));
        assert_eq!(values(&ctx.ones(3).sum(..)), [3.0]);
    }
}

#[test]
fn more_sequences_than_fit_in_memory_are_errors() {
    if !alone("memory::more_sequences_than_fit_in_memory_are_errors") {
        return;
    }
    let model = Model::open(&context(&[]), "tests/data/generation/model.gguf").unwrap();
    let batch_of = |count: usize| {
        let options = GenerateOptions::new().ignore_eos(true).max_tokens(2);
        Session::new(&model).generate_batch(&vec![[1]; count], &options).map(drop)
    };
    limit_memory();
    assert_out_of_memory(&[
        ("too many to list", &|| batch_of(10_000_000)),
        ("too many to cache", &|| batch_of(20_000)),
    ]);
    batch_of(2).unwrap();
}

#[test]
fn scratch_memory_and_records_of_ops_beyond_memory_are_errors() {
    if !alone("memory::scratch_memory_and_records_of_ops_beyond_memory_are_errors") {
        return;
    }
    let cpu = Backend::cpu(CpuOptions::new().threads(8).kernels(Kernels::Ggml)).unwrap();
    let ctx = context(&[&cpu]);
    limit_memory();
    assert_out_of_memory(&[
        ("a row for each thread", &|| ctx.zeros(16 << 20).softmax(0).eval()),
        ("a list for each expert", &|| {
            MixtureOfExperts::new(&ctx, 4, 4, 512, 16).forward(&ctx.ones((1, 6000, 4))).eval()
        }),
        ("ops", &|| (0..1 << 30).fold(ctx.ones(1).requires_grad_(true), |x, _| x.sin()).eval()),
    ]);
}
