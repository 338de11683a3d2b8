//! A tour of tensors: `cargo run --release --example tensors`.

use ggml_torch::{Context, DType, Result, keepdim, s};

fn main() -> Result<()> {
    let ctx = Context::cpu()?;
    ctx.manual_seed(0);

    // Shapes, negative dimensions and broadcasting are PyTorch's.
    let x = ctx.arange(12).to(DType::F32).reshape((3, -1));
    println!("{}", &x - x.mean(keepdim(-1)));

    // Views copy nothing, and every op takes every view.
    println!("{}", x.index(s![.., ..2]).t().sum(..));

    // Ops only record work. Reading a value runs it.
    let attention = (x.matmul(&x.t()) / 100.0).diag_mask_inf(0).softmax(-1);
    println!("{attention:.2}\nstrongest keys: {:?}", attention.argmax(-1).to_vec::<i64>()?);

    // A quantized weight is a tensor like any other.
    let (input, weight) = (ctx.randn((1, 256)), ctx.randn((4, 256)) / 16.0);
    for dtype in [DType::F32, DType::Q8_0, DType::Q4_K] {
        println!("{dtype}: {}", input.linear(&weight.to(dtype), None));
    }

    // A mistake in a shape panics at its line, and the `try_` twins return it instead.
    if let Err(error) = x.try_matmul(&x) {
        println!("{error}");
    }
    Ok(())
}
