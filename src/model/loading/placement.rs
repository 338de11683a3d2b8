//! Sharing a model's layers out among devices.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use crate::nn::StateDict;
use crate::{Backend, Context, Error, Result};

/// The rest of a device's free memory is left for the cache and for intermediate values.
const SHARE_FOR_WEIGHTS: f64 = 0.8;

type Resolver = dyn Fn(&str) -> Option<Backend> + Send + Sync;

/// Which of a context's backends each weight of a model is [loaded](super::LoadOptions) to.
///
/// As in llama.cpp, the embedding stays on the CPU, and the last layers go to the other backends
/// in their order. A weight's layer is the first number in its key, and the head counts as one
/// more layer. Each layer's cache lives with its weights.
///
/// ```
/// use ggml_torch::model::Placement;
///
/// let three_quarters_on_the_first = Placement::new().gpu_layers(20).tensor_split(&[3.0, 1.0]);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Placement {
    gpu_layers: Option<usize>,
    shares: Option<Vec<f32>>,
    resolver: Option<Arc<Resolver>>,
}

impl Placement {
    /// As many layers as fit in 80% of the devices' free memory, in proportion to it.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many layers leave the CPU, whether they fit or not.
    pub fn gpu_layers(self, count: usize) -> Self {
        Self { gpu_layers: Some(count), ..self }
    }

    /// Each device's share of those layers. A device that is left out gets none.
    pub fn tensor_split(self, shares: &[f32]) -> Self {
        Self { shares: Some(shares.to_vec()), ..self }
    }

    /// Asks `resolve` first for each key. The weights that it gives `None` for go by their layer.
    pub fn by_name(
        self,
        resolve: impl Fn(&str) -> Option<Backend> + Send + Sync + 'static,
    ) -> Self {
        Self { resolver: Some(Arc::new(resolve)), ..self }
    }

    /// The backend for each key of `declared` that does not simply stay on the CPU.
    ///
    /// `stored` gives the bytes of the checkpoint's tensor for a key, if it has one.
    pub(super) fn resolve(
        &self,
        ctx: &Context,
        declared: &StateDict,
        stored: impl Fn(&str) -> Option<usize>,
    ) -> Result<HashMap<String, Backend>> {
        let devices = &ctx.backends()[..ctx.backends().len() - 1];
        let free: Vec<f64> = devices.iter().map(|each| each.info().free_memory as f64).collect();
        let shares = self.shares(&free)?;
        let tied: HashMap<_, _> =
            declared.iter().filter_map(|(key, x)| Some((x.identity(), stored(key)?))).collect();
        let numbers =
            Vec::from_iter(BTreeSet::from_iter(declared.iter().flat_map(|x| number(x.0))));

        let (mut chosen, mut layers) = (HashMap::new(), vec![Layer::default(); numbers.len() + 1]);
        let mut past_the_embedding = false;
        for (key, tensor) in declared.iter() {
            let layer = number(key).and_then(|number| numbers.binary_search(&number).ok());
            past_the_embedding |= layer.is_some();
            if let Some(backend) = self.resolver.as_ref().and_then(|resolve| resolve(key)) {
                chosen.insert(key.to_owned(), backend);
            } else if past_the_embedding {
                let layer = &mut layers[layer.unwrap_or(numbers.len())];
                layer.bytes += stored(key).or(tied.get(&tensor.identity()).copied()).unwrap_or(0);
                layer.keys.push(key);
            }
        }

        let last = |count: usize| layers[layers.len() - count..].iter().zip(owners(count, &shares));
        let fits = |&count: &usize| {
            let mut room: Vec<f64> = free.iter().map(|free| free * SHARE_FOR_WEIGHTS).collect();
            last(count).for_each(|(layer, owner)| room[owner] -= layer.bytes as f64);
            room.iter().all(|&left| left >= 0.0)
        };
        let count = match self.gpu_layers {
            _ if devices.is_empty() => 0,
            Some(count) => count.min(layers.len()),
            None => (1..=layers.len()).rfind(fits).unwrap_or(0),
        };
        for (layer, owner) in last(count) {
            chosen.extend(layer.keys.iter().map(|&key| (key.to_owned(), devices[owner].clone())));
        }
        Ok(chosen)
    }

    fn shares(&self, free: &[f64]) -> Result<Vec<f64>> {
        let Some(given) = &self.shares else {
            return Ok(free.iter().map(|free| free.max(1.0)).collect());
        };
        let fault = if given.len() > free.len() {
            format!(
                "has more shares than there are devices beside the CPU, which is {}",
                free.len()
            )
        } else if !given.iter().all(|share| share.is_finite() && *share >= 0.0) {
            "has a share that is negative or not finite".into()
        } else if given.iter().all(|&share| share == 0.0) {
            "needs a share above 0".into()
        } else {
            return Ok(given.iter().map(|&share| share.into()).collect());
        };
        Err(Error::InvalidArgument(format!("the tensor split {given:?} {fault}")))
    }
}

#[derive(Clone, Default)]
struct Layer<'a> {
    keys: Vec<&'a str>,
    bytes: usize,
}

fn number(key: &str) -> Option<usize> {
    key.split('.').find_map(|part| part.parse().ok())
}

/// The device of each of `count` layers: the one whose share its start falls in.
fn owners(count: usize, shares: &[f64]) -> impl Iterator<Item = usize> {
    let total: f64 = shares.iter().sum();
    let ends = shares.iter().scan(0.0, |sum, share| {
        *sum += share;
        Some(*sum)
    });
    (0..count).map(move |layer| {
        ends.clone().take_while(|end| end * count as f64 <= total * layer as f64).count()
    })
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Placement").field("gpu_layers", &self.gpu_layers))
            .field("tensor_split", &self.shares)
            .finish_non_exhaustive()
    }
}
