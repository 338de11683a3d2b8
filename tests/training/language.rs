//! The tiny Llama, with the batches and the loss of `tests/data/training/make.py`.

use ggml_torch::model::{CausalLm, Model};
use ggml_torch::nn::KvCache;
use ggml_torch::{Context, Tensor, s};

pub fn llama(ctx: &Context) -> Model {
    Model::open(ctx, "tests/data/generation/model.gguf").unwrap()
}

pub fn batch(ctx: &Context, step: usize) -> Tensor {
    (ctx.arange(4 * 17).reshape((4, 17)).square() + 7 * (step % 5)) % 288
}

pub fn logits(network: &dyn CausalLm, tokens: &Tensor, mut cache: KvCache) -> Tensor {
    let positions = tokens.context().arange(tokens.size(1)).expand_as(tokens);
    network.logits(&network.forward(tokens, &positions, &mut cache))
}

pub fn loss(model: &Model, step: usize) -> Tensor {
    let tokens = batch(model.context(), step);
    let logits = logits(model.module(), &tokens.index(s![.., ..-1]), KvCache::new());
    logits.flatten(0, 1).cross_entropy(&tokens.index(s![.., 1..]).flatten(0, 1))
}
