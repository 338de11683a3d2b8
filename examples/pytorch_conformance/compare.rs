//! PyTorch's tensors as the cases file has them, and comparing ours with them.

use ggml_torch::{Context, DType, Tensor};
use serde_json::Value;

pub struct Values {
    shape: Vec<usize>,
    data: Data,
}

enum Data {
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Bools(Vec<bool>),
}

impl Values {
    pub fn parse(json: &Value) -> Result<Self, String> {
        fn list<T>(json: &Value, read: impl Fn(&Value) -> Option<T>) -> Option<Vec<T>> {
            json.as_array()?.iter().map(read).collect()
        }
        let float =
            |item: &Value| Some(item.as_f64().or_else(|| item.as_str()?.parse().ok())? as f32);
        let data = match json["dtype"].as_str() {
            Some("float32") => list(&json["data"], float).map(Data::Floats),
            Some("int64") => list(&json["data"], Value::as_i64).map(Data::Ints),
            Some("bool") => list(&json["data"], Value::as_bool).map(Data::Bools),
            _ => None,
        };
        match (list(&json["shape"], |size| size.as_u64()?.try_into().ok()), data) {
            (Some(shape), Some(data)) => Ok(Self { shape, data }),
            _ => Err("a tensor needs a `shape`, and `data` of float32, int64 or bool".into()),
        }
    }

    pub fn tensor(&self, ctx: &Context) -> Result<Tensor, String> {
        let tensor = match &self.data {
            Data::Floats(data) => ctx.tensor(data, &self.shape),
            Data::Ints(data) => ctx.tensor(data, &self.shape),
            Data::Bools(data) => ctx.tensor(data, &self.shape),
        };
        tensor.map_err(|error| error.to_string())
    }

    /// Says how `got` differs, if it does.
    pub fn compare(&self, got: &Tensor) -> Result<(), String> {
        let dtype = match self.data {
            Data::Floats(_) => DType::F32,
            Data::Ints(_) => DType::I64,
            Data::Bools(_) => DType::Bool,
        };
        if (got.dtype(), got.sizes()) != (dtype, &self.shape) {
            let (own, sizes) = (got.dtype(), got.sizes());
            return Err(format!("got {own}{sizes:?}, expected {dtype}{:?}", self.shape));
        }
        match &self.data {
            Data::Ints(expected) => each_pair(got, expected, |got, expected| got == expected),
            Data::Bools(expected) => each_pair(got, expected, |got, expected| got == expected),
            Data::Floats(expected) => {
                let finite = expected.iter().filter(|value| value.is_finite());
                let largest = finite.fold(0f32, |largest, value| largest.max(value.abs()));
                each_pair(got, expected, |got, expected| is_close(got, expected, largest))
            }
        }
    }
}

/// Compares the outputs of a call with `expected`, which is one tensor or a list of them.
pub fn compare(outputs: &[Tensor], expected: &Value) -> Result<(), String> {
    let expected = expected.as_array().map_or(std::slice::from_ref(expected), Vec::as_slice);
    if outputs.len() != expected.len() {
        return Err(format!("got {} tensors, expected {}", outputs.len(), expected.len()));
    }
    outputs.iter().zip(expected).try_for_each(|(got, json)| Values::parse(json)?.compare(got))
}

fn is_close(got: f32, expected: f32, largest: f32) -> bool {
    let [got, expected, largest] = [got, expected, largest].map(f64::from);
    match expected.is_finite() {
        true => (got - expected).abs() <= 1e-4 * expected.abs() + 1e-5 * largest + 1e-6,
        false => got == expected || got.is_nan() && expected.is_nan(),
    }
}

fn each_pair<T: ggml_torch::Element + std::fmt::Debug>(
    got: &Tensor,
    expected: &[T],
    agree: impl Fn(T, T) -> bool,
) -> Result<(), String> {
    let got: Vec<T> = got.to_vec().map_err(|error| error.to_string())?;
    if got.len() != expected.len() {
        return Err("the expected data do not fill their shape".into());
    }
    match (0..got.len()).find(|&at| !agree(got[at], expected[at])) {
        Some(at) => Err(format!("element {at} is {:?}, expected {:?}", got[at], expected[at])),
        None => Ok(()),
    }
}
