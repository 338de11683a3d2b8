//! Models with every kind of layer that uses a cache, written from ordinary ops.

use std::any::Any;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ggml_torch::model::{CausalLm, Model};
use ggml_torch::nn::{KvCache, LayerCache, Module};
use ggml_torch::{AttentionOptions, Backend, BackendScheduler, Context, DType, Tensor};

pub const VOCAB: usize = 48;
const WIDTH: usize = 16;
/// A pass over these tokens panics, after the layers have used the cache.
pub const POISON: [u32; 6] = [0, 47, 0, 0, 47, 0];

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    /// Uses no cache.
    Plain,
    /// A short convolution, and a sum that never forgets a token.
    Recurrent,
    /// Keeps this many floats that nothing reads.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Ballast(usize),
    Attention(Option<usize>),
    /// Reads the keys of an earlier layer, with a window of its own.
    Shared(usize, Option<usize>),
    Latent,
    /// Attention with a mask that it makes from the length of the cache.
    Masked,
}

use Layer::*;

pub const RECURRENT: &[Layer] = &[Recurrent, Plain, Recurrent];
pub const HYBRID: &[Layer] = &[Recurrent, Attention(None), Plain, Recurrent, Latent, Plain];
pub const SLIDING: &[Layer] = &[Attention(Some(5)), Attention(None), Attention(Some(40))];
pub const SHARED: &[Layer] =
    &[Attention(Some(9)), Attention(None), Shared(0, Some(9)), Shared(1, None), Shared(1, Some(3))];
pub const SLIDING_HYBRID: &[Layer] = &[Attention(Some(7)), Recurrent, Shared(0, Some(4))];

#[derive(Module)]
pub struct Toy {
    table: Tensor,
    weights: Vec<Tensor>,
    #[module(skip)]
    layers: Vec<Layer>,
    /// The number of tokens in each call of `forward`.
    #[module(skip)]
    passes: Mutex<Vec<usize>>,
    /// Makes the next logits fail to evaluate, after the cache has been written to.
    #[module(skip)]
    pub fails: AtomicBool,
}

pub fn toy(layers: &[Layer]) -> Model {
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap());
    Model::new(&ctx, Toy::new(&ctx, layers))
}

impl Toy {
    pub fn new(ctx: &Context, layers: &[Layer]) -> Self {
        ctx.manual_seed(3);
        let weights = layers.iter().map(|_| ctx.randn((3 * WIDTH, WIDTH)) * 0.25).collect();
        let (table, layers) = (ctx.randn((VOCAB, WIDTH)), layers.to_vec());
        let toy = Self { table, weights, layers, passes: Mutex::default(), fails: false.into() };
        ctx.eval(&toy.parameters()).unwrap();
        toy
    }

    pub fn of(model: &Model) -> &Self {
        (model.module() as &dyn Any).downcast_ref().unwrap()
    }

    /// The number of tokens in each call of `forward` since this was last asked.
    pub fn passes(&self) -> Vec<usize> {
        std::mem::take(&mut self.passes.lock().unwrap())
    }

    /// The logits `[tokens, VOCAB]` of a whole sequence, computed with no cache at all.
    pub fn reference(&self, sequence: &[u32]) -> Tensor {
        let ctx = self.table.context();
        let tokens = ctx.tensor(sequence, (1, sequence.len())).unwrap();
        self.logits(&self.run(&tokens, &ctx.arange(sequence.len()).unsqueeze(0), None)).squeeze(0)
    }

