//! Checks a port against what its PyTorch original recorded, module by module.

use std::collections::HashMap;
use std::fmt;

use super::table::table;
use super::trace;
use crate::layout::broadcast_sizes;
use crate::nn::module::join;
use crate::nn::{Module, StateDict};
use crate::tensor::trace::{Event, Source, capture};
use crate::{DType, Error, Result, Tensor};

/// How many times larger one right layer can make an error.
const GROWTH: f64 = 5.0;

/// Runs `forward` on recorded inputs, and compares every traced tensor with PyTorch's.
///
/// `recording` is a file that `scripts/record.py` wrote. Its keys start with PyTorch's module
/// paths, so the [`rename`](StateDict::rename) calls that fit the weights fit it too. `forward`
/// gets the model's inputs under the names of its Python arguments, and returns its first output.
///
/// Built-in layers inside `model` are traced under their paths. [`Module::traced`] adds a module of
/// your own, and [`Tensor::named`] any other tensor. Only the calling thread is traced.
///
/// A [`KvCache`](crate::nn::KvCache) that `forward` starts holds F32, whatever its own type. Compare
/// before quantizing, since no tolerance tells that rounding from a mistake.
///
/// ```
/// use ggml_torch::nn::{self, Activation, Forward, Sequential, StateDict};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let x = ctx.arange((-3.0, 3.0, 0.5));
/// let recording = StateDict::from_iter([
///     ("@argument.x", x.clone()),
///     ("0.@output.0", x.gelu()),
///     ("@output.0", x.gelu()),
/// ]);
/// let port = Sequential::new().append(Activation::GeluTanh);
/// let comparison = nn::compare(&port, &recording, |inputs| port.forward(&inputs["x"]))?;
/// println!("{comparison}");
/// assert_eq!(comparison.first_divergence(), Some("0"));
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn compare(
    model: &dyn Module,
    recording: &StateDict,
    forward: impl FnOnce(&StateDict) -> Tensor,
) -> Result<Comparison> {
    // A rename that adds a prefix adds it to these keys too.
    let inputs: StateDict = (recording.iter())
        .filter_map(|(key, tensor)| Some((key.split_once("@argument.")?.1, tensor.clone())))
        .collect();
    let recorded = recording.keys().filter(|key| key.contains("@output.")).count();
    if recorded == 0 {
        let why = "the recording has no outputs of modules: make it with scripts/record.py";
        return Err(Error::InvalidArgument(why.into()));
    }

    let (output, events) = capture(|| forward(&inputs));
    let calls = calls(model, events, &output);
    let traced = calls.iter().flat_map(|call| call.input.iter().chain([&call.output]));
    output.context().eval(traced)?;

    let (mut rows, mut counts) = (Vec::new(), HashMap::new());
    for Call { path, input, output } in calls {
        let call = *counts.entry(path.clone()).and_modify(|count| *count += 1).or_insert(0);
        let check = |actual: Option<&Tensor>, what: &str| {
            let expected = recording.get(&join(&path, &format!("@{what}.{call}")));
            actual.zip(expected).map(|(actual, expected)| difference(actual, expected)).transpose()
        };
        let (input, sizes) = (check(input.as_ref(), "input")?, output.sizes().to_vec());
        let output = check(Some(&output), "output")?;
        let was_called = recording.get(&join(&path, "@output.0")).is_some();
        rows.push(Row {
            is_extra: output.is_none() && was_called,
            output,
            path,
            call,
            sizes,
            input,
        });
    }
    if rows.iter().all(|row| row.output.is_none()) {
        let why = "no module of the port has a path that the recording has: rename its keys";
        return Err(Error::InvalidArgument(why.into()));
    }
    let quantized = model.parameters().iter().map(Tensor::dtype).find(|dtype| dtype.is_quantized());
    Ok(Comparison { rows, recorded, quantized, tolerance: 1e-4 })
}

struct Call {
    path: String,
    input: Option<Tensor>,
    output: Tensor,
}

