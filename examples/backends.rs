//! The explicit API: devices, buffers and the scheduler.
//!
//! `cargo run --release --example backends [HOST:PORT]`, with a worker's address to use that.

use ggml_torch::nn::{Forward, Linear};
use ggml_torch::{Backend, BackendBuffer, BackendScheduler, Context, Result};

fn main() -> Result<()> {
    for device in Backend::devices()? {
        println!("{}: {} MiB free", device.name, device.free_memory >> 20);
    }
    let device = match std::env::args().nth(1) {
        Some(address) => Backend::connect(&address)?.remove(0),
        None => Backend::best()?,
    };
    let ctx = Context::new(BackendScheduler::new([device.clone()])?);
    let scheduler = ctx.scheduler();

    // The first layer moves to the device, into one buffer. The second stays on the CPU.
    let (first, second) = (Linear::new(&ctx, 256, 1024), Linear::new(&ctx, 1024, 10));
    println!("{:?}", BackendBuffer::for_module(&device, &first)?);
    let forward = |rows: usize| second.forward(&first.forward(&ctx.randn((rows, 256))).gelu());

    scheduler.reserve([&forward(512)])?;
    let y = forward(2);
    println!("{}", scheduler.allocate([&y])?);
    let running = scheduler.compute_async([&y])?;
    println!("this thread is free while {} computes", device.name());
    running.wait()?;
    println!("{y:.2}");

    scheduler.set_eval_callback(|op, result| {
        println!("{op} gave {:?}", result.sizes());
        true
    });
    forward(1).eval()
}
