//! The inputs of a program: their names, and what the export assumed of them.

use std::collections::HashMap;

use super::expr::{Expr, Head};
use super::python::{self, Names};
use super::schema::{CallSignature, ExportedProgram, SymInt, TensorMeta, Tree};
use super::value::{Value, evaluate, kinds};
use crate::nn::StateDict;
use crate::{DType, Error, Result, Tensor};

/// The inputs, which are a graph's first variables.
#[derive(Default)]
pub struct Inputs {
    pub each: Vec<Input>,
    /// A symbol is the variable of its number plus the number of inputs.
    symbols: HashMap<String, usize>,
    positions: HashMap<String, usize>,
    ranges: Vec<(Expr, i64, i64)>,
    guards: Vec<(Expr, String)>,
}

pub struct Input {
    pub name: String,
    pub dtype: DType,
    /// A number, a formula of symbols, or `None` for a formula that is not understood.
    pub sizes: Vec<Expr>,
}

impl Names for Inputs {
    fn symbol(&mut self, name: &str) -> Option<Expr> {
        name.strip_prefix('s')?.parse::<u64>().ok()?;
        let next = self.each.len() + self.symbols.len();
        Some(Head::Variable(*self.symbols.entry(name.into()).or_insert(next)).into())
    }

    fn input(&self, name: &str) -> Option<Expr> {
        Some(Head::Variable(*self.positions.get(name)?).into())
    }
}

impl Inputs {
    pub fn new(program: &ExportedProgram, given: &[(String, DType, &TensorMeta)]) -> Self {
        let mut inputs = Self::default();
        for (position, (name, dtype, _)) in given.iter().enumerate() {
            inputs.each.push(Input { name: name.clone(), dtype: *dtype, sizes: Vec::new() });
            inputs.positions.insert(name.clone(), position);
        }
        for (position, (.., meta)) in given.iter().enumerate() {
            let sizes = meta.sizes.iter().map(|size| match size {
                SymInt::Fixed(size) => Expr::from(*size),
                SymInt::Formula { expr_str, .. } => {
                    python::parse(expr_str, &mut inputs).unwrap_or(Expr::NONE)
                }
            });
            inputs.each[position].sizes = sizes.collect();
        }
        for (formula, range) in &program.range_constraints {
            // PyTorch traces as if every size were at least 2, and then accepts 0 and 1.
            let min = range.min_val.filter(|&min| min > 2).unwrap_or(0);
            let size = python::parse(formula, &mut inputs);
            inputs.ranges.extend(size.map(|size| (size, min, range.max_val.unwrap_or(i64::MAX))));
        }
        for guard in &program.guards_code {
            let text = guard.replace("L['", "").replace("'].size()", ".shape");
            let holds = python::parse(guard, &mut inputs);
            inputs.guards.extend(holds.map(|holds| (holds, text.escape_debug().to_string())));
        }
        inputs
    }

    /// The least and the greatest value of a size.
    pub fn range(&self, size: &Expr) -> (i64, i64) {
        let range = self.ranges.iter().find(|(formula, ..)| formula == size);
        range.map_or((0, i64::MAX), |&(_, min, max)| (min, max))
    }

    /// The tensors in the order of the inputs, if they are what the export allows.
    pub fn check(&self, given: &StateDict) -> Result<Vec<Tensor>> {
        let names = || Vec::from_iter(self.each.iter().map(|input| &input.name));
        if let Some(extra) = given.keys().find(|name| !self.positions.contains_key(*name)) {
            let why = format!("the program has no input {extra:?}, but takes {:?}", names());
            return Err(Error::InvalidArgument(why));
        }
        let mut tensors = Vec::new();
        for input in &self.each {
            let tensor = given.get(&input.name).ok_or_else(|| {
                let name = &input.name;
                Error::InvalidArgument(format!("{name:?} is missing from the inputs {:?}", names()))
            })?;
            tensors.push(input.converted(tensor)?);
        }
        self.check_sizes(&tensors).map_err(Error::Shape)?;
        Ok(tensors)
    }

