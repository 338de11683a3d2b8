//! A language model over bytes, made of LSTM layers.

use ggml_torch::nn::{Embedding, Forward, LSTM, Linear, Module};
use ggml_torch::{Context, Tensor, s};

#[derive(Module)]
pub struct ByteLstm {
    embedding: Embedding,
    lstm: LSTM,
    head: Linear,
}

impl ByteLstm {
    pub fn new(ctx: &Context, width: usize, layers: usize) -> Self {
        Self {
            embedding: Embedding::new(ctx, 256, width),
            lstm: LSTM::new(ctx, width, width).num_layers(layers).batch_first(true),
            head: Linear::new(ctx, width, 256),
        }
    }

    /// How badly each byte of `windows`, which is `[batch, time]`, predicts the next.
    pub fn loss(&self, windows: &Tensor) -> Tensor {
        let (bytes, next) = (windows.index(s![.., ..-1]), windows.index(s![.., 1..]));
        let (states, _) = self.lstm.forward(&self.embedding.forward(&bytes), None);
        self.head.forward(&states).flatten(0, 1).cross_entropy(&next.flatten(0, 1))
    }
}
