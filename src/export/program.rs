//! An exported program as a module.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use super::expr::{Expr, Head};
use super::graph::{Graph, Role, Size, Statement};
use super::translate;
use super::value::{Layer, Value, evaluate};
use crate::error::caught;
use crate::nn::derived::{Field, Member, MemberMut, MemberRef};
use crate::nn::{Module, StateDict, join, slots};
use crate::tensor::Number;
use crate::{Context, Error, Result, Tensor};

/// A model that `torch.export.save` wrote, as a [`Module`] under PyTorch's own keys.
///
/// It can be quantized, moved to a device, trained and given adapters like any other. It starts in
/// inference mode.
///
/// ```
/// use ggml_torch::export::Program;
/// use ggml_torch::nn::{Module, StateDict};
///
/// let ctx = ggml_torch::Context::cpu()?;
/// let model = Program::open(&ctx, "tests/data/export/classifier.pt2")?;
/// assert_eq!(model.state_dict()["head.weight"].sizes(), [5, 32]);
///
/// let outputs = model.forward(&StateDict::from_iter([("pixels", ctx.randn((7, 3, 8, 8)))]))?;
/// assert_eq!(outputs[0].sizes(), [7, 5]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Module)]
pub struct Program {
    #[module(flatten)]
    parts: Parts,
    #[module(skip)]
    graph: Graph,
    #[module(skip)]
    steps: Vec<Step>,
    context: Context,
}

/// What happens after a statement.
#[derive(Clone, Default)]
struct Step {
    /// The variables that nothing reads any more. A handle would keep their memory from being
    /// reused.
    dropped: Vec<usize>,
    /// The scopes whose only result it gives, innermost first.
    returns: Vec<usize>,
}

enum Part {
    Tensor(Tensor, Role),
    Layer(Layer),
}

struct Parts {
    /// In the order of PyTorch's keys.
    all: Vec<(String, Part)>,
    /// Where each weight is, unless a layer has it, and each layer.
    weights: Vec<Option<usize>>,
    layers: Vec<usize>,
}

impl Program {
    /// Reads a `.pt2` file, whose weights stay mapped.
    ///
    /// If it has ops that are not supported, [`Error::Unsupported`] lists them all with their
    /// modules.
    pub fn open(ctx: &Context, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut graph = translate::read(ctx, path)?;
        let parts = Parts::new(ctx, &graph).map_err(translate::damaged_in(path))?;
        // Converted weights must not keep their old values alive.
        graph.weights.clear();
        let mut program = Self { parts, steps: steps(&graph), graph, context: ctx.clone() };
        program.eval();
        Ok(program)
    }

    /// The names of the Python arguments that were tensors. One in a list or dict is
    /// `argument.key`.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.graph.inputs.each.iter().map(|input| input.name.as_str())
    }

    /// Records the model's ops on `inputs`, and gives its tensors in the order that it returned
    /// them.
    ///
    /// It is an error if an input is missing, or has a shape that the export does not allow.
    pub fn forward(&self, inputs: &StateDict) -> Result<Vec<Tensor>> {
        let inputs = self.graph.inputs.check(inputs)?;
        inputs.iter().try_for_each(|input| input.check_context(&self.context))?;
        let mut variables: Vec<_> = inputs.into_iter().map(Value::Tensor).collect();
        variables.resize_with(self.graph.variables.len(), || Value::None);
        for (statement, step) in self.graph.statements.iter().zip(&self.steps) {
            caught(|| self.run(statement, step, &mut variables)).map_err(|error| match error {
                Error::Panicked(why) | Error::Shape(why) => {
                    Error::Shape(format!("in {}: {why}", self.graph.scopes[statement.scope]))
                }
                other => other,
            })?;
        }
        let output = |&variable: &usize| match &variables[variable] {
            Value::Tensor(tensor) => Ok(tensor.clone()),
            _ => Err(Error::Shape("an output of the program is not a tensor".into())),
        };
        self.graph.outputs.iter().map(output).collect()
    }

    fn run(&self, statement: &Statement, step: &Step, variables: &mut [Value]) -> Result<()> {
        let Statement { outputs, expr, .. } = statement;
        let value = evaluate(expr, &|head| match *head {
            Head::Variable(variable) => match &variables[variable] {
                Value::Tensor(tensor) => Some(tensor.clone().into()),
                Value::Number(number) => Some(Value::Number(*number)),
                _ => None,
            },
            Head::Context => Some(Value::Context(&self.context)),
            _ => self.parts.get(head),
        });
        let values = match value {
            Some(Value::Number(Number::Bool(true))) if outputs.is_empty() => Vec::new(),
            _ if outputs.is_empty() => {
                return Err(Error::Shape("the inputs break what the export assumed".into()));
            }
            Some(Value::List(values)) if values.len() == outputs.len() => values,
            Some(value) if outputs.len() == 1 => vec![value],
            _ => return Err(Error::Shape(format!("{} has unfit arguments", described(expr)))),
        };
        for (&output, value) in outputs.iter().zip(values) {
            variables[output] = match value {
                Value::Tensor(tensor) => self.checked(tensor, output, expr)?.into(),
                Value::Number(number) => Value::Number(number),
                _ => Value::None,
            };
        }
        if let Some(Value::Tensor(result)) = outputs.first().map(|&first| &variables[first]) {
            for &scope in &step.returns {
                _ = result.clone().named(&self.graph.scopes[scope].path);
            }
        }
        step.dropped.iter().for_each(|&variable| variables[variable] = Value::None);
        Ok(())
    }

    /// A result must have the sizes that it had in PyTorch, as far as those were fixed.
    fn checked(&self, tensor: Tensor, variable: usize, expr: &Expr) -> Result<Tensor> {
        let (sizes, expected) = (tensor.sizes(), &self.graph.variables[variable].sizes);
        let fits = |(&size, &expected): (&usize, &Size)| {
            matches!(expected, Size::Dynamic(_)) || expected == Size::Fixed(size as i64)
        };
        if sizes.len() == expected.len() && sizes.iter().zip(expected).all(fits) {
            return Ok(tensor);
        }
        Err(Error::Shape(format!("{} gave {sizes:?}, unlike in the export", described(expr))))
    }
}

