//! The layers that can hold an adapter.

use crate::nn::derived::{MemberMut, MemberRef};
use crate::nn::{Embedding, Linear, LowRank, layers, layers_mut, overflows};
use crate::{DType, Error, Result, Tensor};

/// A [`Linear`] or an [`Embedding`], as it is now.
pub(super) struct Site {
    pub path: String,
    pub weight: Tensor,
    pub lora: Option<LowRank>,
    /// Its weight is then `[inputs, outputs]`.
    pub is_embedding: bool,
}

/// The embeddings, and then the linear layers in the order of their fields.
pub(super) fn sites<'a>(root: impl Fn() -> MemberRef<'a>) -> Vec<Site> {
    let site = |path, weight: &Tensor, lora: &Option<LowRank>, is_embedding| Site {
        path,
        weight: weight.clone(),
        lora: lora.clone(),
        is_embedding,
    };
    let tables = layers::<Embedding>(root()).into_iter();
    let tables = tables.map(|(path, table)| site(path, &table.weight, &table.lora, true));
    let linear = layers::<Linear>(root()).into_iter();
    tables
        .chain(linear.map(|(path, layer)| site(path, &layer.weight, &layer.lora, false)))
        .collect()
}

/// Adds each linear layer's adapter into its weight.
pub(super) fn merge_linear(root: MemberMut<'_>) -> Result<()> {
    for (_, layer) in layers_mut::<Linear>(root) {
        let Some(lora) = &layer.lora else { continue };
        // The layer's own factor must not reach the adapter's part.
        let change = match &layer.scale {
            Some(scale) => lora.product() / scale.detach(),
            None => lora.product(),
        };
        (layer.weight, layer.lora) = (changed(&layer.weight, &change)?, None);
    }
    Ok(())
}

/// Adds each embedding's adapter into its weight.
pub(super) fn merge_embeddings(root: MemberMut<'_>) -> Result<()> {
    for (_, table) in layers_mut::<Embedding>(root) {
        let Some(lora) = &table.lora else { continue };
        (table.weight, table.lora) = (changed(&table.weight, &lora.product().t())?, None);
    }
    Ok(())
}

/// A quantized weight becomes F16, since quantizing again can round the change away.
pub(super) fn changed(weight: &Tensor, change: &Tensor) -> Result<Tensor> {
    let dtype = if weight.dtype().is_quantized() { DType::F16 } else { weight.dtype() };
    let sum = (weight.detach() + change).to(dtype).contiguous();
    sum.eval()?;
    if overflows(&weight.detach(), &sum)? {
        return Err(Error::InvalidArgument(format!("an adapted weight is too large for {dtype}")));
    }
    Ok(sum.requires_grad_(weight.requires_grad()))
}
