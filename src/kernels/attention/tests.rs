use rand::Rng;
use rand::seq::IndexedRandom;

use super::*;
use crate::DType;
use crate::kernels::simd::Soft;
use crate::kernels::simd::testing::{Operand, for_each_simd, rng};
use crate::layout::Layout;

struct Case {
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Option<Operand>,
    bounds: Option<(Vec<i32>, Layout)>,
    soft_cap: Option<f32>,
    sinks: Option<Vec<f32>>,
    /// The slopes, and each sequence's origin.
    alibi: Option<(Vec<f32>, [i64; 2], Layout)>,
}

const SCALE: f32 = 0.7;

impl Case {
    fn random(seed: u64) -> Self {
        let rng = &mut rng(seed);
        let mut pick = |sizes: &[usize]| *sizes.choose(rng).unwrap();
        let (batch, key_heads, group) = (pick(&[1, 1, 2]), pick(&[1, 2]), pick(&[1, 2, 3, 4, 7]));
        let (queries, keys) = (pick(&[1, 1, 2, 5, 17, 70]), pick(&[1, 3, 64, 67, 150, 401]));
        let (dim, value_dim) = (pick(&[1, 7, 16, 35, 64]), pick(&[1, 5, 16, 40, 64]));
        let dtype = [DType::F32, DType::F16, DType::Q8_0, DType::F16][seed as usize % 4];
        let [dim, value_dim] = [dim, value_dim].map(|len| len.next_multiple_of(dtype.block_size()));
        let heads = key_heads * group;
        let mut case = Self {
            q: Operand::random(rng, DType::F32, &[batch, heads, queries, dim], true),
            k: Operand::random(rng, dtype, &[batch, key_heads, keys, dim], true),
            v: Operand::random(rng, dtype, &[batch, key_heads, keys, value_dim], true),
            mask: None,
            bounds: None,
            soft_cap: [None, None, Some(1.5), Some(50.0)].choose(rng).copied().flatten(),
            sinks: seed
                .is_multiple_of(3)
                .then(|| (0..heads).map(|_| rng.random_range(-4.0..8.0)).collect()),
            alibi: seed
                .is_multiple_of(5)
                .then(|| (alibi_slopes(8.0, heads).unwrap(), [3, -2], Layout::dense(&[batch]))),
        };
        if rng.random_bool(0.4) {
            let mut mask = Operand::random(rng, DType::F32, &[batch, heads, queries, keys], false);
            mask.values.iter_mut().filter(|x| **x < -0.3).for_each(|x| *x = f32::NEG_INFINITY);
            if rng.random_bool(0.3) {
                mask.layout.strides[1..3].fill(0);
            }
            mask.encode();
            case.mask = Some(mask);
        }
        if rng.random_bool(0.7) {
            let (window, causal) = (rng.random_range(0..2 * keys as i32), rng.random_bool(0.7));
            let bounds = (0..batch * queries).flat_map(|row| {
                let last = (keys + row % queries) as i32 - queries as i32;
                let end = if causal { last + 1 } else { rng.random_range(-2..keys as i32 + 9) };
                [end - window, end]
            });
            case.bounds = Some((bounds.collect(), Layout::dense(&[batch, queries, 2])));
        }
        for operand in [&mut case.k, &mut case.v] {
            if rng.random_bool(0.25) && !dtype.is_quantized() {
                let at = operand.position(&[0, 0, rng.random_range(0..keys), 0]);
                operand.values[at] = f32::NAN;
                operand.encode();
            }
        }
        case
    }

    fn args(&self) -> AttentionArgs<'_> {
        let (q, k, v) = (self.q.view(), self.k.view(), self.v.view());
        let bounds = self.bounds.as_ref().map(|(bounds, layout)| View {
            data: bytemuck::cast_slice(bounds),
            dtype: DType::I32,
            layout,
        });
        let mask = self.mask.as_ref().map(Operand::view);
        let alibi = self.alibi.as_ref().map(|(slopes, origins, layout)| Alibi {
            slopes,
            origins: View { data: bytemuck::cast_slice(origins), dtype: DType::I64, layout },
        });
        AttentionArgs {
            q,
            k,
            v,
            mask,
            sinks: self.sinks.as_deref(),
            alibi,
            bounds,
            scale: SCALE,
            soft_cap: self.soft_cap,
        }
    }

    fn expected(&self) -> Vec<f64> {
        let (q, v) = (&self.q.layout.sizes, &self.v.layout.sizes);
        let mut out = Vec::new();
        for row in 0..q[0] * q[2] * q[1] {
            let (b, t, h) = (row / q[1] / q[2], row / q[1] % q[2], row % q[1]);
            let key_head = h / (q[1] / v[1]);
            let sees = |key: &usize| {
                let pair = self.bounds.as_ref().map(|(bounds, _)| &bounds[row / q[1] * 2..]);
                pair.is_none_or(|pair| (pair[0]..pair[1]).contains(&(*key as i32)))
            };
            let weigh = |key: usize| {
                let term = |d| self.q.get(&[b, h, t, d]) * self.k.get(&[b, key_head, key, d]);
                let score = f64::from(SCALE) * (0..q[3]).map(term).sum::<f64>();
                let cap = self.soft_cap.map(f64::from);
                let score = cap.map_or(score, |cap| cap * (score / cap).tanh());
                let mask = self.mask.as_ref().map_or(0.0, |mask| mask.get(&[b, h, t, key]));
                let alibi = self.alibi.as_ref().map_or(0.0, |(slopes, origins, _)| {
                    f64::from(slopes[h]) * (origins[b] + t as i64 - key as i64).abs() as f64
                });
                (key, (score + mask + alibi).exp())
            };
            let weights: Vec<_> = (0..v[2]).filter(sees).map(weigh).collect();
            let sink = self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[h]).exp());
            let total = sink + weights.iter().map(|(_, weight)| weight).sum::<f64>();
            out.extend((0..v[3]).map(|d| {
                let terms = weights.iter().map(|&(key, w)| w * self.v.get(&[b, key_head, key, d]));
                terms.sum::<f64>() / if total == 0.0 { 1.0 } else { total }
            }));
        }
        out
    }
}

fn check<S: Simd>(simd: S, workers: &Workers, case: &Case, expected: &[f64], seed: u64) {
    let mut out = vec![f32::INFINITY; expected.len()];
    attend(simd, workers, &case.args(), &mut out).unwrap();
    for (at, (&got, &want)) in out.iter().zip(expected).enumerate() {
        let close = (f64::from(got) - want).abs() < 1e-5 || got.is_nan() && want.is_nan();
        assert!(close, "seed {seed}, {} lanes, element {at}: {got}, not {want}", S::LANES);
    }
}

#[test]
fn random_cases_match_f64_arithmetic() {
    for seed in 0..200 {
        let (case, workers) = (Case::random(seed), Workers::new(1 + seed as usize % 5));
        let expected = case.expected();
        check(Soft::<4>, &workers, &case, &expected, seed);
        for_each_simd!(|simd| check(simd, &workers, &case, &expected, seed));
    }
}
