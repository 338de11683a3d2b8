//! Drawing categories by their weights.

use bytemuck::cast_slice_mut;
use rand::{Rng, SeedableRng};
use rand_distr::Exp1;
use rand_pcg::Pcg64Mcg;

use crate::kernels::{Cpu, View};
use crate::{Error, Result, fallible};

/// From weights `[rows, categories]` and `[seed, replacement]`, to `[rows, draws]`.
pub(crate) fn multinomial(_: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (weights, settings) = (x[0].dense::<f32>(), x[1].dense::<i64>());
    let (rows, categories) = (x[0].layout.sizes[0], x[0].layout.sizes[1]);
    let mut random = Pcg64Mcg::seed_from_u64(settings[0] as u64);
    let out: &mut [i64] = cast_slice_mut(out);
    let draws = out.len() / rows;
    for (weights, out) in weights.chunks(categories).zip(out.chunks_mut(draws)) {
        let is_valid = weights.iter().all(|weight| (0.0..f32::INFINITY).contains(weight));
        if !is_valid || weights.iter().all(|&weight| weight == 0.0) {
            let reason = "multinomial: weights must be finite, not negative, and not all zero";
            return Err(Error::InvalidArgument(reason.into()));
        }
        match settings[1] != 0 || draws == 1 {
            true => with_replacement(weights, &mut random, out)?,
            false => without_replacement(weights, &mut random, out)?,
        }
    }
    Ok(())
}

fn with_replacement(weights: &[f32], random: &mut Pcg64Mcg, out: &mut [i64]) -> Result<()> {
    let mut total = 0.0;
    let sums = fallible::collect(weights.iter().map(|&weight| {
        total += f64::from(weight);
        total
    }))?;
    for out in out {
        // Above zero and at most the total, so that it never falls on a weight of zero.
        let point = (1.0 - random.random::<f64>()) * total;
        *out = sums.partition_point(|&sum| sum < point) as i64;
    }
    Ok(())
}

/// A race in which each category waits an exponential time, with its weight as the rate.
fn without_replacement(weights: &[f32], random: &mut Pcg64Mcg, out: &mut [i64]) -> Result<()> {
    let time = |weight: &f32| random.sample::<f64, _>(Exp1) / f64::from(weight.abs());
    let mut arrivals = fallible::collect(weights.iter().map(time).zip(0_i64..))?;
    let order = |a: &(f64, i64), b: &(f64, i64)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
    arrivals.select_nth_unstable_by(out.len() - 1, order);
    arrivals[..out.len()].sort_unstable_by(order);
    out.iter_mut().zip(arrivals).for_each(|(out, (_, category))| *out = category);
    Ok(())
}