/// The events by path, and last the model's own output.
fn calls(model: &dyn Module, events: Vec<Event>, output: &Tensor) -> Vec<Call> {
    let (paths, mut calls) = (trace::paths(model), Vec::<Call>::new());
    for Event { source, input, output } in events {
        let path = match source {
            Source::Name(name) => Some(name),
            module => paths.get(&module).cloned().flatten(),
        };
        // A container reports its layers, which may have reported themselves.
        let is_repeat = |path: &String| {
            let last = calls.last();
            last.is_some_and(|last| {
                last.path == *path && last.output.identity() == output.identity()
            })
        };
        if let Some(path) = path.filter(|path| !path.is_empty() && !is_repeat(path)) {
            calls.push(Call { path, input, output });
        }
    }
    calls.push(Call { path: String::new(), input: None, output: output.clone() });
    calls
}

/// The result of [`compare`]. It prints as a table in the order of execution, and a verdict.
#[derive(Clone, Debug)]
#[must_use]
pub struct Comparison {
    rows: Vec<Row>,
    recorded: usize,
    /// The type of a quantized weight, if the model has any.
    quantized: Option<DType>,
    tolerance: f32,
}

/// One call of a module. What the recording lacks is `None`.
#[derive(Clone, Debug)]
struct Row {
    path: String,
    call: usize,
    /// Whether PyTorch called the module too, but fewer times.
    is_extra: bool,
    sizes: Vec<usize>,
    input: Option<Difference>,
    output: Option<Difference>,
}

#[derive(Clone, Debug)]
enum Difference {
    Shape { expected: Vec<usize> },
    Values { absolute: f64, relative: f64 },
}

impl Comparison {
    /// The largest relative error that counts as a match. The default is 1e-4, which suits F32.
    ///
    /// An element's error is relative to its expected magnitude plus the root mean square of the
    /// expected tensor. NaN and infinities must be in the same places. Rounding adds up in a deep
    /// model, so an error of up to ten times the tolerance matches too if it grew gradually: to at
    /// most five times the largest before it.
    pub fn tolerance(self, tolerance: f32) -> Self {
        Self { tolerance, ..self }
    }

    /// The path of the first module whose output differs, which is empty for the model itself.
    /// `None` means that all match.
    pub fn first_divergence(&self) -> Option<&str> {
        let mut judged = self.judged();
        judged.find(|(row, limit)| exceeds(&row.output, *limit)).map(|(row, _)| row.path.as_str())
    }

    /// Each row with the largest error that it may have.
    fn judged(&self) -> impl Iterator<Item = (&Row, f64)> {
        let (tolerance, mut worst) = (f64::from(self.tolerance), 0.0_f64);
        self.rows.iter().map(move |row| {
            let limit = (GROWTH * worst).min(10.0 * tolerance).max(tolerance);
            worst = worst.max(row.error());
            (row, limit)
        })
    }

    fn verdict(&self) -> String {
        let first =
            self.judged().enumerate().find(|(_, (row, limit))| exceeds(&row.output, *limit));
        let Some((at, (row, limit))) = first else {
            let compared = self.rows.iter().filter(|row| row.output.is_some()).count();
            let (worst, recorded) =
                (self.rows.iter().map(Row::error).fold(0.0, f64::max), self.recorded);
            return format!(
                "All match, to {worst:.1e}. Compared {compared} of {recorded} recorded outputs."
            );
        };
        let last_good = self.rows[..at].iter().rfind(|row| row.output.is_some());
        let since = last_good.map_or("the model's inputs".into(), Row::label);
        let advice = match &row.input {
            Some(_) if exceeds(&row.input, limit) => {
                format!("Its input differs already: check the code between {since} and it.")
            }
            // A layer with no fault can carry an error over the limit.
            Some(_) if row.error() > 0.0 && row.error() <= GROWTH * relative(&row.input) => {
                format!(
                    "Its input is off by {:.1e} already, so the error starts earlier: look for the row \
                 where it jumps.",
                    relative(&row.input)
                )
            }
            Some(_) => "Its input matches: check its weights and settings.".into(),
            None => format!("Check the code after {since}."),
        };
        let caveat = self.quantized.map(|dtype| {
            format!(
                "\nThe model has {dtype} weights, whose rounding alone can cause this: compare with \
                 the weights that PyTorch had."
            )
        });
        format!("First divergence: {}. {advice}{}", row.label(), caveat.unwrap_or_default())
    }
}

