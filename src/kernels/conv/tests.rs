//! Every direction against the plain sums in f64, for random shapes, layouts and followers.

use rand::Rng;
use rand_pcg::Pcg64;

use super::*;
use crate::DType::F32;
use crate::cpu::{Isa, Workers};
use crate::kernels::Unary;
use crate::kernels::matmul::activation;
use crate::kernels::simd::testing::{Operand, for_each_simd, rng};
use crate::kernels::simd::{Simd, Soft};
use crate::layout::Layout;

/// The sizes are those of the direction that is not transposed.
#[derive(Debug)]
struct Case {
    convolution: Convolution,
    input: Vec<usize>,
    filters: Vec<usize>,
    output: Vec<usize>,
}

impl Case {
    fn random(rng: &mut Pcg64) -> Self {
        loop {
            let mut upto = |usual: usize, rare: usize| {
                let most = if rng.random_bool(0.25) { rare } else { usual };
                rng.random_range(1..=most)
            };
            let (rank, groups, batch) = (upto(2, 3), upto(1, 4), upto(2, 9));
            let most_channels = [40, 700][upto(1, 2) - 1];
            let (channels, filters) = (upto(4, most_channels), upto(10, 130));
            let mut case = Self {
                convolution: Convolution { slides: SmallVec::new(), groups, transposed: false },
                input: vec![batch, groups * channels],
                filters: vec![groups * filters, channels],
                output: vec![batch, groups * filters],
            };
            for _ in 0..rank {
                let (size, kernel) = (upto(12, [1200, 90, 20][rank - 1]), upto(3, 7));
                let slide =
                    Slide { stride: upto(1, 5), dilation: upto(1, 9), padding: upto(2, 12) - 1 };
                // The padding at the end may be one more, and the input may have a rest.
                let padded = size + 2 * slide.padding + upto(1, 2) - 1;
                let room = padded.checked_sub((kernel - 1) * slide.dilation + 1);
                case.output.push(room.map_or(0, |room| room / slide.stride + 1));
                case.input.push(size);
                case.filters.push(kernel);
                case.convolution.slides.push(slide);
            }
            let work: usize = case.output.iter().chain(&case.filters[1..]).product();
            if (1..600_000).contains(&work) && case.input.iter().product::<usize>() < 100_000 {
                return case;
            }
        }
    }

    /// Calls `body` with the row-major numbers of each input, weight and result that meet.
    fn for_each_term(&self, mut body: impl FnMut([usize; 3])) {
        let (results, window) = (Layout::dense(&self.output), Layout::dense(&self.filters[1..]));
        let index = |layout: &Layout, at: usize, dim| at / layout.strides[dim] % layout.sizes[dim];
        for result in 0..results.numel() {
            let filter = index(&results, result, 1);
            let first_channel =
                filter / (self.filters[0] / self.convolution.groups) * self.filters[1];
            for tap in 0..window.numel() {
                let plane = index(&results, result, 0) * self.input[1]
                    + first_channel
                    + index(&window, tap, 0);
                let input =
                    (2..).zip(&self.convolution.slides).try_fold(plane, |at, (dim, slide)| {
                        let place = index(&results, result, dim) * slide.stride
                            + index(&window, tap, dim - 1) * slide.dilation;
                        let place =
                            place.checked_sub(slide.padding).filter(|&at| at < self.input[dim])?;
                        Some(at * self.input[dim] + place)
                    });
                if let Some(input) = input {
                    body([input, filter * window.numel() + tap, result]);
                }
            }
        }
    }
}

fn operand(rng: &mut Pcg64, sizes: &[usize]) -> Operand {
    if rng.random_bool(0.3) {
        return Operand::random(rng, F32, sizes, false);
    }
    Operand::new(F32, values(rng, sizes.iter().product()), Layout::dense(sizes))
}

