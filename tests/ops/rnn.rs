//! Whole sequences against single steps, which run as ordinary ops.

use approx::assert_abs_diff_eq;
use ggml_torch::nn::{GRU, LSTM, Module};
use ggml_torch::{
    Backend, BackendScheduler, Context, CpuOptions, DType, Kernels, RnnOptions, Tensor, no_grad,
};

use crate::common::BASELINE;
use crate::{context, floats, refusal};

/// The output and then the state. A state of one part is a GRU's.
fn run(x: &Tensor, state: &[Tensor], weights: &[Tensor], options: &RnnOptions) -> Vec<Tensor> {
    let [h, c] = state else {
        return <[_; 2]>::from(x.gru(state.first(), weights, options)).into();
    };
    let (output, (h, c)) = x.lstm(Some((h, c)), weights, options);
    vec![output, h, c]
}

/// Both directions of one layer.
fn step_by_step(x: &Tensor, state: &[Tensor], weights: &[Tensor]) -> Vec<Tensor> {
    let direction = |number: usize| {
        let turned = |x: &Tensor| if number == 1 { x.flip(0) } else { x.clone() };
        let mut state = Vec::from_iter(state.iter().map(|part| part.narrow(0, number, 1)));
        let mut outputs = Vec::new();
        for step in turned(x).split(1, 0) {
            state = run(&step, &state, &weights[4 * number..][..4], &RnnOptions::new());
            outputs.push(state.remove(0));
        }
        [vec![turned(&Tensor::cat(&outputs, 0))], state].concat()
    };
    let pairs = direction(0).into_iter().zip(direction(1)).enumerate();
    pairs.map(|(at, (a, b))| Tensor::cat(&[a, b], if at == 0 { -1 } else { 0 })).collect()
}

#[test]
fn a_sequence_gives_the_results_and_gradients_of_its_steps_however_it_is_shared_out() {
    let setups = [(Kernels::Auto, 1), (Kernels::Auto, 3), (BASELINE, 4), (Kernels::Ggml, 2)];
    for (kernels, threads) in setups {
        let backend = Backend::cpu(CpuOptions::new().threads(threads).kernels(kernels)).unwrap();
        let ctx = Context::new(BackendScheduler::new([backend]).unwrap());
        ctx.manual_seed(threads as u64);
        for (gates, steps, batch, hidden) in
            [(4, 4, 3, 150), (3, 3, 1, 131), (4, 3, 101, 19), (3, 5, 70, 32)]
        {
            let leaf = |sizes: &[usize], scale| (ctx.randn(sizes) * scale).requires_grad_(true);
            let (x, rows) = (leaf(&[steps, batch, 5], 1.0), gates * hidden);
            let state = Vec::from_iter((2..gates).map(|_| leaf(&[2, batch, hidden], 0.5)));
            let shapes = [&[rows, 5][..], &[rows, hidden], &[rows], &[rows]];
            let weights = Vec::from_iter(shapes.repeat(2).iter().map(|sizes| leaf(sizes, 0.1)));
            let both = RnnOptions::new().bidirectional(true);
            let (whole, steps) =
                (run(&x, &state, &weights, &both), step_by_step(&x, &state, &weights));
            let cotangents = Vec::from_iter(whole.iter().map(|part| ctx.randn(part.sizes())));
            let with_gradients = |results: Vec<Tensor>| {
                let terms = results.iter().zip(&cotangents).map(|(y, g)| (y * g).sum(..));
                let gradients = terms.reduce(|sum, term| sum + term).unwrap().backward().unwrap();
                let leaves = state.iter().chain(&weights).chain([&x]);
                let all = [results, leaves.map(|leaf| gradients[leaf].clone()).collect()].concat();
                ctx.eval(&all).unwrap();
                all
            };
            let (got, expected) = (with_gradients(whole), with_gradients(steps));
            for (got, expected) in got.iter().zip(&expected) {
                assert_abs_diff_eq!(got, expected, epsilon = 1e-4);
            }
            let unsaved = no_grad(|| run(&x, &state, &weights, &both));
            assert!(unsaved.iter().zip(&got).all(|(a, b)| floats(a) == floats(b)));
        }
    }
}

#[test]
fn gradients_can_be_taken_after_the_output_was_read() {
    let ctx = context();
    let (mut gru, x) = (GRU::new(&ctx, 2, 3), ctx.randn((6, 2)));
    gru.requires_grad_(true);
    let [early, late] = [true, false].map(|is_read| {
        let loss = gru.forward(&x, None).0.sum(..);
        if is_read {
            loss.eval().unwrap();
        }
        floats(&loss.backward().unwrap()[&gru.parameters()[1]])
    });
    assert!(early == late && early.iter().all(|&gradient| gradient != 0.0));
}

#[test]
fn dropout_acts_between_layers_until_eval() {
    let ctx = context();
    let mut lstm = LSTM::new(&ctx, 3, 4).num_layers(2).dropout(1.0);
    let (x, other) = (ctx.randn((5, 2, 3)), ctx.randn((5, 2, 3)));
    let (output, (h, _)) = lstm.forward(&x, None);
    assert_eq!(output, lstm.forward(&other, None).0);
    assert_eq!(output.select(0, -1), h.select(0, 1));
    lstm.eval();
    assert_ne!(lstm.forward(&x, None).0, lstm.forward(&other, None).0);
    assert_eq!(lstm.forward(&x, None).1.0.select(0, 0), h.select(0, 0));
}

#[test]
fn quantized_weights_give_nearly_the_same() {
    let ctx = context();
    let (mut lstm, x) = (LSTM::new(&ctx, 32, 64), ctx.randn((7, 2, 32)));
    let exact = lstm.forward(&x, None).0;
    lstm.to(DType::Q8_0).unwrap();
    assert_eq!(lstm.state_dict().get("weight_hh_l0").unwrap().dtype(), DType::Q8_0);
    for steps in [1, 7] {
        let output = lstm.forward(&x.narrow(0, 0, steps), None).0;
        assert_abs_diff_eq!(output, exact.narrow(0, 0, steps), epsilon = 1e-2);
    }
}

#[test]
fn an_empty_batch_passes_and_wrong_shapes_are_refused() {
    let ctx = context();
    let (gru, options) = (GRU::new(&ctx, 3, 4), RnnOptions::new());
    assert_eq!(gru.forward(&ctx.ones((5, 0, 3)), None).0.sizes(), [5, 0, 4]);
    assert!(refusal(|| gru.forward(&ctx.ones((0, 2, 3)), None)).contains("no steps"));
    assert!(refusal(|| gru.forward(&ctx.ones((5, 2, 4)), None)).contains("[12, 4]"));
    let (x, h) = (ctx.ones((5, 2, 3)), ctx.ones((2, 4)));
    assert!(refusal(|| gru.forward(&x, Some(&h))).contains("[1, 2, 4]"));
    assert!(refusal(|| x.gru(None, &gru.parameters()[..3], &options)).contains("3 weights"));
    assert!(refusal(|| x.lstm(None, &gru.parameters(), &options)).contains("[16, 3]"));
    assert!(refusal(|| LSTM::new(&ctx, 3, 4).proj_size(4)).contains("proj_size"));
}
