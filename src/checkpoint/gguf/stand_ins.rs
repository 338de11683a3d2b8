//! Names and shapes that ggml's own reader takes, in place of those that it does not.

use super::{GGML_MAX_RANK, GGML_NAME_BYTES, MAX_NAME_BYTES, MAX_RANK};
use crate::checkpoint::{Entry, Metadata};

/// What the keys below start with.
pub(super) const PREFIX: &str = "ggml_torch.tensor.";

fn key(stored_name: &str, what: &str) -> String {
    format!("{PREFIX}{stored_name}.{what}")
}

/// The name and the sizes to write for the entry at `index`. The true ones are added to `keys`.
pub(super) fn replace(entry: &Entry, index: usize, keys: &mut Metadata) -> (String, Vec<usize>) {
    let (mut name, mut sizes) = (entry.name.clone(), entry.sizes.clone());
    let is_unfit = name.is_empty() || (GGML_NAME_BYTES..=MAX_NAME_BYTES).contains(&name.len());
    if is_unfit || name.starts_with(PREFIX) {
        name = format!("{PREFIX}{index}");
        keys.insert(key(&name, "name"), entry.name.as_str());
    }
    if (GGML_MAX_RANK + 1..=MAX_RANK).contains(&sizes.len()) {
        keys.insert(key(&name, "sizes"), Vec::from_iter(sizes.iter().map(|&size| size as u64)));
        let outer = sizes.drain(..=sizes.len() - GGML_MAX_RANK).product();
        sizes.insert(0, outer);
    }
    (name, sizes)
}

/// Undoes [`replace`].
pub(super) fn restore(
    name: String,
    sizes: Vec<usize>,
    keys: &Metadata,
) -> Result<(String, Vec<usize>), String> {
    let damaged = || format!("the true name or sizes of tensor {name:?} are damaged");
    let true_name: Option<String> = keys.get(&key(&name, "name")).map_err(|_| damaged())?;
    let true_sizes: Option<Vec<usize>> = keys.get(&key(&name, "sizes")).map_err(|_| damaged())?;
    let count = |sizes: &[usize]| sizes.iter().try_fold(1_usize, |n, &size| n.checked_mul(size));
    let fits = |own: &Vec<usize>| {
        own.len() <= MAX_RANK && own.last() == sizes.last() && count(own) == count(&sizes)
    };
    if !true_sizes.as_ref().is_none_or(fits) {
        return Err(damaged());
    }
    Ok((true_name.unwrap_or(name), true_sizes.unwrap_or(sizes)))
}
