//! Makes the keys and shapes of a checkpoint fit a module.

use indexmap::IndexMap;

use super::pattern::{Match, Pattern};
use crate::nn::StateDict;
use crate::{Error, Int, Result, Tensor};

/// # Loading aids
///
/// These choose keys by a pattern, which matches a whole key or the path of a module above it:
/// `encoder.norm` matches `encoder.norm.weight`, but not `encoder.norm2.weight`. `*` stands for any
/// text between two dots, and `**` for any number of parts. In a new name, wildcards stand for what
/// those of the pattern matched, in order. No tensor is computed until it is used.
///
/// ```
/// use ggml_torch::nn::{Module, MultiheadAttention, StateDict};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let file = StateDict::from_iter([
///     ("attn.c_attn.weight", ctx.randn((8, 24))),
///     ("attn.c_proj.weight", ctx.randn((8, 8))),
///     ("attn.masked_bias", ctx.zeros(())),
/// ]);
/// let state = file
///     .ignore("**.masked_bias")
///     .transpose("attn.c_*")?
///     .split("attn.c_attn", 0, &[("q_proj", 8), ("k_proj", 8), ("v_proj", 8)])?
///     .rename("attn.c_proj", "out_proj")?;
/// MultiheadAttention::new(&ctx, 8, 2).bias(false).load_state_dict(&state)?;
/// # Ok::<(), ggml_torch::Error>(())
/// ```
impl StateDict {
    /// Replaces what `pattern` matches with `name`. Either may be empty, to add or strip a prefix.
    ///
    /// It is an error if two tensors end up under one key.
    pub fn rename(self, pattern: &str, name: &str) -> Result<Self> {
        let pattern = Pattern::new(pattern);
        let name = replacement("rename", &pattern, name)?;
        let renamed = self.into_iter().map(|(key, tensor)| {
            (pattern.find(&key).map_or(key, |found| name.fill(&found)), tensor)
        });
        distinct("rename", renamed)
    }

    /// Leaves out the keys that `pattern` matches, if there are any.
    #[must_use]
    pub fn ignore(self, pattern: &str) -> Self {
        let pattern = Pattern::new(pattern);
        self.into_iter().filter(|(key, _)| pattern.find(key).is_none()).collect()
    }

    /// Swaps the last two dimensions of the tensors that `pattern` matches. Vectors, such as a
    /// matched layer's bias, stay as they are.
    ///
    /// It is an error if no matrix matches, since loading would not notice with a square one.
    pub fn transpose(self, pattern: &str) -> Result<Self> {
        let wanted = Pattern::new(pattern);
        let is_chosen = |key: &str, tensor: &Tensor| tensor.dim() > 1 && wanted.find(key).is_some();
        if !self.iter().any(|(key, tensor)| is_chosen(key, tensor)) {
            return Err(refusal("transpose", format!("{pattern:?} matches no matrix")));
        }
        let turn = |(key, tensor): (String, Tensor)| match is_chosen(&key, &tensor) {
            true => (key, tensor.transpose(-1, -2).contiguous()),
            false => (key, tensor),
        };
        Ok(self.into_iter().map(turn).collect())
    }

    /// Cuts each tensor that `pattern` matches along `dim` into `parts`, each a name and a size.
    ///
    /// A pattern that names a layer splits its weight and its bias. Rows are not copied.
    pub fn split(self, pattern: &str, dim: impl Int, parts: &[(&str, usize)]) -> Result<Self> {
        let (pattern, dim) = (Pattern::new(pattern), dim.int());
        let names = parts.iter().map(|(name, _)| replacement("split", &pattern, name));
        let names = names.collect::<Result<Vec<_>>>()?;
        let sizes: Vec<usize> = parts.iter().map(|&(_, size)| size).collect();
        let total = sizes.iter().fold(0, |sum: usize, &size| sum.saturating_add(size));

        let mut entries = Vec::new();
        for (key, tensor) in self {
            let Some(found) = pattern.find(&key) else {
                entries.push((key, tensor));
                continue;
            };
            let rank = tensor.dim() as i64;
            if !(-rank..rank).contains(&dim) || tensor.size(dim) != total {
                let shape = tensor.sizes();
                let why = format!("{key:?} is {shape:?}, not {sizes:?} along dimension {dim}");
                return Err(refusal("split", why));
            }
            let pieces = names.iter().zip(tensor.split_with_sizes(&sizes[..], dim));
            entries.extend(pieces.map(|(name, piece)| (name.fill(&found), piece.contiguous())));
        }
        distinct("split", entries)
    }

    /// Joins the tensors that `patterns` match along `dim`, under `name`: the inverse of
    /// [`split`](Self::split). Those whose wildcards match the same text belong together.
    pub fn fuse(self, patterns: &[&str], dim: impl Int, name: &str) -> Result<Self> {
        let wanted: Vec<Pattern> = patterns.iter().map(|pattern| Pattern::new(pattern)).collect();
        let Some(fewest) = wanted.iter().min_by_key(|pattern| pattern.wildcards()) else {
            return Err(refusal("fuse", "no patterns were given".into()));
        };
        let (name, dim) = (replacement("fuse", fewest, name)?, dim.int());

        let mut groups: IndexMap<Match, Vec<Option<Tensor>>> = IndexMap::new();
        let mut entries = Vec::new();
        for (key, tensor) in self {
            match (0..).zip(&wanted).find_map(|(at, pattern)| Some((at, pattern.find(&key)?))) {
                Some((at, found)) => {
                    groups.entry(found).or_insert(vec![None; wanted.len()])[at] = Some(tensor);
                }
                None => entries.push((key, tensor)),
            }
        }
        for (found, parts) in groups {
            let key = name.fill(&found);
            if let Some(absent) = parts.iter().position(Option::is_none) {
                let absent = wanted[absent].fill(&found);
                return Err(refusal("fuse", format!("{key:?} needs {absent:?}, which is absent")));
            }
            let fused = Tensor::try_cat(&Vec::from_iter(parts.iter().flatten()), dim);
            let fused = fused.map_err(|error| refusal("fuse", format!("{key:?}: {error}")))?;
            entries.push((key, fused));
        }
        distinct("fuse", entries)
    }
}

fn replacement(aid: &str, pattern: &Pattern, name: &str) -> Result<Pattern> {
    let replacement = Pattern::new(name);
    if replacement.wildcards() > pattern.wildcards() {
        return Err(refusal(aid, format!("{name:?} has more wildcards than the pattern")));
    }
    Ok(replacement)
}

fn distinct(aid: &str, entries: impl IntoIterator<Item = (String, Tensor)>) -> Result<StateDict> {
    let mut state = StateDict::new();
    for (key, tensor) in entries {
        if state.get(&key).is_some() {
            return Err(refusal(aid, format!("two tensors would have the key {key:?}")));
        }
        state.insert(key, tensor);
    }
    Ok(state)
}

fn refusal(aid: &str, why: String) -> Error {
    Error::InvalidArgument(format!("{aid}: {why}"))
}
