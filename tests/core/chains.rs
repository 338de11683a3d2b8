//! Random chains of ops and views, with random holds and evaluations, against a naive evaluator.

use ggml_torch::{Backend, Context, CpuOptions, DType, Indexer, Tensor};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::common::{BASELINE, rounds};
use crate::naive::{Array, softmax, with};
use crate::support::{assert_close, context, every_target, values};

const MOST_ELEMENTS: usize = 1500;

type Pair = (Tensor, Array);

struct Chain<'a> {
    ctx: &'a Context,
    device: &'a Backend,
    rng: Pcg64Mcg,
    held: Vec<Pair>,
    log: Vec<String>,
}

impl Chain<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.rng.random_range(0..end)
    }

    /// A new tensor, of any float type and mostly on the device.
    fn leaf(&mut self, sizes: &[usize]) -> Pair {
        let array = Array::random(sizes, &mut self.rng);
        let mut x = array.tensor(self.ctx);
        if self.below(4) == 0 {
            x = x.to([DType::F16, DType::BF16][self.below(2)]);
        }
        if self.below(4) > 0 {
            x = x.to_device(self.device);
        }
        if self.below(2) == 0 {
            x.eval().unwrap();
        }
        (x.to(DType::F32), array)
    }

    fn any_leaf(&mut self) -> Pair {
        let rank = self.below(6);
        let choices = if rank > 3 { &[1, 2, 2, 3][..] } else { &[1, 2, 3, 4, 8] };
        let sizes: Vec<_> = (0..rank).map(|_| *choices.choose(&mut self.rng).unwrap()).collect();
        self.leaf(&sizes)
    }

    /// A held tensor that broadcasts with `a`, or else a new one.
    fn partner(&mut self, a: &Array) -> Pair {
        let fits = |pair: &&Pair| pair.1.zip(a, |x, _| x).is_some();
        if let Some(pair) = self.held.choose(&mut self.rng).filter(fits) {
            return pair.clone();
        }
        let kept = &a.sizes[self.below(a.sizes.len() + 1)..];
        let sizes: Vec<_> = kept.iter().map(|&n| if self.below(3) == 0 { 1 } else { n }).collect();
        self.leaf(&sizes)
    }

    fn view(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let (sizes, rank) = (&a.sizes[..], a.sizes.len());
        let dim = self.below(rank.max(1));
        let size = sizes.get(dim).copied();
        Some(match self.below(7) {
            0 => {
                let mut order: Vec<_> = (0..rank).collect();
                order.shuffle(&mut self.rng);
                let moved: Vec<_> = order.iter().map(|&dim| sizes[dim]).collect();
                let source = |i: &[usize]| {
                    let mut index = vec![0; rank];
                    order.iter().zip(i).for_each(|(&dim, &i)| index[dim] = i);
                    a.at(&index)
                };
                ("permute", (x.permute(&order), Array::from_fn(&moved, source)))
            }
            1 => {
                let start = self.below(size?);
                let length = 1 + self.below(size? - start);
                let part = with(sizes, dim, length);
                let array = Array::from_fn(&part, |i| a.along(i, dim, i[dim] + start));
                ("narrow", (x.narrow(dim, start, length), array))
            }
            2 => {
                let at = self.below(size?);
                let mut array = Array::from_fn(&with(sizes, dim, 1), |i| a.along(i, dim, at));
                array.sizes.remove(dim);
                ("select", (x.select(dim, at), array))
            }
            3 if rank < 6 => {
                let (at, mut array) = (self.below(rank + 1), a.clone());
                array.sizes.insert(at, 1);
                let wide = with(&array.sizes, at, 1 + self.below(3));
                ("expand", (x.unsqueeze(at).expand(&wide), Array::from_fn(&wide, |i| array.at(i))))
            }
            4 => {
                let mut array = a.clone();
                array.sizes.shuffle(&mut self.rng);
                if rank > 1 && self.below(2) == 0 {
                    array.sizes[0] *= array.sizes.pop()?;
                }
                ("reshape", (x.reshape(&array.sizes), array))
            }
            5 => ("contiguous", (x.contiguous(), a.clone())),
            _ => {
                let target = self.ctx.backends().choose(&mut self.rng)?;
                ("to_device", (x.to_device(target), a.clone()))
            }
        })
    }

    fn elementwise(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let (y, b) = self.partner(a);
        Some(match self.below(12) {
            0 | 1 => ("add", (x + y, a.zip(&b, |a, b| a + b)?)),
            2 => ("sub", (y - x, a.zip(&b, |a, b| b - a)?)),
            3 | 4 => ("mul", (x * y, a.zip(&b, |a, b| a * b)?)),
            5 => ("div", (x / (y.abs() + 1.0), a.zip(&b, |a, b| a / (b.abs() + 1.0))?)),
            6 => ("maximum", (x.maximum(&y), a.zip(&b, f64::max)?)),
            7 => ("silu", (x.silu(), a.map(|a| a / (1.0 + (-a).exp())))),
            8 => ("relu", (x.relu(), a.map(|a| a.max(0.0)))),
            9 => ("scalars", (1.0 - x * 0.5, a.map(|a| 1.0 - a * 0.5))),
            10 => ("square", (x * x, a.map(|a| a * a))),
            _ => {
                let (mask, m) = self.leaf(&a.sizes);
                let array = a.zip(&m, |a, m| if m > 0.0 { -1.0 } else { a })?;
                ("masked_fill", (x.masked_fill(&mask.gt(0.0), -1.0), array))
            }
        })
    }

    fn along_a_dimension(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let (sizes, last) = (&a.sizes[..], a.sizes.len().checked_sub(1)?);
        let dim = self.below(last + 1);
        let (size, width) = (sizes[dim], sizes[last]);
        let reduced = |f: fn(Vec<f64>) -> f64| {
            let mut array = Array::from_fn(&with(sizes, dim, 1), |i| f(a.line(i, dim)));
            array.sizes.remove(dim);
            array
        };
        Some(match self.below(9) {
            0 => ("sum", (x.sum(dim), reduced(|line| line.iter().sum()))),
            1 => ("amax", (x.amax(dim), reduced(|line| line.into_iter().fold(f64::MIN, f64::max)))),
            2 => {
                let array = Array::from_fn(sizes, |i| softmax(&a.line(i, dim))[i[dim]]);
                ("softmax", (x.softmax(dim), array))
            }
            3 => {
                let (weight, w) = self.leaf(&[width]);
                let normalized = |i: &[usize]| {
                    let squares: f64 = a.line(i, last).iter().map(|a| a * a).sum();
                    a.at(i) / (squares / width as f64 + 0.5).sqrt() * w.at(i)
                };
                let array = Array::from_fn(sizes, normalized);
                ("rms_norm", (x.rms_norm(width, Some(&weight), 0.5), array))
            }
            4 => {
                let extra = 1 + self.below(3);
                let (y, b) = self.leaf(&with(sizes, dim, extra));
                let joined = |i: &[usize]| match i[dim].checked_sub(size) {
                    Some(at) => b.along(i, dim, at),
                    None => a.at(i),
                };
                let array = Array::from_fn(&with(sizes, dim, size + extra), joined);
                ("cat", (Tensor::cat(&[x, &y], dim), array))
            }
            5 => {
                let picks: Vec<_> = (0..1 + self.below(4)).map(|_| self.below(size)).collect();
                let array = Array::from_fn(&with(sizes, dim, picks.len()), |i| {
                    a.along(i, dim, picks[i[dim]])
                });
                ("index_select", (x.index_select(dim, &self.indices(&picks)), array))
            }
            6 => {
                let dim = last.checked_sub(1)?;
                let mut picks: Vec<_> = (0..sizes[dim]).collect();
                picks.shuffle(&mut self.rng);
                picks.truncate(1 + self.below(sizes[dim]));
                let (rows, b) = self.leaf(&with(sizes, dim, picks.len()));
                let written = |i: &[usize]| match picks.iter().position(|&pick| pick == i[dim]) {
                    Some(row) => b.along(i, dim, row),
                    None => a.at(i),
                };
                let array = Array::from_fn(sizes, written);
                ("set_rows", (x.set_rows(&self.indices(&picks), &rows), array))
            }
            _ => {
                let columns = 1 + self.below(5);
                let is_batched = last > 1 && self.below(2) == 0;
                let batch = if is_batched { &sizes[..last - 1] } else { &[] };
                let (weight, w) = self.leaf(&[batch, &[columns, width]].concat());
                let product = |i: &[usize]| {
                    let right = |k| w.at(&[&i[..batch.len()], &[i[last], k]].concat());
                    (0..width).map(|k| a.along(i, last, k) * right(k)).sum()
                };
                let array = Array::from_fn(&with(sizes, last, columns), product);
                ("matmul", (x.matmul(&weight.transpose(-1, -2)), array))
            }
        })
    }

    /// Several ops, which lowering may fuse or write in place, with a value between them held.
    fn with_a_held_intermediate(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let (last, &width) = (a.sizes.len().checked_sub(1)?, a.sizes.last()?);
        let (weight, w) = self.leaf(&[width]);
        let (name, middle) = match self.below(4) {
            0 => {
                let squares = |i: &[usize]| a.line(i, last).iter().map(|a| a * a).sum::<f64>();
                let normalized = |i: &[usize]| a.at(i) / (squares(i) / width as f64 + 0.5).sqrt();
                ("held norm", (x.rms_norm(width, None, 0.5), Array::from_fn(&a.sizes, normalized)))
            }
            1 => ("held gate", (x.silu(), a.map(|a| a / (1.0 + (-a).exp())))),
            2 => {
                let (matrix, m) = self.leaf(&[width, width]);
                let product = |i: &[usize]| {
                    (0..width).map(|k| a.along(i, last, k) * m.at(&[i[last], k])).sum()
                };
                ("held product", (x.linear(&matrix, None), Array::from_fn(&a.sizes, product)))
            }
            _ => ("held write", self.writes(x, a)),
        };
        let result = match self.below(3) {
            0 => (&middle.0 + weight, middle.1.zip(&w, |a, w| a + w)?),
            1 => (&middle.0 * weight, middle.1.zip(&w, |a, w| a * w)?),
            _ => self.writes(&middle.0, &middle.1),
        };
        self.held.push(middle);
        Some((name, result))
    }

    /// A few times `x[.., to] = x[.., from] / 2`, along any dimension.
    fn writes(&mut self, x: &Tensor, a: &Array) -> Pair {
        let (mut x, mut a) = (x.clone(), a.clone());
        for _ in 0..1 + self.below(4) {
            let dim = self.below(a.sizes.len());
            let [from, to] = [(); 2].map(|()| self.below(a.sizes[dim]));
            let mut place = vec![Indexer::from(..); dim];
            place.push(to.into());
            x = x.index_put(place, x.select(dim, from) / 2.0);
            let written =
                |i: &[usize]| if i[dim] == to { a.along(i, dim, from) / 2.0 } else { a.at(i) };
            a = Array::from_fn(&a.sizes, written);
        }
        (x, a)
    }

    /// The mean of all states and outputs of a loop, now and then a long one.
    fn recurrence(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let steps = if self.below(40) == 0 { 260 + self.below(100) } else { 1 + self.below(6) };
        let ((gain, g), mut state) = (self.leaf(&a.sizes), (x.clone(), a.clone()));
        let (mut states, mut outputs, mut mean) = (Vec::new(), Vec::new(), a.map(|_| 0.0));
        for _ in 0..steps {
            let mixed = state.1.zip(&g, |h, g| h * g / 4.0)?.zip(a, |h, x| (h + x).tanh())?;
            state = ((state.0 * &gain / 4.0 + x).tanh(), mixed);
            states.push(state.0.clone());
            outputs.push(state.0.sin());
            mean = mean.zip(&state.1, |mean, h| mean + (h + h.sin()) / steps as f64)?;
        }
        let all = Tensor::stack(&outputs, 0) + Tensor::stack(&states, 0);
        Some(("recurrence", (all.mean(0), mean)))
    }

    /// Adds an element of `x` to a product with a quantized weight of any width.
    fn quantized_product(&mut self, x: &Tensor, a: &Array) -> Option<(&'static str, Pair)> {
        let types = [DType::Q8_0, DType::Q4_0, DType::Q5_0, DType::Q4_K, DType::Q6_K];
        let dtype = *types.choose(&mut self.rng)?;
        let depth = dtype.block_size() * (1 + self.below(2));
        let width = 1 + self.below(130);
        let rows = 1 + self.below((MOST_ELEMENTS / width).min(36));
        let weight = Array::random(&[width, depth], &mut self.rng).tensor(self.ctx).to(dtype);
        let (w, weight) = (values(&weight), weight.to_device(self.device));
        // Each block reaches 127 steps and no pair's sum does, so rounding it changes nothing.
        let input = Array::from_fn(&[rows, depth], |i| {
            let steps = match i[1] % 32 {
                5 => 127..128,
                4 => -126..0,
                _ => -63..64,
            };
            f64::from(self.rng.random_range(steps)) / 1024.0
        });
        let product = |i: &[usize]| {
            let term = |k| input.data[i[0] * depth + k] * f64::from(w[i[1] * depth + k]);
            a.data[0] + (0..depth).map(term).sum::<f64>()
        };
        let y = input.tensor(self.ctx).linear(&weight, None) + x.reshape(-1).select(0, 0);
        Some(("quantized product", (y, Array::from_fn(&[rows, width], product))))
    }

    fn indices(&self, picks: &[usize]) -> Tensor {
        let picks: Vec<i64> = picks.iter().map(|&pick| pick as i64).collect();
        self.ctx.tensor(&picks, picks.len()).unwrap()
    }

    fn check(&self, (x, a): &Pair) {
        let what = || format!("on {:?} after {:#?}", self.device, self.log);
        assert_eq!(x.sizes(), a.sizes, "{}", what());
        assert_close(&values(x), &a.data, 2e-3, what);
    }

    fn run(&mut self, steps: usize) {
        let mut current = self.any_leaf();
        for _ in 0..steps {
            let (x, a) = &current;
            let next = match self.below(29) {
                0..8 => self.view(x, a),
                8..16 => self.elementwise(x, a),
                16..24 => self.along_a_dimension(x, a),
                24..27 => self.with_a_held_intermediate(x, a),
                27 => self.recurrence(x, a),
                _ => self.quantized_product(x, a),
            };
            let Some((name, (mut x, mut a))) = next else { continue };
            if a.data.len() > MOST_ELEMENTS {
                continue;
            }
            if a.data.iter().any(|a| a.abs() > 8.0) {
                (x, a) = ((x * 0.125).tanh(), a.map(|a| (a * 0.125).tanh()));
            }
            self.log.push(format!("{name} -> {:?}", a.sizes));
            current = (x, a);
            match self.below(16) {
                0..=3 => self.held.push(current.clone()),
                4 => self.check(&current),
                5 => self.ctx.eval(self.held.iter().map(|(x, _)| x)).unwrap(),
                6 => drop(self.held.pop()),
                7 if !self.held.is_empty() => {
                    let at = self.below(self.held.len());
                    self.log.push(format!("swap with held {at}"));
                    std::mem::swap(&mut current, &mut self.held[at]);
                }
                _ => {}
            }
        }
        self.check(&current);
        self.held.iter().for_each(|pair| self.check(pair));
    }
}

