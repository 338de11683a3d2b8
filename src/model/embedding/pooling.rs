//! [`Pooling`]: one vector from those of a text's tokens.

use std::str::FromStr;

use crate::Error;

/// How the vectors of a text's tokens become one: the modes of sentence-transformers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The first token's.
    Cls,
    /// The largest value in each dimension.
    Max,
    /// The mean.
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    MeanSqrtLen,
    /// The mean with the weights 1, 2, 3 and so on.
    WeightedMean,
    /// The last token's, which in a decoder alone has seen the whole text.
    Last,
}

/// Each with its name in sentence-transformers, its flag in older files of theirs, and its number
/// in GGUF. Several flags give their vectors in this order.
pub(super) const MODES: [(Pooling, &str, &str, Option<u32>); 6] = [
    (Pooling::Cls, "cls", "pooling_mode_cls_token", Some(2)),
    (Pooling::Max, "max", "pooling_mode_max_tokens", None),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens", Some(1)),
    (Pooling::MeanSqrtLen, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", None),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens", None),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken", Some(3)),
];

impl Pooling {
    pub(super) fn name(self) -> &'static str {
        MODES[self as usize].1
    }

    pub(super) fn gguf_id(self) -> Option<u32> {
        MODES[self as usize].3
    }

    /// The vector of `states`, which has a row of `width` for each token, and at least one.
    pub(super) fn apply(self, states: &[f32], width: usize) -> Vec<f32> {
        let (rows, count) = (states.chunks(width), (states.len() / width) as f64);
        let weighted_sum = |weight: &dyn Fn(f64) -> f64| {
            let mut sums = vec![0.0; width];
            for (row, position) in rows.clone().zip(1_u32..) {
                let weight = weight(position.into());
                sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += weight * f64::from(x));
            }
            sums.into_iter().map(|sum: f64| sum as f32).collect()
        };
        match self {
            Self::Cls => states[..width].to_vec(),
            Self::Last => states[states.len() - width..].to_vec(),
            Self::Max => rows.fold(vec![f32::NEG_INFINITY; width], |mut largest, row| {
                largest.iter_mut().zip(row).for_each(|(largest, &x)| *largest = largest.max(x));
                largest
            }),
            Self::Mean => weighted_sum(&|_| count.recip()),
            Self::MeanSqrtLen => weighted_sum(&|_| count.sqrt().recip()),
            Self::WeightedMean => {
                weighted_sum(&|position| 2.0 * position / (count * (count + 1.0)))
            }
        }
    }
}

/// The names are those of sentence-transformers, and llama.cpp's `last`.
impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let name = if name == "last" { Self::Last.name() } else { name };
        MODES.iter().find(|mode| mode.1 == name).map(|mode| mode.0).ok_or_else(|| {
            let known = MODES.map(|mode| mode.1).join(", ");
            Error::InvalidArgument(format!("the pooling {name:?} is not one of {known}"))
        })
    }
}
