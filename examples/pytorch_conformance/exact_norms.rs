//! The gradients of `layer_norm` and `group_norm` in f64.
//!
//! Over one or two elements they are zero or nearly so, and what PyTorch gives is mostly the
//! rounding error of its own kernel. These tell whether a difference is ours or PyTorch's.

use ggml_torch::Tensor;
use serde_json::{Value, json};

use crate::call::Call;

/// Of the input, then of the weight and the bias if there are any, as the cases file has them.
pub fn gradients(call: &Call, cotangent: &Tensor) -> Option<Value> {
    let x = call.tensor(0, "input").ok()?;
    // The elements that are normalized together, and those in a row that share a weight.
    let (width, run): (usize, usize) = match call.op.as_str() {
        "nn.functional.layer_norm" => {
            (call.ints(1, "normalized_shape").ok()?.iter().product::<i64>() as usize, 1)
        }
        "nn.functional.group_norm" => {
            let run = x.sizes()[2..].iter().product();
            (x.size(1) * run / call.count(1, "num_groups", 1).ok()?, run)
        }
        _ => return None,
    };
    let weight = call.optional::<Tensor>(2, "weight").ok()?;
    let bias = call.optional::<Tensor>(3, "bias").ok()?;
    let eps: f64 = call.get_or(4, "eps", 1e-5).ok()?;
    let channels = weight.as_ref().or(bias.as_ref()).map_or(1, Tensor::numel);
    let gains = weight.as_ref().map_or(Ok(vec![1.0; channels]), Tensor::to_vec::<f64>).ok()?;
    let (values, g) = (x.to_vec::<f64>().ok()?, cotangent.to_vec::<f64>().ok()?);

    let (mut of_x, mut of_weight, mut of_bias) = (vec![], vec![0.0; channels], vec![0.0; channels]);
    for start in (0..values.len()).step_by(width.max(1)) {
        let mean = |term: &dyn Fn(usize) -> f64| {
            (start..start + width).map(term).sum::<f64>() / width as f64
        };
        let center = mean(&|at| values[at]);
        let scale = (mean(&|at| (values[at] - center).powi(2)) + eps).sqrt().recip();
        let y = |at: usize| (values[at] - center) * scale;
        let of_y = |at: usize| g[at] * gains[at / run % channels];
        let (shift, tilt) = (mean(&of_y), mean(&|at| of_y(at) * y(at)));
        for at in start..start + width {
            of_x.push((of_y(at) - shift - y(at) * tilt) * scale);
            of_weight[at / run % channels] += g[at] * y(at);
            of_bias[at / run % channels] += g[at];
        }
    }
    let encoded = |(tensor, data): (Option<Tensor>, Vec<f64>)| {
        let data = Vec::from_iter(data.iter().map(f64::to_string));
        Some(json!({ "dtype": "float32", "shape": tensor?.sizes(), "data": data }))
    };
    let all = [(Some(x), of_x), (weight, of_weight), (bias, of_bias)];
    Some(all.into_iter().filter_map(encoded).collect())
}