#[test]
fn random_chains_agree_with_a_naive_evaluator() {
    let narrow = Backend::cpu(CpuOptions::new().threads(1).kernels(BASELINE)).unwrap();
    for (ctx, device) in every_target().iter().chain([&(context(&[&narrow]), narrow)]) {
        for seed in 0..rounds(400) as u64 {
            let (rng, log) = (Pcg64Mcg::seed_from_u64(seed), vec![format!("seed {seed}")]);
            Chain { ctx, device, rng, held: Vec::new(), log }.run(29);
        }
    }
}

#[test]
fn a_chain_of_100_000_ops_evaluates_and_drops_on_a_default_stack() {
    let run = || {
        let ctx = Context::cpu().unwrap();
        let chain = || (0..100_000).fold(ctx.zeros(3), |x, _| x + 1.0);
        assert_eq!(values(&chain()), [100_000.0; 3]);
        drop(chain());
    };
    std::thread::spawn(run).join().unwrap();
}

#[test]
fn graphs_of_one_size_but_other_wiring_do_not_share_a_plan() {
    for (ctx, device) in every_target() {
        let x = ctx.full(4, 2.0).to_device(&device);
        x.eval().unwrap();
        for _ in 0..2 {
            let square = &x * &x;
            assert_eq!(values(&((&square + &x) + &x)), [8.0; 4]);
            let square = &x * &x;
            assert_eq!(values(&((&square + &x) + &square)), [10.0; 4]);
        }
    }
}

