//! Loops as a PyTorch user writes them, whose time and memory must follow the job.

use ggml_torch::{Context, DType, Error, Tensor, s};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::naive::Array;
use crate::support::{assert_close, context, every_target, values};

/// The bytes that the CPU holds for intermediate values.
fn working_memory(ctx: &Context) -> usize {
    ctx.scheduler().last_graph().unwrap().memory.last().unwrap().1
}

#[test]
fn a_recurrent_loop_keeps_any_number_of_states_forward_and_backward() {
    const DECAY: f64 = 0.5;
    for (ctx, device) in every_target() {
        for steps in [100, 300, 700] {
            let given = Array::random(&[steps, 8], &mut Pcg64Mcg::seed_from_u64(0));
            let x = given.tensor(&ctx).to_device(&device).requires_grad_(true);
            let weight = (ctx.eye(8) * DECAY).to_device(&device);
            let total = || {
                let (mut states, mut outputs) = (vec![ctx.zeros(8)], Vec::new());
                for step in 0..steps {
                    states.push((states[step].linear(&weight, None) + x.select(0, step)).tanh());
                    outputs.push(states[step + 1].linear(&weight, None));
                }
                Tensor::stack(&outputs, 0) + Tensor::stack(&states[1..], 0)
            };
            let (mut states, mut gradient) = (vec![0.0; 8], vec![0.0; 8 * (steps + 1)]);
            (0..8 * steps).for_each(|at| states.push((DECAY * states[at] + given.data[at]).tanh()));
            for at in (0..8 * steps).rev() {
                let slope = 1.0 - states[at + 8].powi(2);
                gradient[at] = slope * (1.0 + DECAY + DECAY * gradient[at + 8]);
            }
            let what = || format!("{steps} steps on {device:?}");
            let expected = Vec::from_iter(states[8..].iter().map(|state| state * (1.0 + DECAY)));
            ctx.scheduler().reserve([&total()]).unwrap();
            assert_close(&values(&total()), &expected, 1e-3, what);
            let grads = total().sum(..).backward().unwrap();
            assert_close(&values(&grads[&x]), &gradient[..8 * steps], 1e-3, what);
        }
    }
}

#[test]
fn host_values_that_a_device_is_done_with_in_any_order_do_not_end_the_process() {
    for (ctx, device) in every_target() {
        let given = Vec::from_iter((0..700).map(|at| ctx.tensor(&[at as f32; 8], 8).unwrap()));
        let start = ctx.zeros(8).to_device(&device);
        start.eval().unwrap();
        let sum = given.iter().chain(given.iter().step_by(2)).fold(start, |sum, x| sum + x);
        assert_eq!(values(&sum), [(699 * 350 + 349 * 350) as f32; 8]);
    }
}

#[test]
fn a_pass_with_many_scalars_stays_whole_on_a_device() {
    for (ctx, device) in every_target() {
        let start = ctx.zeros(8).to_device(&device);
        start.eval().unwrap();
        let sum = (0..1000).fold(start, |sum, _| (sum + 1.0).softmax(0));
        assert_eq!(values(&sum), [0.125; 8]);
        let splits = ctx.scheduler().last_graph().unwrap().splits;
        assert!(splits.iter().map(|split| split.ops).sum::<usize>() >= 2000, "{splits:?}");
    }
}

#[test]
fn writes_in_a_loop_take_no_memory_but_that_of_their_target() {
    const STEPS: usize = 200;
    let bytes = 4 * 8 * STEPS * 64;
    for (ctx, _) in &every_target()[..2] {
        let (mut out, row) = (ctx.zeros((8, STEPS, 64)), ctx.ones((8, 64)));
        for step in 0..STEPS {
            out = out.index_put(s![.., step], &row * step as f32);
        }
        let expected = Vec::from_iter((0..bytes / 4).map(|at| (at / 64 % STEPS) as f32));
        assert_eq!(values(&out), expected);
        assert!(working_memory(ctx) < bytes / 8);

        // Each write that really copied would need a second target beside the first.
        let before = out.clone();
        for step in 1..STEPS {
            out = out.index_put(s![.., step], out.select(1, step - 1) + 2.0);
            out = out.index_add(1, &ctx.arange(step..step + 1), &-row.unsqueeze(1));
            out = out.index_put(s![0, 0], out.index(s![1, 0]));
        }
        assert_eq!(values(&(out * 1.0)), expected);
        assert!(working_memory(ctx) < bytes * 3 / 2);
        assert_eq!(values(&before), expected);
    }
}

