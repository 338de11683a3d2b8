//! PyTorch's `Model`.

use ggml_torch::nn::{Activation, Forward, Linear, Module};
use ggml_torch::{Context, Tensor, s};

#[derive(Module)]
struct Linear2 {
    weight: Tensor,
    bias: Tensor,
}

impl Linear2 {
    fn new(ctx: &Context) -> Self {
        Self { weight: ctx.zeros((4, 4)), bias: ctx.zeros(4) }
    }
}

impl Forward for Linear2 {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.linear(&self.weight, Some(&self.bias))
    }
}

#[derive(Module)]
pub struct Model {
    #[module(rename = "match.a \"b\"\n}")]
    match_a_b: Linear,
    #[module(rename = "match.größe")]
    match_gr_e: Activation,
    #[module(rename = "match.fn")]
    match_fn: Linear2,
    #[module(rename = "Self")]
    self_: Tensor,
}

impl Model {
    /// Its weights are still to be loaded.
    pub fn new(ctx: &Context) -> Self {
        Self {
            match_a_b: Linear::new(ctx, 4, 4),
            match_gr_e: Activation::Tanh,
            match_fn: Linear2::new(ctx),
            self_: ctx.zeros((4, 4)),
        }
    }

    /// - `input`: F32 `[a, 4]`, with `a` up to 16.
    /// - `more_shift`: F32 `[b]`, with `b` up to 32.
    pub fn forward(&self, input: &Tensor, more_shift: &Tensor) -> (Tensor, Tensor, Tensor, Tensor) {
        let ctx = input.context();
        let x = self.match_fn.forward(&self.match_gr_e.forward(&self.match_a_b.forward(input)));
        let x = x.matmul(&self.self_) + &self.match_fn.bias;
        let product = x.index(s![.., ..;2]) * 2;
        let index_put = x.index_put(s![.., ..;2], &product).index_put(s![.., ..;2], &product).t();
        let index_put =
            index_put.index_put(s![3], index_put.select(0, 3) + more_shift.index(s![..;2])).t();
        let index_put_2 = index_put.flatten(0, 1).index_put(s![0], ctx.full((), f32::NEG_INFINITY));
        let index_put_2 = index_put_2.view_as(&index_put);
        let index_put_2 = index_put_2.index_put(s![index_put_2.gt(0.7)], 0.699999988079071);
        let select = index_put_2.select(0, 1);
        let output = select.clone();
        (x, index_put_2.exp(), select, output)
    }
}