    fn check_sizes(&self, tensors: &[Tensor]) -> Result<(), String> {
        let dims = || {
            self.each.iter().zip(tensors).flat_map(|(input, tensor)| {
                let sizes = input.sizes.iter().zip(tensor.sizes()).enumerate();
                sizes.map(move |(dim, (formula, &size))| (input, dim, formula, size as i64))
            })
        };
        let mut values = Values { tensors, symbols: HashMap::new() };
        let (plain, derived): (Vec<_>, Vec<_>) = dims().partition(|dim| dim.2.args.is_empty());
        for (.., formula, size) in plain.into_iter().chain(derived) {
            values.solve(formula, size);
        }
        for (input, dim, formula, size) in dims() {
            let (min, max) = self.range(formula);
            let needed = match values.int(formula) {
                Some(needed) if needed != size && formula.int().is_some() => format!("{needed}"),
                Some(needed) if needed != size => format!("{needed}, to go with the other sizes"),
                _ if size < min => format!("at least {min}"),
                _ if size > max => format!("at most {max}"),
                _ => continue,
            };
            let name = &input.name;
            return Err(format!("size {dim} of {name:?} is {size}, but the export needs {needed}"));
        }
        let shapes = || {
            let shape = |(input, x): (&Input, &Tensor)| format!("{:?} {:?}", input.name, x.sizes());
            Vec::from_iter(self.each.iter().zip(tensors).map(shape)).join(", ")
        };
        for (formula, min, max) in &self.ranges {
            if values.int(formula).is_some_and(|size| !(*min..=*max).contains(&size)) {
                return Err(format!("a size is outside the export's range: {}", shapes()));
            }
        }
        for (holds, text) in &self.guards {
            if values.of(holds).and_then(|value| kinds::Bool(&value)) == Some(false) {
                return Err(format!("the export assumed {text}, but got {}", shapes()));
            }
        }
        Ok(())
    }
}

impl Input {
    fn converted(&self, tensor: &Tensor) -> Result<Tensor> {
        let (name, rank) = (&self.name, self.sizes.len());
        let kind = |dtype: DType| (dtype.is_floating_point(), dtype == DType::Bool);
        if kind(tensor.dtype()) != kind(self.dtype) {
            let (given, needed) = (tensor.dtype(), self.dtype);
            return Err(Error::Shape(format!("{name:?} is {given}, but was exported as {needed}")));
        }
        if tensor.dim() != rank {
            let sizes = tensor.sizes();
            let why = format!("{name:?} has the shape {sizes:?}, but needs {rank} dimensions");
            return Err(Error::Shape(why));
        }
        Ok(if self.dtype.is_floating_point() { tensor.clone() } else { tensor.to(self.dtype) })
    }
}

struct Values<'a> {
    tensors: &'a [Tensor],
    symbols: HashMap<usize, i64>,
}

impl Values<'_> {
    fn of<'a>(&self, formula: &'a Expr) -> Option<Value<'a>> {
        evaluate(formula, &|head| {
            let Head::Variable(variable) = head else { return None };
            let tensor = self.tensors.get(*variable).cloned().map(Value::from);
            tensor.or_else(|| self.symbols.get(variable).map(|&size| size.into()))
        })
    }

    fn int(&self, formula: &Expr) -> Option<i64> {
        kinds::Int(&self.of(formula)?)
    }

    /// Finds an unknown symbol from a size. PyTorch derives sizes only as `a * symbol + b`.
    fn solve(&mut self, formula: &Expr, size: i64) {
        let Some(symbol) = formula.variables().find(|at| !self.symbols.contains_key(at)) else {
            return;
        };
        let [offset, first] = [0, 1].map(|value| {
            self.symbols.insert(symbol, value);
            self.int(formula)
        });
        let value = || size.checked_sub(offset?)?.checked_div(first?.checked_sub(offset?)?);
        match value() {
            Some(value) => self.symbols.insert(symbol, value),
            None => self.symbols.remove(&symbol),
        };
    }
}

/// The name of each argument's tensors and constants. Those in a container are `argument.key`.
pub fn argument_names(signature: &CallSignature) -> Option<Vec<String>> {
    let (_, tree): (u32, Tree) = serde_json::from_str(&signature.in_spec).ok()?;
    let [positional, keywords] = &tree.children_spec[..] else { return None };
    let names = signature.forward_arg_names.as_ref()?.get(..positional.children_spec.len())?;
    let mut leaves = Vec::new();
    for (name, argument) in names.iter().zip(&positional.children_spec) {
        argument.name_leaves(name, &mut leaves);
    }
    keywords.name_leaves("", &mut leaves);
    Some(leaves)
}

/// The name of each result. It is empty for a lone tensor, and a number in a tuple.
pub fn result_names(signature: &CallSignature) -> Option<Vec<String>> {
    let (_, tree): (u32, Tree) = serde_json::from_str(&signature.out_spec).ok()?;
    let mut leaves = Vec::new();
    tree.name_leaves("", &mut leaves);
    Some(leaves)
}

impl Tree {
    fn name_leaves(&self, name: &str, leaves: &mut Vec<String>) {
        if self.container.is_none() {
            return leaves.push(name.chars().take(1024).collect());
        }
        let keys = self.context.as_str().and_then(|keys| serde_json::from_str(keys).ok());
        let keys: Vec<serde_json::Value> = keys.unwrap_or_default();
        for (position, child) in self.children_spec.iter().enumerate() {
            let key = match keys.get(position) {
                Some(serde_json::Value::String(key)) => key.clone(),
                Some(serde_json::Value::Number(key)) => key.to_string(),
                _ => position.to_string(),
            };
            child.name_leaves(&crate::nn::join(name, &key), leaves);
        }
    }
}