#[test]
fn gradients_of_writes_and_sums_of_integers_copy_no_target_either() {
    const STEPS: usize = 100;
    let (ctx, bytes) = (context(&[]), 4 * STEPS * 4096);
    let mut counts = ctx.new_tensor(DType::I32, (STEPS, 4096));
    for step in 0..STEPS {
        counts = counts.index_add(0, &ctx.arange(step / 2..step / 2 + 1), &ctx.full((1, 4096), 1));
    }
    counts.eval().unwrap();
    assert!(counts.dtype() == DType::I32 && working_memory(&ctx) < bytes * 3 / 2);
    assert_eq!(values(&counts.select(1, 7)), [[2.0; STEPS / 2], [0.0; STEPS / 2]].concat());

    let ctx = context(&[]);
    let (mut out, row) = (ctx.zeros((STEPS, 4096)), ctx.ones(4096).requires_grad_(true));
    for step in 0..STEPS {
        out = out.index_put(s![step], &row * step as f32);
    }
    let grads = out.sum(..).backward().unwrap();
    drop(out);
    assert_eq!(values(&grads[&row]), [(STEPS * (STEPS - 1) / 2) as f32; 4096]);
    // The parts of the gradient take as much as the target, and a copy would take a third share.
    assert!(working_memory(&ctx) < bytes * 5 / 2, "{}", working_memory(&ctx));
}

#[test]
fn a_loop_that_reads_what_it_writes_can_be_evaluated_again_after_a_failure() {
    for (ctx, _) in every_target() {
        let mut x = ctx.tensor(&[1.0, 2.0], 2).unwrap();
        for _ in 0..3 {
            x = x.index_put(s![0], x.select(0, 0) * 2.0);
        }
        let failure = x.index_select(0, &ctx.arange(2..3)).eval();
        assert!(matches!(failure, Err(Error::IndexOutOfRange { .. })));
        assert_eq!(values(&x), [8.0, 2.0]);
    }
}

#[test]
fn index_put_writes_the_elements_that_index_reads() {
    use ggml_torch::Indexer;

    let (ctx, mut rng) = (context(&[]), Pcg64Mcg::seed_from_u64(0));
    for _ in 0..400 {
        let sizes = Vec::from_iter((0..rng.random_range(1..5)).map(|_| rng.random_range(1..5i64)));
        let mut indexers = Vec::new();
        for &size in &sizes[..rng.random_range(0..=sizes.len())] {
            let [a, b] = [(); 2].map(|()| rng.random_range(-size..size));
            indexers.extend(rng.random_bool(0.2).then_some(Indexer::NEW_AXIS));
            indexers.push(match rng.random_range(0..7) {
                0 => a.into(),
                1 => Indexer::from(a..).step(2),
                2 => (a..b).into(),
                3 => [a, b].into(),
                4 => ctx.tensor(&[a, b, a], (3, 1)).unwrap().into(),
                5 => ctx.full((), a).into(),
                _ => (..).into(),
            });
        }
        let numbers = ctx.arange(sizes.iter().product::<i64>()).reshape(&sizes);
        let chosen = numbers.index(&indexers);
        let mut expected = vec![-1; numbers.numel()];
        chosen.to_vec::<i64>().unwrap().into_iter().for_each(|at| expected[at as usize] = at);
        let written = numbers.full_like(-1).index_put(&indexers, &chosen);
        assert_eq!(written.to_vec::<i64>().unwrap(), expected, "{sizes:?} {indexers:?}");
    }
    let past_its_own_dimension = ctx.zeros((3, 3)).index_put(s![0, [3]], 1.0).eval();
    assert!(matches!(past_its_own_dimension, Err(Error::IndexOutOfRange { size: 3, .. })));
}

#[test]
fn small_evaluations_give_back_what_a_large_one_took_unless_the_two_take_turns() {
    for (ctx, device) in every_target() {
        let graph = |rows: usize| ctx.ones((rows, 1024)).to_device(&device).softmax(1).sum(..);
        let held = || ctx.scheduler().last_graph().unwrap().memory[0].1;
        let is_held_after = |small_ones: usize| {
            graph(5000).eval().unwrap();
            (0..small_ones).for_each(|_| assert_eq!(values(&graph(2)), [2.0]));
            held() > 1 << 20
        };
        assert_eq!([4, 12, 12, 40].map(is_held_after), [true, false, true, false]);
        ctx.scheduler().reserve([&graph(5000)]).unwrap();
        assert!(is_held_after(140));
    }
}