fn values(rng: &mut Pcg64, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Each sum with the total of its terms' magnitudes, which bounds its error.
type Sums = Vec<[f64; 2]>;

fn assert_close(got: &[f32], expected: &Sums, what: &str, case: &Case) {
    for (at, (&got, [sum, size])) in got.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(got) - sum).abs() <= 2e-6 * size,
            "{what}[{at}]: {got}, not {sum}: {case:?}"
        );
    }
}

fn check<S: Simd>(
    simd: S,
    cpu: Cpu<'_>,
    case: &Case,
    operands: &[Operand; 3],
    sums: &[Sums; 3],
    seed: u64,
) {
    let ([x, w, g], rng) = (operands.each_ref().map(Operand::view), &mut rng(seed));
    for (transposed, x, sizes, sums) in
        [(false, x, &case.output, &sums[2]), (true, g, &case.input, &sums[0])]
    {
        let [bias, scale, shift, residual] = [sizes[1], sizes[1], sizes[1], sums.len()]
            .map(|len| rng.random_bool(0.4).then(|| values(rng, len)));
        let has_relu = rng.random_bool(0.3);
        let args = ConvolveArgs {
            convolution: &Convolution { transposed, ..case.convolution.clone() },
            x,
            filters: w,
            sizes,
            bias: bias.as_deref(),
            scale: scale.as_deref(),
            shift: shift.as_deref(),
            residual: residual.as_deref(),
            activation: activation(Unary::Relu).filter(|_| has_relu),
        };
        let mut out = vec![f32::NAN; sums.len()];
        forward::convolve(simd, cpu, &args, &mut out).unwrap();
        let plane = sums.len() / sizes[0] / sizes[1];
        let followed = sums.iter().enumerate().map(|(at, [sum, size])| {
            let own = |all: &Option<Vec<f32>>, at: usize, none| {
                all.as_ref().map_or(none, |all| all[at].into())
            };
            let channel = at / plane % sizes[1];
            let [bias, shift] = [&bias, &shift].map(|all| own(all, channel, 0.0));
            let residual = own(&residual, at, 0.0);
            let value = (sum + bias) * own(&scale, channel, 1.0) + shift + residual;
            [
                if has_relu { value.max(0.0) } else { value },
                size + bias.abs() + shift.abs() + residual.abs(),
            ]
        });
        assert_close(
            &out,
            &followed.collect(),
            if transposed { "transposed" } else { "result" },
            case,
        );
    }
    let mut out = vec![f32::NAN; sums[1].len()];
    filter_gradient::sum(simd, cpu, &case.convolution, [x, g], &case.filters, &mut out).unwrap();
    assert_close(&out, &sums[1], "filters", case);
}

#[test]
fn every_direction_gives_the_plain_sums() {
    let pools = [1, 3].map(Workers::new);
    for seed in 0..300 {
        let rng = &mut rng(seed);
        let case = Case::random(rng);
        let operands = [&case.input, &case.filters, &case.output].map(|sizes| operand(rng, sizes));
        let dense = operands.each_ref().map(|Operand { layout, values, .. }| {
            Vec::from_iter((0..layout.numel()).map(|at| f64::from(values[layout.locate(at)])))
        });
        // Each of the three is the sum of the products of the other two.
        let mut sums = dense.each_ref().map(|values| vec![[0.0; 2]; values.len()]);
        case.for_each_term(|at| {
            for (own, a, b) in [(0, 1, 2), (1, 0, 2), (2, 0, 1)] {
                let (term, [sum, size]) =
                    (dense[a][at[a]] * dense[b][at[b]], &mut sums[own][at[own]]);
                (*sum, *size) = (*sum + term, *size + term.abs());
            }
        });
        let cpu = Cpu { isa: Isa::best(), workers: &pools[seed as usize % 2] };
        for_each_simd!(|simd| check(simd, cpu, &case, &operands, &sums, seed));
        check(Soft::<4>, cpu, &case, &operands, &sums, seed);
    }
}
