//! One of a model's weights, and how it is made from what a checkpoint stores.

use std::collections::BTreeMap;
use std::ops::Range;

use super::quantized::Stored;
use super::tensor_rule::Edit;
use crate::{Context, DType, Error, Result, Tensor, fallible};

#[derive(Clone)]
pub(in crate::model) struct Weight {
    pub(super) source: Source,
    pub(super) edits: Vec<Edit>,
}

#[derive(Clone)]
pub(super) enum Source {
    Stored(Stored),
    /// One tensor for each expert, all alike.
    Stacked(BTreeMap<usize, Stored>),
    /// Numbers that transformers computes from `config.json`.
    Values(Vec<f32>),
    Given(Tensor),
}

/// Whether the tensor `key` is multiplied or looked up. The others are small, and would be widened
/// for every token: norms, biases, and the filters and constants of recurrent layers.
pub(super) fn is_matrix(key: &str, sizes: &[usize]) -> bool {
    let layer = key.strip_suffix(".weight");
    let is_small = |layer: &str| ["norm", "conv", "conv1d"].iter().any(|end| layer.ends_with(end));
    sizes.len() > 1 && layer.is_some_and(|layer| !is_small(layer))
}

impl Weight {
    pub(super) fn new(source: Source) -> Self {
        Self { source, edits: Vec::new() }
    }

    pub(super) fn stored_name(&self) -> &str {
        self.parts().next().map_or("config.json", Stored::name)
    }

    pub(super) fn stored_dtype(&self) -> DType {
        match &self.source {
            Source::Given(tensor) => tensor.dtype(),
            _ => self.parts().next().map_or(DType::F32, Stored::dtype),
        }
    }

    pub(super) fn parts(&self) -> Box<dyn Iterator<Item = &Stored> + '_> {
        match &self.source {
            Source::Stored(tensor) => Box::new([tensor].into_iter()),
            Source::Stacked(experts) => Box::new(experts.values()),
            Source::Values(_) | Source::Given(_) => Box::new([].into_iter()),
        }
    }

    fn stored_sizes(&self) -> Vec<usize> {
        let each = self.parts().next().map(Stored::sizes).unwrap_or_default();
        match &self.source {
            Source::Stored(_) => each,
            Source::Stacked(experts) => [&[experts.len()], &each[..]].concat(),
            Source::Values(values) => vec![values.len()],
            Source::Given(tensor) => tensor.sizes().to_vec(),
        }
    }

    /// `None` if the stored tensor does not fit the steps that lead from it.
    pub fn sizes(&self) -> Option<Vec<usize>> {
        self.edits.iter().try_fold(self.stored_sizes(), |sizes, edit| edit.sizes_after(sizes))
    }

    /// Comes to have the `wanted` sizes, if that takes only dimensions of size 1.
    pub(super) fn fit(&mut self, wanted: &[usize]) -> bool {
        let Some(sizes) = self.sizes() else { return false };
        let fits =
            sizes.iter().filter(|&&size| size != 1).eq(wanted.iter().filter(|&&size| size != 1));
        if fits && sizes != wanted {
            self.edits.push(Edit::Reshape(wanted.to_vec()));
        }
        fits
    }

    /// The name, the `wanted` sizes and the actual ones, all as the checkpoint has them.
    pub(super) fn misfit(&self, wanted: &[usize]) -> (String, Vec<usize>, Vec<usize>) {
        let wanted =
            self.edits.iter().rfold(wanted.to_vec(), |sizes, edit| edit.sizes_before(sizes));
        (self.stored_name().to_owned(), wanted, self.stored_sizes())
    }

    /// The values for the module, in the file's own memory unless they have to be changed.
    pub fn load(&self, ctx: &Context, key: &str) -> Result<Tensor> {
        let (values, stored) = (self.values(ctx)?, self.stored_dtype());
        let keeps_blocks = |edit: &Edit| matches!(edit, Edit::Rows(_) | Edit::Reshape(_));
        let dtype = match stored {
            _ if !is_matrix(key, values.sizes()) => DType::F32,
            // Quantizing again would add to the error.
            _ if stored.is_quantized() && !self.edits.iter().all(keeps_blocks) => DType::F16,
            _ => stored,
        };
        let is_view = self.mapped_rows().is_some() && values.dtype() == dtype;
        let values = if is_view { values } else { values.to(dtype).contiguous() };
        if !is_view && (dtype != stored || !self.edits.is_empty() || values.is_pending()) {
            values.eval()?;
            self.release();
        }
        Ok(values)
    }

    /// The rows that are taken, if they are one run of each matrix in a mapped file.
    fn mapped_rows(&self) -> Option<Range<usize>> {
        match (&self.source, &self.edits[..]) {
            (Source::Stored(Stored::Plain(tensor)), [Edit::Rows(rows)]) if tensor.is_mapped() => {
                rows.one_run_of(tensor.sizes().last_chunk::<2>()?[0])
            }
            _ => None,
        }
    }

    /// The values in whichever type the steps leave them.
    pub(super) fn values(&self, ctx: &Context) -> Result<Tensor> {
        if !self.stored_dtype().is_floating_point() {
            let (name, dtype) = (self.stored_name(), self.stored_dtype());
            return Err(Error::Unsupported(format!("the weight {name:?} holds {dtype} values")));
        }
        let stored = match &self.source {
            Source::Stored(tensor) => tensor.load(ctx)?,
            Source::Stacked(_) => self.stack(ctx)?,
            Source::Values(values) => ctx.tensor(values, values.len())?,
            Source::Given(tensor) => tensor.clone(),
        };
        match self.mapped_rows() {
            Some(rows) => Ok(stored.narrow(-2, rows.start, rows.len())),
            None => self.edits.iter().try_fold(stored, |x, edit| edit.apply(&x)),
        }
    }

    fn stack(&self, ctx: &Context) -> Result<Tensor> {
        let (dtype, sizes) = (self.stored_dtype(), self.stored_sizes());
        let mut bytes = fallible::with_capacity(dtype.bytes(sizes.iter().product()))?;
        for part in self.parts() {
            bytes.extend_from_slice(&part.load(ctx)?.bytes()?);
            part.tensor().release();
        }
        ctx.tensor_from_bytes(dtype, &sizes, bytes.into())
    }

    /// Takes the file's pages out of this process's memory, until they are read again.
    pub(super) fn release(&self) {
        self.parts().for_each(|part| part.tensor().release());
    }
}
