//! Sizes at which the kernels take their vector, tiled, fused and threaded paths, against naive
//! references in f64.

use ggml_torch::{ConvOptions, DType, Tensor, s};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::{context, floats, ints};

fn doubles(x: &Tensor) -> Vec<f64> {
    x.to_vec().unwrap()
}

#[track_caller]
fn assert_close(got: &Tensor, expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let (got, expected) = (floats(got), Vec::from_iter(expected));
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.into_iter().zip(expected).enumerate() {
        let is_close = (f64::from(got) - expected).abs() <= tolerance * (1.0 + expected.abs());
        let is_same = got == expected as f32 || got.is_nan() && expected.is_nan();
        assert!(
            is_same || is_close && expected.is_finite(),
            "element {at} is {got}, not {expected}"
        );
    }
}

#[test]
fn transposing_copies_put_every_element_in_its_place() {
    let ctx = context();
    for [batch, rows, columns] in [[1, 131, 257], [3, 16, 70], [5, 77, 17], [2, 300, 64]] {
        for dtype in [DType::F32, DType::I32, DType::I64] {
            let x = ctx.arange(batch * rows * columns).to(dtype).reshape((batch, rows, columns));
            let source = |at: i64| {
                at / (rows * columns) * rows * columns + at % rows * columns + at / rows % columns
            };
            let expected = Vec::from_iter((0..batch * rows * columns).map(source));
            assert_eq!(ints(&x.transpose(1, 2).contiguous()), expected);
            assert_eq!(ints(&(x.transpose(1, 2) * 1)), expected);
        }
    }
}

#[test]
fn joining_puts_every_element_in_its_place_for_short_and_long_rows() {
    let ctx = context();
    for [rows, width] in [[5000, 9], [300, 130], [7, 5000]] {
        let x = ctx.arange(rows * width).reshape((rows, width));
        let parts = x.split_with_sizes([1, width - 4, 3], 1);
        let transposed = parts[1].t().contiguous().t();
        assert_eq!(Tensor::cat(&[&parts[0], &transposed, &parts[2]], 1), x);
    }
}

#[test]
fn reductions_agree_over_every_dimension_of_every_permutation() {
    let x = context().randn((37, 45, 70));
    for order in [[0, 1, 2], [2, 0, 1], [1, 2, 0], [0, 2, 1]] {
        for dim in 0..3 {
            let x = x.permute(order);
            let values = doubles(&x.movedim(dim, -1));
            let rows = || values.chunks(x.size(dim));
            assert_close(&x.sum(dim), rows().map(|row| row.iter().sum()), 1e-5);
            assert_close(
                &x.amax(dim),
                rows().map(|row| row.iter().copied().fold(f64::MIN, f64::max)),
                0.0,
            );
            let total = |row: &[f64]| row.iter().map(|x| x.exp()).sum::<f64>();
            assert_close(&x.logsumexp(dim), rows().map(|row| total(row).ln()), 1e-6);
            assert_close(
                &x.softmax(dim).select(dim, 0),
                rows().map(|row| row[0].exp() / total(row)),
                1e-6,
            );
        }
    }
    assert_close(&context().full(1_000_000, 0.1).sum(..), [1e5], 1e-5);
    let spoiled = x.index_put(s![3, 4, 5], f32::NAN);
    assert_eq!(ints(&spoiled.amax(-1).isnan().nonzero().unwrap()), [3, 4]);
    assert_eq!(ints(&spoiled.amin(0).isnan().nonzero().unwrap()), [4, 5]);
}

#[test]
fn topk_of_long_rows_is_the_start_of_a_stable_sort() {
    let x = (context().randn((3, 20_011)) * 30).round().index_put(s![1, [20_010, 77]], f32::NAN);
    for k in [1, 2, 40, 500] {
        let chosen = ints(&x.topk(k, -1).1);
        for (row, chosen) in floats(&x).chunks(20_011).zip(chosen.chunks(k)) {
            let mut order = Vec::from_iter(0..row.len() as i64);
            order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
            assert_eq!(chosen, &order[..k]);
        }
    }
}

