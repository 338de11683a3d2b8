//! The tensors of a folder, of which FP8 and MXFP4 ones are stored in two parts.

use std::collections::HashSet;

use serde::Deserialize;

use super::HfConfig;
use super::hf_config::unsupported;
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::{Context, DType, Error, Result, Tensor, fallible};

/// One weight as a checkpoint holds it.
#[derive(Clone)]
pub(super) enum Stored {
    Plain(StoredTensor),
    /// Each scale serves `block` rows and columns.
    Fp8 {
        values: StoredTensor,
        scales: StoredTensor,
        block: [usize; 2],
    },
    /// Bytes `[.., blocks, 16]` of two values each, and an exponent for each block.
    Mxfp4 {
        nibbles: StoredTensor,
        exponents: StoredTensor,
    },
}

#[derive(Deserialize)]
struct Quantization {
    quant_method: Option<String>,
    weight_block_size: Option<[usize; 2]>,
}

/// Scales for quantizing activations or the cache, which are not quantized here.
const UNUSED_SCALES: [&str; 3] = ["activation_scale", ".k_scale", ".v_scale"];

/// The weights of a folder, each joined with its scales.
pub(super) fn weights_of(checkpoint: &Checkpoint, hf: &HfConfig) -> Result<Vec<Stored>> {
    let Some(Quantization { quant_method, weight_block_size }) = hf.get("quantization_config")?
    else {
        return Ok(checkpoint.tensors().cloned().map(Stored::Plain).collect());
    };
    if !matches!(quant_method.as_deref(), Some("fp8" | "mxfp4")) {
        let method = quant_method.unwrap_or_default();
        return Err(unsupported(&format!("the method {method:?} in quantization_config")));
    }
    let (mut weights, mut scales) = (Vec::new(), HashSet::new());
    for tensor in checkpoint.tensors() {
        let mut scales_named = |name: String| {
            let missing = || Error::Config(format!("{name:?} is missing beside its weight"));
            let found = checkpoint.tensor(&name).ok_or_else(missing)?;
            scales.insert(found.name());
            Ok::<_, Error>(found)
        };
        let name = tensor.name();
        weights.push(match name.strip_suffix("_blocks") {
            Some(stem) => Stored::mxfp4(tensor, scales_named(format!("{stem}_scales"))?)?,
            None if tensor.is_fp8() => {
                Stored::fp8(tensor, scales_named(format!("{name}_scale_inv"))?, weight_block_size)?
            }
            None => Stored::Plain(tensor.clone()),
        });
    }
    let is_scale =
        |name: &str| scales.contains(name) || UNUSED_SCALES.iter().any(|end| name.ends_with(end));
    weights.retain(|weight| !is_scale(weight.name()));
    Ok(weights)
}

impl Stored {
    fn fp8(
        values: &StoredTensor,
        scales: &StoredTensor,
        block: Option<[usize; 2]>,
    ) -> Result<Self> {
        let fitted = || {
            let (stack, matrix) = values.sizes().split_last_chunk::<2>()?;
            let is_one_each =
                scales.sizes().iter().product::<usize>() == stack.iter().product::<usize>();
            let block = if is_one_each { *matrix } else { block? };
            let grid = [0, 1].map(|dim| matrix[dim].div_ceil(block[dim].max(1)));
            let fits = is_one_each || scales.sizes() == [stack, &grid].concat();
            (fits && !block.contains(&0) && scales.dtype().is_floating_point()).then_some(block)
        };
        let block = fitted().ok_or_else(|| misfit(values, scales))?;
        Ok(Self::Fp8 { values: values.clone(), scales: scales.clone(), block })
    }

    fn mxfp4(nibbles: &StoredTensor, exponents: &StoredTensor) -> Result<Self> {
        let blocks = exponents.sizes().iter().product::<usize>();
        let fits = exponents.sizes().len() > 1
            && nibbles.sizes() == [exponents.sizes(), &[16]].concat()
            && (nibbles.nbytes(), exponents.nbytes()) == (16 * blocks, blocks);
        match fits {
            true => Ok(Self::Mxfp4 { nibbles: nibbles.clone(), exponents: exponents.clone() }),
            false => Err(misfit(nibbles, exponents)),
        }
    }

    /// The part with the values.
    pub fn tensor(&self) -> &StoredTensor {
        match self {
            Self::Plain(values) | Self::Fp8 { values, .. } => values,
            Self::Mxfp4 { nibbles, .. } => nibbles,
        }
    }

    pub fn name(&self) -> &str {
        self.tensor().name()
    }

    pub fn dtype(&self) -> DType {
        if matches!(self, Self::Mxfp4 { .. }) { DType::MXFP4 } else { self.tensor().dtype() }
    }

    pub fn sizes(&self) -> Vec<usize> {
        let Self::Mxfp4 { exponents, .. } = self else { return self.tensor().sizes().to_vec() };
        let (blocks, outer) = exponents.sizes().split_last().expect("the rank was checked");
        [outer, &[blocks * DType::MXFP4.block_size()]].concat()
    }

    pub fn load(&self, ctx: &Context) -> Result<Tensor> {
        match self {
            Self::Plain(tensor) => tensor.load(ctx),
            Self::Fp8 { values, scales, block } => {
                let (values, mut scales) = (values.load(ctx)?, scales.load(ctx)?);
                let (stack, matrix) = values.sizes().split_at(values.dim() - 2);
                let grid = [0, 1].map(|dim| matrix[dim].div_ceil(block[dim]));
                scales = scales.reshape([stack, &grid].concat());
                for dim in [0, 1] {
                    let owners = ctx.arange(matrix[dim]).floor_divide(block[dim]);
                    scales = scales.index_select(stack.len() + dim, &owners);
                }
                Ok((&values * scales).to(self.dtype()))
            }
            Self::Mxfp4 { nibbles, exponents } => {
                let mut bytes = fallible::with_capacity(nibbles.nbytes() + exponents.nbytes())?;
                let (nibbles, exponents) = (nibbles.raw()?, exponents.raw()?);
                for (pairs, &exponent) in nibbles.as_chunks::<16>().0.iter().zip(&*exponents) {
                    // Here neighbours share a byte. In ggml, values that are 16 apart do.
                    let value = |index: usize| pairs[index / 2] >> (index % 2 * 4) & 15;
                    bytes.push(exponent);
                    bytes
                        .extend(std::array::from_fn::<_, 16, _>(|i| value(i) | value(i + 16) << 4));
                }
                ctx.tensor_from_bytes(DType::MXFP4, &self.sizes(), bytes.into())
            }
        }
    }
}

fn misfit(values: &StoredTensor, scales: &StoredTensor) -> Error {
    Error::Config(format!("the scales {scales:?} do not fit {values:?} and quantization_config"))
}
