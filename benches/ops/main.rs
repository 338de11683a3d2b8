//! Times ops beside PyTorch on the CPU with equal threads, at one size and at ten times that.
//!
//! ```sh
//! PYTHON=/path/to/python cargo bench --bench ops [-- --large FILTER..]
//! ```
//!
//! `--large` takes four times the sizes, of which the larger no longer fits the cache.
//! Each time is the best of repeated calls, and includes recording, planning and allocating.

use std::error::Error;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ggml_torch::{Backend, BackendScheduler, Context, ConvOptions, DType, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The two take turns, so that a busy moment of the machine does not favour one.
const ROUNDS: usize = 3;
/// How long an op is repeated in a turn.
const BUDGET: Duration = Duration::from_millis(25);

/// The tensors that an expression can name. `timer.py` makes the same ones.
struct Inputs {
    a: Tensor,
    b: Tensor,
    c: Tensor,
    positive: Tensor,
    mask: Tensor,
    columns: Tensor,
    rows: Tensor,
}

/// The shapes of `a`, `b` and `c` at a given scale.
type Shapes = fn(usize) -> Vec<Vec<usize>>;

const HIDDEN: Shapes = |n| vec![vec![128 * n, 768], vec![128 * n, 768], vec![768]];
const SCORES: Shapes = |n| vec![vec![12 * n, 128, 128]];
const LOGITS: Shapes = |n| vec![vec![2 * n, 49152]];
const ROUTER: Shapes = |n| vec![vec![128 * n, 128]];
const TABLE: Shapes = |n| vec![vec![8192, 768], vec![128 * n, 1]];
const WEIGHT: Shapes = |n| vec![vec![128 * n, 768], vec![3072, 768]];
const SQUARE: Shapes = |n| vec![vec![128 * n, 768], vec![768, 768]];
const HEADS: Shapes = |n| vec![vec![12 * n, 128, 64], vec![12 * n, 128, 64]];
const PATCHES: Shapes = |n| vec![vec![n, 3, 224, 224], vec![768, 3, 16, 16], vec![768]];
const FEATURES: Shapes = |n| vec![vec![n, 64, 56, 56], vec![64, 64, 3, 3], vec![64]];
const STEM: Shapes = |n| vec![vec![n, 3, 224, 224], vec![64, 3, 7, 7], vec![64]];
const DEPTHWISE: Shapes = |n| vec![vec![n, 96, 56, 56], vec![96, 1, 3, 3], vec![96]];

/// PyTorch's spelling, the shapes, and ours.
type Case = (&'static str, Shapes, fn(&Inputs) -> Tensor);

const CASES: &[Case] = &[
    ("a + b", HIDDEN, |x| &x.a + &x.b),
    ("a * c", HIDDEN, |x| &x.a * &x.c),
    ("a.t() * 0.5", HIDDEN, |x| x.a.t() * 0.5),
    ("a.t().contiguous()", HIDDEN, |x| x.a.t().contiguous()),
    ("a > b", HIDDEN, |x| x.a.gt(&x.b)),
    ("torch.where(mask, a, b)", HIDDEN, |x| x.mask.if_else(&x.a, &x.b)),
    ("a.clamp(-1, 1)", HIDDEN, |x| x.a.clamp(-1, 1)),
    ("a.exp()", HIDDEN, |x| x.a.exp()),
    ("positive.log()", HIDDEN, |x| x.positive.log()),
    ("positive.pow(1.7)", HIDDEN, |x| x.positive.pow(1.7)),
    ("a.sin()", HIDDEN, |x| x.a.sin()),
    ("a.tanh()", HIDDEN, |x| x.a.tanh()),
    ("F.gelu(a)", HIDDEN, |x| x.a.gelu()),
    ("F.silu(a)", HIDDEN, |x| x.a.silu()),
    ("F.leaky_relu(a)", HIDDEN, |x| x.a.leaky_relu(0.01)),
    ("F.hardswish(a)", HIDDEN, |x| x.a.hardswish()),
    ("a.sum()", HIDDEN, |x| x.a.sum(..)),
    ("a.sum(0)", HIDDEN, |x| x.a.sum(0)),
    ("a.mean(-1)", HIDDEN, |x| x.a.mean(-1)),
    ("a.t().sum(-1)", HIDDEN, |x| x.a.t().sum(-1)),
    ("a.amax(-1)", HIDDEN, |x| x.a.amax(-1)),
    ("a.var(-1)", HIDDEN, |x| x.a.var(-1)),
    ("a.cumsum(-1)", HIDDEN, |x| x.a.cumsum(-1)),
    ("a.argmax(-1)", LOGITS, |x| x.a.argmax(-1)),
    ("F.layer_norm(a, [768], c, c)", HIDDEN, |x| x.a.layer_norm(768, Some(&x.c), Some(&x.c), 1e-5)),
    ("a.softmax(-1)", SCORES, |x| x.a.softmax(-1)),
    ("a.softmax(1)", SCORES, |x| x.a.softmax(1)),
    ("a.log_softmax(-1)", LOGITS, |x| x.a.log_softmax(-1)),
    ("F.linear(a, b)", WEIGHT, |x| x.a.linear(&x.b, None)),
    ("a @ b", SQUARE, |x| x.a.matmul(&x.b)),
    ("a @ b.mT", HEADS, |x| x.a.matmul(&x.b.transpose(1, 2))),
    ("a.gather(1, columns)", HIDDEN, |x| x.a.gather(1, &x.columns)),
    ("F.embedding(rows, a)", TABLE, |x| x.rows.embedding(&x.a)),
    ("a.topk(40)", LOGITS, |x| x.a.topk(40, -1).0),
    ("a.topk(8)", ROUTER, |x| x.a.topk(8, -1).0),
    ("F.conv2d(a, b, c, stride=16)", PATCHES, |x| conv2d(x, ConvOptions::new().stride(16))),
    ("F.conv2d(a, b, c, padding=1)", FEATURES, |x| conv2d(x, ConvOptions::new().padding(1))),
    ("F.conv2d(a, b, c, stride=2, padding=3)", STEM, |x| {
        conv2d(x, ConvOptions::new().stride(2).padding(3))
    }),
    ("F.conv2d(a, b, c, padding=1, groups=96)", DEPTHWISE, |x| {
        conv2d(x, ConvOptions::new().padding(1).groups(96))
    }),
];

fn conv2d(x: &Inputs, options: ConvOptions) -> Tensor {
    x.a.conv2d(&x.b, Some(&x.c), &options)
}

fn main() -> Result<()> {
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let base = if flags.iter().any(|flag| flag == "--large") { 4 } else { 1 };
    let threads = num_cpus::get_physical().min(num_cpus::get());
    let ctx = Context::new(BackendScheduler::new([Backend::cpu(threads)?])?);
    let mut torch = Torch::start(threads)?;
    println!("{threads} threads\n");
    println!(
        "| Op | `a` | Ours, µs | PyTorch, µs | Ratio | Ratio at 10× | Our growth | PyTorch's |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for (expression, shapes, op) in CASES {
        if !filters.is_empty() && !filters.iter().any(|filter| expression.contains(filter)) {
            continue;
        }
        let mut both = |scale| -> Result<[f64; 2]> {
            let (inputs, mut best) = (inputs(&ctx, &shapes(scale))?, [f64::INFINITY; 2]);
            for _ in 0..ROUNDS {
                best[0] = best[0].min(best_seconds(&inputs, *op)?);
                best[1] = best[1].min(torch.best_seconds(expression, &shapes(scale))?);
            }
            Ok(best.map(|seconds| seconds * 1e6))
        };
        let ([ours, theirs], [ours_large, theirs_large]) = (both(base)?, both(10 * base)?);
        println!(
            "| `{expression}` | {:?} | {ours:.0} | {theirs:.0} | {:.2} | {:.2} | {:.1} | {:.1} |",
            shapes(base)[0],
            ours / theirs,
            ours_large / theirs_large,
            ours_large / ours,
            theirs_large / theirs,
        );
    }
    // Waiting closes its input, which ends it.
    torch.process.wait()?;
    Ok(())
}

fn inputs(ctx: &Context, shapes: &[Vec<usize>]) -> Result<Inputs> {
    let [a, b, c] = [0, 1, 2].map(|at| ctx.randn(shapes.get(at).unwrap_or(&vec![1])));
    let columns = (ctx.rand(a.sizes()) * (a.size(-1) - 1)).to(DType::I64);
    let rows = (ctx.rand(b.size(0)) * (a.size(0) - 1)).to(DType::I64);
    let (positive, mask) = (a.abs(), a.gt(0));
    ctx.eval([&a, &b, &c, &positive, &mask, &columns, &rows])?;
    Ok(Inputs { a, b, c, positive, mask, columns, rows })
}

fn best_seconds(inputs: &Inputs, op: fn(&Inputs) -> Tensor) -> Result<f64> {
    let (begun, mut best, mut runs) = (Instant::now(), Duration::MAX, 0);
    while runs < 3 || begun.elapsed() < BUDGET {
        let start = Instant::now();
        op(inputs).eval()?;
        (best, runs) = (best.min(start.elapsed()), runs + 1);
    }
    Ok(best.as_secs_f64())
}

struct Torch {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Torch {
    fn start(threads: usize) -> Result<Self> {
        let mut process = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/ops/timer.py"))
            .arg(threads.to_string())
            // By default its idle threads spin for 200 ms, which would take a core from our turn.
            .env("KMP_BLOCKTIME", "5")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines();
        let mut torch = Self { process, answers };
        // Importing PyTorch must be over before anything is timed.
        torch.best_seconds("a", &[vec![1]])?;
        Ok(torch)
    }

    fn best_seconds(&mut self, expression: &str, shapes: &[Vec<usize>]) -> Result<f64> {
        let budget = BUDGET.as_secs_f64();
        let request =
            serde_json::json!({ "expression": expression, "shapes": shapes, "budget": budget });
        writeln!(self.process.stdin.as_ref().ok_or("no pipe")?, "{request}")?;
        let answer =
            self.answers.next().ok_or("Python ended: set PYTHON to one that has PyTorch")?;
        // Its threads spin for a while before they sleep.
        std::thread::sleep(Duration::from_millis(20));
        Ok(answer?.parse()?)
    }
}