#[test]
fn powers_and_angles_follow_f64_over_their_whole_range() {
    let ctx = context();
    let special =
        [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 1e-40, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let special = ctx.tensor(&special, special.len()).unwrap();
    let values = Tensor::cat(&[ctx.randn(120) * (ctx.randn(120) * 4).exp(), special], 0);
    let all = doubles(&values);
    let expected = all.iter().flat_map(|base| all.iter().map(|exponent| base.powf(*exponent)));
    assert_close(&values.unsqueeze(1).pow(&values), expected, 2e-7);
    assert_close(&values.sin(), all.iter().map(|x| x.sin()), 3e-7);
    assert_close(&values.cos(), all.iter().map(|x| x.cos()), 3e-7);
    let exponents = ctx.arange(-140..127);
    assert_eq!(ctx.new_f32(2.0).pow(&exponents).log2(), exponents);
}

/// Random graphs of elementwise ops with shared steps, of which the fused kernels must not tell.
#[test]
fn chains_of_elementwise_ops_equal_their_steps_one_by_one() {
    let (ctx, mut random) = (context(), Pcg64Mcg::seed_from_u64(1));
    for round in 0..60 {
        let [rows, width] = *[[3, 5], [9, 2100], [700, 31]].choose(&mut random).unwrap();
        let mut pool = Vec::new();
        for _ in 0..1 + round % 3 {
            let [row, column] = [ctx.randn(width), ctx.randn((rows, 1))];
            let views =
                [ctx.randn((width, rows)).t(), ctx.randn((rows, 2 * width)).index(s![.., ..;2])];
            pool.extend([ctx.randn((rows, width)), row, column].into_iter().chain(views));
        }
        let flags = ctx.randn((width, rows)).gt(0);
        ctx.eval(pool.iter().chain([&flags])).unwrap();
        let spread = |x: &Tensor| floats(&x.expand((rows, width)));
        let mut naive = Vec::from_iter(pool.iter().map(spread));
        let flag_values = spread(&flags.t());
        for _ in 0..random.random_range(2..40) {
            let mut pick = || random.random_range(pool.len().saturating_sub(6)..pool.len());
            let (i, j, k) = (pool.len() - 1, pick(), random.random_range(0..pool.len()));
            let (a, b, c) = (&pool[i], &pool[j], &pool[k]);
            let (tensor, each): (Tensor, fn([f32; 4]) -> f32) = match random.random_range(0..7) {
                0 => (a + b - c, |[a, b, c, _]| a + b - c),
                1 => (a * 0.5 + c, |[a, _, c, _]| a * 0.5 + c),
                2 => ((a * b).clamp(-2, 2), |[a, b, ..]| (a * b).clamp(-2.0, 2.0)),
                3 => (a.lt(b).if_else(c, -a), |[a, b, c, _]| if a < b { c } else { -a }),
                4 => (a.abs().sqrt(), |[a, ..]| a.abs().sqrt()),
                5 => ((a.gt(c) | !b.gt(0)) * b, |[a, b, c, _]| f32::from(a > c || b <= 0.0) * b),
                _ => (
                    flags.t().if_else(a + 1, c),
                    |[a, _, c, flag]| if flag == 1.0 { a + 1.0 } else { c },
                ),
            };
            let element =
                |at: usize| each([naive[i][at], naive[j][at], naive[k][at], flag_values[at]]);
            naive.push((0..rows * width).map(element).collect());
            pool.push(tensor);
        }
        let (last, held) = (pool.len() - 1, random.random_range(0..pool.len()));
        let (result, held_tensor) = (pool[last].clone(), pool[held].clone());
        drop(pool);
        if round % 2 == 0 {
            assert!(spread(&result) == naive[last], "round {round}");
        } else {
            let is_positive = { result }.gt(0);
            let expected = naive[last].iter().map(|x| f32::from(*x > 0.0));
            assert!(spread(&is_positive).into_iter().eq(expected), "round {round}");
        }
        assert!(spread(&held_tensor) == naive[held], "round {round}");
    }
}

#[test]
fn convolutions_across_panels_and_blocks_are_the_plain_sums() {
    let ctx = context();
    // Batch, channels, outputs, groups, size, kernel, stride.
    let cases = [
        [2, 4, 2, 1, 70, 3, 1],
        [1, 30, 300, 2, 9, 3, 1],
        [1, 2, 3, 1, 80, 7, 3],
        [3, 6, 6, 6, 40, 5, 1],
        [1, 4, 2, 2, 85, 3, 1],
        [1, 6, 6, 6, 41, 3, 2],
        [2, 3, 5, 1, 64, 8, 8],
    ];
    for [batch, channels, outputs, groups, size, kernel, stride] in cases {
        let each = channels / groups;
        let (x, weight) =
            (ctx.randn((batch, channels, size, size)), ctx.randn((outputs, each, kernel, kernel)));
        let result = x.conv2d(&weight, None, &ConvOptions::new().stride(stride).groups(groups));
        let (x, weight, side) = (doubles(&x), doubles(&weight), (size - kernel) / stride + 1);
        let element = |at: usize| {
            let (image, output) = (at / (side * side * outputs), at / (side * side) % outputs);
            let (top, left, taps) =
                (at / side % side * stride, at % side * stride, kernel * kernel);
            let term = |tap: usize| {
                let channel = image * channels + output / (outputs / groups) * each + tap / taps;
                let place =
                    (channel * size + top + tap % taps / kernel) * size + left + tap % kernel;
                x[place] * weight[output * each * taps + tap]
            };
            (0..each * taps).map(term).sum()
        };
        assert_close(&result, (0..batch * outputs * side * side).map(element), 1e-4);
    }
}