fn described(expr: &Expr) -> &str {
    expr.method().unwrap_or("an operator")
}

fn steps(graph: &Graph) -> Vec<Step> {
    let mut steps = vec![Step::default(); graph.statements.len()];
    let (mut last_use, mut makers) = (HashMap::new(), HashMap::new());
    for (at, Statement { outputs, expr, .. }) in graph.statements.iter().enumerate() {
        last_use.extend(expr.variables().chain(outputs.iter().copied()).map(|used| (used, at)));
        makers.extend(outputs.first().map(|&first| (first, at)));
    }
    graph.outputs.iter().for_each(|output| _ = last_use.remove(output));
    last_use.into_iter().for_each(|(variable, at)| steps[at].dropped.push(variable));
    for (scope, results) in graph.results().iter().enumerate().skip(1).rev() {
        if let [result] = results[..]
            && let Some(&at) = makers.get(&result)
        {
            steps[at].returns.push(scope);
        }
    }
    steps
}

/// The graph's standard layers, holding its weights.
pub(super) fn build_layers(ctx: &Context, graph: &Graph) -> Result<Vec<Layer>> {
    let weights: HashMap<_, _> = graph.weights.iter().map(|x| (&x.key[..], &x.tensor)).collect();
    let build = |spec: &super::graph::LayerSpec| {
        let unfit = || Error::Shape(format!("the layer {:?} does not fit its weights", spec.path));
        let made = caught(|| Ok(evaluate(&spec.constructor, &|_| Some(Value::Context(ctx)))))?;
        let Some(Value::NewLayer(mut layer)) = made else { return Err(unfit()) };
        for slot in slots(layer.member_mut(false)) {
            match weights.get(&join(&spec.path, &slot.key)[..]) {
                Some(&weight) if weight.sizes() == slot.tensor.sizes() => {
                    *slot.tensor = weight.clone()
                }
                None if slot.is_buffer => {}
                _ => return Err(unfit()),
            }
        }
        Ok(layer)
    };
    graph.layers.iter().map(build).collect()
}

impl Parts {
    fn new(ctx: &Context, graph: &Graph) -> Result<Self> {
        let layers = build_layers(ctx, graph)?;
        let mut owners = HashMap::new();
        for (number, (layer, spec)) in layers.iter().zip(&graph.layers).enumerate() {
            owners.extend(layer.state_dict().keys().map(|key| (join(&spec.path, key), number)));
        }
        let mut layers = Vec::from_iter(layers.into_iter().map(Some));
        let mut parts =
            Self { all: Vec::new(), weights: Vec::new(), layers: vec![0; layers.len()] };
        let mut place = |parts: &mut Self, number: usize| {
            if let Some(layer) = layers[number].take() {
                parts.layers[number] = parts.all.len();
                parts.all.push((graph.layers[number].path.clone(), Part::Layer(layer)));
            }
        };
        for weight in &graph.weights {
            let owner = owners.get(&weight.key);
            parts.weights.push(owner.is_none().then_some(parts.all.len()));
            let part = Part::Tensor(weight.tensor.clone(), weight.role);
            match owner {
                Some(&number) => place(&mut parts, number),
                None => parts.all.push((weight.key.clone(), part)),
            }
        }
        (0..graph.layers.len()).for_each(|number| place(&mut parts, number));
        Ok(parts)
    }

    fn get(&self, head: &Head) -> Option<Value<'_>> {
        let at = match *head {
            Head::Weight(weight) => self.weights[weight]?,
            Head::Layer(layer) => self.layers[layer],
            _ => return None,
        };
        Some(match &self.all[at].1 {
            Part::Tensor(tensor, _) => tensor.clone().into(),
            Part::Layer(layer) => Value::Layer(layer),
        })
    }
}

macro_rules! members {
    ($parts:expr, $member:ident) => {
        Member::List(Vec::from_iter($parts.map(|(key, part)| {
            let member = match part {
                Part::Tensor(_, Role::Constant) => Member::Nothing,
                Part::Tensor(tensor, role) => tensor.$member(*role == Role::Buffer),
                Part::Layer(Layer::Plain(layer)) => layer.$member(false),
                Part::Layer(Layer::Lstm(layer)) => layer.$member(false),
                Part::Layer(Layer::Gru(layer)) => layer.$member(false),
            };
            (key.clone().into(), member)
        })))
    };
}

impl Field for Parts {
    fn member(&self, _: bool) -> MemberRef<'_> {
        members!(self.all.iter(), member)
    }

    fn member_mut(&mut self, _: bool) -> MemberMut<'_> {
        members!(self.all.iter_mut(), member_mut)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tree())
    }
}
