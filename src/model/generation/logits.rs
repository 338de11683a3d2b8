//! Arithmetic on one row of logits.

use std::cmp::Ordering;

use crate::{Error, Result};

/// Elements that the loops below handle at once, so that they compile to vector instructions.
const LANES: usize = 32;

/// A token and its logit or log-probability.
pub(super) type Scored = (u32, f32);

/// The first token with the highest logit. NaN, +inf and a row of -inf are errors.
pub(super) fn best(logits: &[f32]) -> Result<Scored> {
    let (blocks, tail) = logits.as_chunks::<LANES>();
    let mut padded = [f32::NEG_INFINITY; LANES];
    padded[..tail.len()].copy_from_slice(tail);

    let (mut highest, mut nan) = ([f32::NEG_INFINITY; LANES], [0_u32; LANES]);
    for block in blocks.iter().chain([&padded]) {
        for lane in 0..LANES {
            highest[lane] = if block[lane] > highest[lane] { block[lane] } else { highest[lane] };
            nan[lane] |= u32::from(block[lane].is_nan());
        }
    }
    let max = highest.into_iter().fold(f32::NEG_INFINITY, f32::max);
    if nan.contains(&1) || !max.is_finite() {
        return Err(Error::NonFiniteLogits);
    }
    let holds_max = |block: &&[f32; LANES]| block.iter().fold(false, |any, &x| any | (x == max));
    let start = LANES * blocks.iter().take_while(|block| !holds_max(block)).count();
    let offset = logits[start..].iter().take_while(|&&logit| logit != max).count();
    Ok(((start + offset) as u32, max))
}

/// What a logit exceeds its log-probability by.
pub(super) fn log_sum_exp(logits: &[f32]) -> Result<f32> {
    let (_, max) = best(logits)?;
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    Ok(max + sum.ln() as f32)
}

/// The `count` best tokens whose logits reach `floor`, best first; ties go to the lower id.
pub(super) fn top(logits: &[f32], count: usize, floor: f32) -> Vec<Scored> {
    let order = |a: &Scored, b: &Scored| {
        b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
    };
    if count == 0 {
        return Vec::new();
    }
    // The floor rises each time the candidates are halved, so most tokens cost one comparison.
    let (mut kept, mut floor) = (Vec::new(), floor.max(f32::MIN));
    for (token, &logit) in (0..).zip(logits) {
        if logit >= floor {
            kept.push((token, logit));
            if kept.len() / 2 >= count {
                floor = kept.select_nth_unstable_by(count - 1, order).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn best_and_top_agree_with_a_stable_sort() {
        let mut rng = rand_pcg::Pcg64::seed_from_u64(1);
        for _ in 0..500 {
            let length = rng.random_range(1..200);
            let logits: Vec<f32> = (0..length).map(|_| rng.random_range(-9..9) as f32).collect();
            let mut sorted: Vec<Scored> = (0..).zip(logits.iter().copied()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));

            assert_eq!(best(&logits).unwrap(), sorted[0]);
            let count = rng.random_range(0..length + 3);
            assert_eq!(top(&logits, count, f32::NEG_INFINITY), sorted[..count.min(length)]);
        }
    }

    #[test]
    fn rows_without_a_finite_maximum_are_errors() {
        for flaw in [f32::NAN, f32::INFINITY] {
            for place in [0, 40, 69] {
                let mut logits = [1.0; 70];
                logits[place] = flaw;
                assert!(matches!(best(&logits), Err(Error::NonFiniteLogits)));
            }
        }
        assert!(best(&[f32::NEG_INFINITY; 3]).is_err());
        assert_eq!(best(&[f32::NEG_INFINITY, -3.0]).unwrap(), (1, -3.0));
    }
}
