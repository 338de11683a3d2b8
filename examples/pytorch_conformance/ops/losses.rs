//! The losses of `torch.nn.functional`, beyond `cross_entropy` and `mse_loss`.

use ggml_torch::{BceOptions, CrossEntropyOptions, Reduction, Tensor};

use super::functional::reduction;
use super::{Outputs, one};
use crate::call::{Call, NAMED, Stop};

pub fn run(call: &Call) -> Outputs {
    let (x, target) = (|| call.tensor(0, "input"), || call.tensor(1, "target"));
    one(match call.op.strip_prefix("nn.functional.").unwrap_or_default() {
        "nll_loss" => {
            let mut options = (CrossEntropyOptions::new().reduction(reduction(call)?))
                .ignore_index(call.get_or(NAMED, "ignore_index", -100i64)?);
            if let Some(weight) = call.optional(2, "weight")? {
                options = options.weight(&weight);
            }
            x()?.nll_loss_with(&target()?, &options)
        }
        "binary_cross_entropy" => x()?.binary_cross_entropy_with(&target()?, &binary(call)?),
        "binary_cross_entropy_with_logits" => {
            x()?.binary_cross_entropy_with_logits_with(&target()?, &binary(call)?)
        }
        "l1_loss" => x()?.l1_loss_with(&target()?, reduction(call)?),
        "smooth_l1_loss" => {
            x()?.smooth_l1_loss_with(&target()?, call.get_or(NAMED, "beta", 1.0)?, reduction(call)?)
        }
        "huber_loss" => {
            x()?.huber_loss_with(&target()?, call.get_or(NAMED, "delta", 1.0)?, reduction(call)?)
        }
        "kl_div" => {
            let is_batchmean = call.get_or(NAMED, "reduction", String::new())? == "batchmean";
            let reduction = if is_batchmean { Reduction::BatchMean } else { reduction(call)? };
            match call.get_or(NAMED, "log_target", false)? {
                true => x()?.kl_div_log_target(&target()?, reduction),
                false => x()?.kl_div(&target()?, reduction),
            }
        }
        _ => return Ok(None),
    })
}

fn binary(call: &Call) -> Result<BceOptions, Stop> {
    let mut options = BceOptions::new().reduction(reduction(call)?);
    if let Some(weight) = call.optional::<Tensor>(2, "weight")? {
        options = options.weight(&weight);
    }
    if let Some(weight) = call.optional::<Tensor>(NAMED, "pos_weight")? {
        options = options.pos_weight(&weight);
    }
    Ok(options)
}
