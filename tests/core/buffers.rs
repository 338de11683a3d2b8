use ggml_torch::device::BufferUsage;
use ggml_torch::nn::{Forward, Linear, Module};
use ggml_torch::{Backend, BackendBuffer, DType, Error};

use crate::support::{context, every_target, second_device, values};

#[test]
fn a_tensor_keeps_its_value_in_a_buffer_and_its_views_follow() {
    for (ctx, device) in every_target() {
        let buffer = BackendBuffer::new(&device, 4096, BufferUsage::Weights).unwrap();
        let (x, ids) = (ctx.arange(6).to(DType::F32).reshape((2, 3)), ctx.arange(3));
        let column = x.select(1, 2);
        x.assign_buffer(&buffer).unwrap();
        ids.assign_buffer(&buffer).unwrap();
        assert_eq!(ctx.scheduler().tensor_backend(&column), Some(device.clone()));
        assert_eq!(values(&(column * 2.0)), [4.0, 10.0]);
        assert_eq!(ids.to_vec::<i64>().unwrap(), [0, 1, 2]);
        assert_eq!((buffer.size(), buffer.used()), (4096, buffer.alignment() + 24));
        assert_eq!(buffer.usage(), BufferUsage::Weights);
        assert_eq!(buffer.is_host(), device.name() == "CPU");
    }
}

#[test]
fn views_double_assignment_and_overflow_are_refused() {
    for (ctx, device) in every_target() {
        let buffer = BackendBuffer::new(&device, 1024, BufferUsage::Any).unwrap();
        let x = ctx.randn((4, 4));
        for view in [x.t(), x.narrow(0, 0, 2), ctx.ones((2, 2))] {
            assert!(view.assign_buffer(&buffer).unwrap_err().to_string().contains("is a view"));
        }
        x.assign_buffer(&buffer).unwrap();
        assert!(x.clone().assign_buffer(&buffer).unwrap_err().to_string().contains("already"));
        let large = ctx.zeros(256);
        assert!(matches!(large.assign_buffer(&buffer), Err(Error::OutOfMemory { .. })));
        assert_eq!((values(&large), buffer.used()), (vec![0.0; 256], 64));
        for size in [1 << 50, usize::MAX] {
            let huge = BackendBuffer::new(&device, size, BufferUsage::Any);
            assert!(matches!(huge, Err(Error::OutOfMemory { .. })));
        }
    }
}

#[test]
fn a_buffer_is_reset_only_when_empty_and_then_serves_again() {
    for (ctx, device) in every_target() {
        let mut buffer = BackendBuffer::new(&device, 64, BufferUsage::Any).unwrap();
        for round in 0..3 {
            let x = ctx.tensor(&[round as f32; 16], 16).unwrap();
            x.assign_buffer(&buffer).unwrap();
            let pending = (&x + &x).sum(..);
            drop(x);
            assert!(buffer.reset().is_err());
            assert_eq!(values(&pending), [32.0 * round as f32]);
            buffer.reset().unwrap();
        }
    }
}

#[test]
fn any_order_of_drops_is_safe() {
    let device = second_device();
    for order in 0..6 {
        let ctx = context(&[&device]);
        let x = ctx.tensor(&[1.0, 2.0], 2).unwrap();
        let buffer = BackendBuffer::for_tensors(&device, [&x, &x], BufferUsage::Any).unwrap();
        let later = &x * &x;
        let mut owners: Vec<Box<dyn Send>> = vec![Box::new(ctx), Box::new(x), Box::new(buffer)];
        drop(owners.remove(order % 3));
        drop(owners.remove(order / 3));
        drop(owners);
        assert_eq!(values(&later), [1.0, 4.0]);
    }
}

#[test]
fn a_module_or_a_context_moves_into_one_buffer() {
    for (ctx, device) in every_target() {
        let layer = Linear::new(&ctx, 64, 64);
        let x = ctx.randn((1, 64));
        let before = layer.forward(&x);
        before.eval().unwrap();
        let buffer = BackendBuffer::for_module(&device, &layer).unwrap();
        assert_eq!(buffer.size(), (64 * 64 + 64) * 4);
        assert!(BackendBuffer::for_module(&device, &layer).is_err());
        assert!((layer.forward(&x) - &before).abs().amax(..).item::<f32>().unwrap() < 1e-3);

        let unused = ctx.zeros(128);
        let rest = BackendBuffer::for_context(&device, &ctx, BufferUsage::Any).unwrap();
        assert_eq!(rest.size(), (64 + 128) * 4);
        for tensor in layer.parameters().iter().chain([&x, &unused]) {
            assert_eq!(ctx.scheduler().tensor_backend(tensor), Some(device.clone()));
        }
    }
}

#[test]
fn a_buffer_of_a_foreign_device_is_refused() {
    let buffer = BackendBuffer::new(&second_device(), 64, BufferUsage::Any).unwrap();
    let error = context(&[&Backend::cpu(1).unwrap()]).zeros(2).assign_buffer(&buffer).unwrap_err();
    assert!(error.to_string().contains("not among the context's backends"), "{error}");
}