#[test]
fn a_plan_is_not_reused_when_inputs_merge_or_a_value_is_held() {
    for (ctx, device) in every_target() {
        let [a, b] = [2.0, 3.0].map(|value| ctx.full((2, 2), value).to_device(&device));
        ctx.eval([&a, &b]).unwrap();
        for _ in 0..2 {
            assert_eq!(values(&(&a * &b + &a)), [8.0; 4]);
            assert_eq!(values(&(&b * &b + &b)), [12.0; 4]);
            assert_eq!(values(&(&b * &b + &b)), [12.0; 4]);
            assert_eq!(values(&(&a * &b + &a)), [8.0; 4]);
            let held = &a * &b;
            assert_eq!(values(&(&held + &a)), [8.0; 4]);
            assert_eq!(values(&held), [6.0; 4]);
        }

        // The first two writes may be in place, and the third must leave `before` alone.
        let (row, mut table) = (ctx.tensor(&[1], 1).unwrap(), &a + &b);
        ctx.eval([&table]).unwrap();
        let mut before = None;
        for (round, source) in [&a, &b, &a].into_iter().enumerate() {
            before = (round == 2).then(|| table.clone());
            table = table.set_rows(&row, &source.narrow(0, 0, 1));
            table.eval().unwrap();
        }
        assert_eq!(values(&before.unwrap()), [5.0, 5.0, 3.0, 3.0]);
        assert_eq!(values(&table), [5.0, 5.0, 2.0, 2.0]);
    }
}