fn exceeds(difference: &Option<Difference>, limit: f64) -> bool {
    difference.as_ref().is_some_and(|difference| match *difference {
        Difference::Shape { .. } => true,
        Difference::Values { relative, .. } => relative > limit,
    })
}

fn relative(difference: &Option<Difference>) -> f64 {
    match *difference {
        Some(Difference::Values { relative, .. }) => relative,
        _ => 0.0,
    }
}

impl Row {
    fn error(&self) -> f64 {
        relative(&self.output)
    }

    fn label(&self) -> String {
        match (self.path.escape_debug().to_string(), self.call) {
            (path, _) if path.is_empty() => "(model)".into(),
            (path, 0) => path,
            (path, call) => format!("{path} (call {})", call + 1),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines =
            vec![["module", "shape", "largest error", "relative", ""].map(String::from)];
        for (row, limit) in self.judged() {
            let [absolute, relative, note] = match &row.output {
                None if row.is_extra => {
                    ["", "", "not recorded: PyTorch made fewer calls"].map(String::from)
                }
                None => ["", "", "not recorded"].map(String::from),
                Some(Difference::Shape { expected }) => {
                    ["", "", &format!("DIFFERS: PyTorch has {expected:?}")].map(String::from)
                }
                Some(Difference::Values { absolute, relative }) => {
                    let note = if exceeds(&row.output, limit) { "DIFFERS" } else { "" };
                    [format!("{absolute:.1e}"), format!("{relative:.1e}"), note.into()]
                }
            };
            lines.push([row.label(), format!("{:?}", row.sizes), absolute, relative, note]);
        }
        write!(f, "{}\n{}", table(2, &lines), self.verdict())
    }
}

fn difference(actual: &Tensor, expected: &Tensor) -> Result<Difference> {
    let Some([actual, expected]) = aligned(actual, expected) else {
        return Ok(Difference::Shape { expected: expected.sizes().to_vec() });
    };
    let (actual, expected) = (actual.to_vec::<f32>()?, expected.to_vec::<f32>()?);
    // A mask's `finfo.min` stands for -inf, and would hide every other error.
    let widen = |&x: &f32| f64::from(x) * if x.abs() > 1e38 { f64::INFINITY } else { 1.0 };
    let squares = expected.iter().map(widen).filter(|x| x.is_finite()).map(|x| x * x);
    let typical = (squares.sum::<f64>() / expected.len().max(1) as f64).sqrt();

    let (mut absolute, mut relative) = (0.0_f64, 0.0_f64);
    for (a, b) in actual.iter().map(widen).zip(expected.iter().map(widen)) {
        if a == b || a.is_nan() && b.is_nan() {
            continue;
        }
        if !(a - b).is_finite() {
            return Ok(Difference::Values { absolute: f64::INFINITY, relative: f64::INFINITY });
        }
        absolute = absolute.max((a - b).abs());
        relative = relative.max((a - b).abs() / (b.abs() + typical));
    }
    Ok(Difference::Values { absolute, relative })
}

/// Both with their elements in the same order. A port may merge leading dimensions, or leave to
/// broadcasting what PyTorch repeats.
fn aligned(actual: &Tensor, expected: &Tensor) -> Option<[Tensor; 2]> {
    let same_rows = actual.sizes().last() == expected.sizes().last();
    if actual.numel() == expected.numel() && same_rows && actual.dim() != expected.dim() {
        return Some([actual.clone(), expected.clone()]);
    }
    if (actual.numel() == 0) != (expected.numel() == 0) {
        return None;
    }
    let sizes = broadcast_sizes(actual.sizes(), expected.sizes())
        .filter(|sizes| sizes[..] == *actual.sizes() || sizes[..] == *expected.sizes())?;
    Some([actual.expand(&sizes[..]), expected.expand(&sizes[..])])
}
