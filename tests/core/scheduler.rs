use std::sync::{Arc, Mutex, mpsc};

use ggml_torch::device::GraphInfo;
use ggml_torch::nn::{Forward, Linear, Module, Sequential};
use ggml_torch::{CancelToken, Context, DType, Error};

use crate::support::{context, every_target, second_device, values, worker};

fn places(graph: &GraphInfo) -> Vec<&str> {
    graph.splits.iter().map(|split| split.backend.name()).collect()
}

#[test]
fn work_follows_the_weights_from_device_to_device() {
    let (first, second) = (second_device(), worker());
    let ctx = context(&[&first, &second]);
    let mut layers = (0..3).fold(Sequential::new(), |all, _| all.append(Linear::new(&ctx, 32, 32)));
    let x = ctx.randn((2, 32));
    let expected = layers.forward(&x).silu();
    expected.eval().unwrap();
    let resolve = |key: &str| match &key[..1] {
        "0" => Some(first.clone()),
        "1" => Some(second.clone()),
        _ => None,
    };
    layers.place(&resolve).unwrap();

    let y = layers.forward(&x).silu();
    let graph = ctx.scheduler().allocate([&y]).unwrap();
    assert_eq!(places(&graph), [first.name(), second.name(), "CPU"]);
    assert!(graph.memory.iter().all(|(_, bytes)| *bytes > 0), "{graph}");
    assert_eq!(ctx.scheduler().tensor_backend(&y), None);
    ctx.scheduler().compute([&y]).unwrap();
    assert!((y - expected).abs().amax(..).item::<f32>().unwrap() < 1e-3);
}

#[test]
fn weights_stay_on_their_device_when_they_are_loaded_or_converted() {
    let device = second_device();
    let ctx = context(&[&device]);
    let (mut layer, source) = (Linear::new(&ctx, 32, 4), Linear::new(&ctx, 32, 4));
    let home = |layer: &Linear| ctx.scheduler().tensor_backend(&layer.weight);
    layer.to_device(&device).unwrap();
    layer.load_state_dict(&source.state_dict()).unwrap();
    assert_eq!(home(&layer), Some(device.clone()));
    assert_eq!(values(&layer.weight), values(&source.weight));
    layer.to(DType::Q8_0).unwrap();
    assert_eq!((layer.weight.dtype(), home(&layer)), (DType::Q8_0, Some(device)));
}

#[test]
fn a_chosen_backend_computes_and_keeps_the_value() {
    let device = second_device();
    let ctx = context(&[&device]);
    let (scheduler, x) = (ctx.scheduler(), ctx.tensor(&[1.0, 4.0], 2).unwrap());
    let root = x.sqrt();
    scheduler.set_tensor_backend(&root, &device).unwrap();
    let sum = &root + &x;
    sum.eval().unwrap();
    assert_eq!(places(&scheduler.last_graph().unwrap()), [device.name()]);
    assert_eq!(scheduler.tensor_backend(&root), Some(device.clone()));
    assert_eq!(values(&sum), [2.0, 6.0]);
    assert!(scheduler.set_tensor_backend(&x, &device).is_err());
    assert!(Context::cpu().unwrap().scheduler().compute([&x]).is_err());
}

#[test]
fn reserved_memory_serves_smaller_graphs() {
    for (ctx, device) in every_target() {
        let graph = |rows: usize| ctx.zeros((rows, 64)).to_device(&device).exp().sin().sum(..);
        let held = || ctx.scheduler().last_graph().unwrap().memory;
        ctx.scheduler().reserve([&graph(1000)]).unwrap();
        let reserved = held();
        assert!(reserved[0].1 >= 1000 * 64 * 4);
        assert!((graph(10).item::<f32>().unwrap() - 640.0 * 1f32.sin()).abs() < 0.1);
        assert_eq!(held(), reserved);
    }
}

#[test]
fn a_graph_too_large_for_memory_is_an_error() {
    for (ctx, device) in every_target() {
        let x = ctx.ones(1).to_device(&device);
        let huge = x.expand((1 << 21, 1 << 22)).exp().sum(..);
        assert!(matches!(huge.eval(), Err(Error::OutOfMemory { .. })));
        assert_eq!(values(&(x + 1.0)), [2.0]);
    }
}

#[test]
fn the_callback_sees_each_op_and_can_stop_the_run() {
    let ctx = Context::cpu().unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    ctx.scheduler().set_eval_callback(move |op, result| {
        let most = result.amax(..).item::<f32>().unwrap();
        log.lock().unwrap().push((op.to_owned(), most));
        most < 100.0
    });
    let x = ctx.tensor(&[4.0, 9.0], 2).unwrap();
    assert_eq!(values(&(x.sqrt() + &x)), [6.0, 12.0]);
    assert_eq!(*seen.lock().unwrap(), [("sqrt".into(), 3.0), ("add".into(), 12.0)]);
    let stopped = x.exp().log();
    assert!(matches!(stopped.eval(), Err(Error::Cancelled)));
    ctx.scheduler().clear_eval_callback();
    assert!((values(&stopped)[1] - 9.0).abs() < 1e-5);
    assert_eq!(seen.lock().unwrap().len(), 3);
}

#[test]
fn an_evaluation_in_the_background_can_be_awaited_or_cancelled() {
    let ctx = Context::cpu().unwrap();
    let (go, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    ctx.scheduler().set_eval_callback(move |_, _| gate.lock().unwrap().recv().is_err());
    let y = ctx.full(2, 9.0).sqrt();
    let running = ctx.scheduler().compute_async([&y]).unwrap();
    assert!(!running.is_finished());
    running.cancel();
    drop(go);
    assert!(matches!(running.wait(), Err(Error::Cancelled)));
    ctx.scheduler().compute_async([&y]).unwrap().wait().unwrap();
    assert_eq!(ctx.scheduler().tensor_backend(&y).unwrap().name(), "CPU");
    assert_eq!(values(&y), [3.0; 2]);
}

#[test]
fn a_cancelled_token_leaves_the_tensors_valid() {
    for (ctx, device) in every_target() {
        let (y, cancel) = (ctx.ones(2).to_device(&device) + 1.0, CancelToken::new());
        cancel.cancel();
        assert!(matches!(ctx.eval_until([&y], &cancel), Err(Error::Cancelled)));
        assert_eq!(values(&y), [2.0; 2]);
        device.synchronize();
    }
}