#[test]
fn a_gate_takes_any_views_and_leaves_a_held_activation_its_value() {
    let numbers: Vec<f32> = (0..36).map(|at| (at * 7 % 11) as f32 - 5.0).collect();
    let silu = |at: usize| f64::from(numbers[at]) / (1.0 + f64::from(-numbers[at]).exp());
    for (ctx, device) in every_target() {
        let x = ctx.tensor(&numbers, (6, 6)).unwrap().to_device(&device);
        x.eval().unwrap();
        let check = |y: ggml_torch::Tensor, gate: fn(usize) -> usize, up: fn(usize) -> usize| {
            let expected =
                Vec::from_iter((0..36).map(|at| silu(gate(at)) * f64::from(numbers[up(at)])));
            assert_close(&values(&y), &expected, 1e-5, || device.name().into());
        };
        let (same, transposed, row) = (|at| at, |at| at % 6 * 6 + at / 6, |at| at % 6);
        check(x.silu() * x.t(), same, transposed);
        check(x.narrow(0, 0, 1) * x.silu(), same, row);
        check(x.narrow(0, 0, 1).silu() * &x, row, same);
        check(x.silu().t() * &x, transposed, same);
        let held = x.silu();
        check(&held * &x, same, same);
        assert_close(&values(&held), &Vec::from_iter((0..36).map(silu)), 1e-5, String::new);
    }
}

#[test]
fn a_bad_index_is_an_error_and_the_context_goes_on() {
    for (ctx, device) in every_target() {
        let table = ctx.ones((4, 8)).to_device(&device);
        table.eval().unwrap();
        let given = ctx.tensor(&[4i64], 1).unwrap();
        for index in [given.clone(), &given - 5, given.to_device(&device) * 2] {
            let error = index.embedding(&table).eval().unwrap_err();
            assert!(matches!(error, ggml_torch::Error::IndexOutOfRange { size: 4, .. }), "{error}");
            assert!(table.set_rows(&index, &ctx.zeros((1, 8))).eval().is_err());
        }
        assert_eq!(values(&(given - 1).embedding(&table)), [1.0; 8]);
    }
}