    fn run(&self, tokens: &Tensor, positions: &Tensor, mut cache: Option<&mut KvCache>) -> Tensor {
        let phases = positions.to(DType::F32).unsqueeze(-1) * 0.25;
        let mut x = tokens.embedding(&self.table) + phases.sin() * 0.5;
        let heads = |x: &Tensor| x.unflatten(-1, (2, WIDTH / 2)).transpose(1, 2);
        let joined = |x: Tensor| x.transpose(1, 2).flatten(2, -1);
        let mut keys = Vec::new();
        let has_mask = self.layers.iter().any(|layer| matches!(layer, Masked));
        let past = cache.as_ref().filter(|_| has_mask).map_or(0, |cache| cache.len());
        for (at, (layer, weight)) in self.layers.iter().zip(&self.weights).enumerate() {
            let parts = x.rms_norm(WIDTH, None, 1e-5).linear(weight, None).chunk(3, -1);
            let [q, k, v] = [0, 1, 2].map(|part| heads(&parts[part]));
            keys.push((k.clone(), v.clone()));
            x += match (*layer, cache.as_deref_mut()) {
                (Plain, _) | (Ballast(_), None) => parts[0].tanh(),
                (Ballast(size), Some(cache)) => {
                    let ballast = parts[0].sum([1, 2]).unsqueeze(1) + x.context().ones(size);
                    cache.layer(at).set_state(0, ballast);
                    parts[0].tanh()
                }
                (Recurrent, cache) => {
                    recurrent(&parts[0], tokens, cache.map(|cache| cache.layer(at)))
                }
                (Attention(window), Some(cache)) => {
                    joined(cache.layer(at).attend_with(&q, &k, &v, &causal(window)))
                }
                (Attention(window), None) => joined(q.flash_attention(&k, &v, &causal(window))),
                (Shared(source, window), Some(cache)) => {
                    joined(cache.layer(source).attend_shared(&q, &causal(window)))
                }
                (Shared(source, window), None) => {
                    joined(q.flash_attention(&keys[source].0, &keys[source].1, &causal(window)))
                }
                (Masked, cache) => {
                    let sees = x.context().arange(past + x.size(1)) % 3;
                    let options = causal(None).mask(&sees.to(DType::F32));
                    joined(match cache {
                        Some(cache) => cache.layer(at).attend_with(&q, &k, &v, &options),
                        None => q.flash_attention(&k, &v, &options),
                    })
                }
                (Latent, cache) => {
                    let (q, latent) = (Tensor::cat(&[q, v], -1), parts[1].unsqueeze(1));
                    joined(match cache {
                        Some(cache) => cache.layer(at).attend_latent(&q, &latent, 8, &causal(None)),
                        None => q.flash_attention(&latent, &latent.narrow(3, 0, 8), &causal(None)),
                    })
                }
            };
        }
        x
    }
}

fn causal(window: Option<usize>) -> AttentionOptions {
    let options = AttentionOptions::new().causal(true);
    window.map_or(options.clone(), |size| options.window(size))
}

/// It keeps a view, a sum, integers and nothing, and leaves a slot out.
fn recurrent(x: &Tensor, tokens: &Tensor, cache: Option<&mut LayerCache>) -> Tensor {
    let (ctx, [batch, time, width]) = (x.context(), x.dims());
    let before = |slot, dtype, sizes: &[usize]| {
        let state = cache.as_ref().and_then(|cache| cache.state(slot));
        let state = state.unwrap_or_else(|| ctx.new_tensor(dtype, sizes));
        assert_eq!((state.dtype(), state.sizes()), (dtype, sizes));
        state
    };
    let padded = Tensor::cat(&[before(0, DType::F32, &[batch, 2, width]), x.clone()], 1);
    let mixed = padded.narrow(1, 0, time) * 0.5 - padded.narrow(1, 1, time) + x;
    let sums = before(1, DType::F32, &[batch, 1, width]) + mixed.tanh().cumsum(1) * 0.1;
    let checksums = before(2, DType::I64, &[batch, 1]) + tokens.to(DType::I64).cumsum(1);
    let nothing = before(4, DType::F32, &[batch, 0, width]);
    if let Some(cache) = cache {
        cache.set_state(0, padded.narrow(1, time, 2));
        cache.set_state(1, sums.narrow(1, time - 1, 1));
        cache.set_state(2, checksums.narrow(1, time - 1, 1));
        cache.set_state(4, nothing);
    }
    mixed * 0.5 + sums.sin() + (checksums % 7).to(DType::F32).unsqueeze(-1) * 0.1
}

impl CausalLm for Toy {
    fn forward(&self, tokens: &Tensor, positions: &Tensor, cache: &mut KvCache) -> Tensor {
        self.passes.lock().unwrap().push(tokens.numel());
        let hidden = self.run(tokens, positions, Some(cache));
        let ids = tokens.to_vec::<u32>().unwrap_or_default();
        assert!(!ids.windows(POISON.len()).any(|ids| ids == POISON), "poison");
        hidden
    }

    fn logits(&self, hidden: &Tensor) -> Tensor {
        let logits = hidden.rms_norm(WIDTH, None, 1e-5).linear(&self.table, None) * 0.25;
        if self.fails.swap(false, Ordering::Relaxed) {
            return logits.gather(-1, &(logits.abs() + 1000.0).to(DType::I64));
        }
        logits
    }

    fn vocab_size(&self) -> usize {
        VOCAB
    }

    fn context_length(&self) -> usize {
        100_000
    }
}
