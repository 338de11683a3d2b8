//! A program as statements on the public API, which is what both running and porting start from.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::expr::{Expr, Head, Type};
use super::inputs::Inputs;
use super::scopes::{Scopes, relative};
use crate::nn::join;
use crate::{DType, Error, Result, Tensor};

#[derive(Default)]
pub struct Graph {
    pub inputs: Inputs,
    pub variables: Vec<Variable>,
    pub statements: Vec<Statement>,
    pub outputs: Vec<usize>,
    pub weights: Vec<Weight>,
    pub layers: Vec<LayerSpec>,
    pub scopes: Scopes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(i64),
    /// Sizes with the same number here are equal for all inputs.
    Dynamic(usize),
}

/// What PyTorch knew of a tensor.
#[derive(Clone)]
pub struct Meta {
    pub dtype: DType,
    pub sizes: Vec<Size>,
    pub is_contiguous: bool,
}

pub struct Variable {
    pub kind: Type,
    pub is_float: bool,
    pub sizes: Vec<Size>,
    /// The name that the model gave it, if it is an input or an output.
    pub name: Option<String>,
    /// A word for it, from the op or the layer that made it.
    pub origin: String,
}

impl Variable {
    pub fn new(kind: Type, origin: &str) -> Self {
        Self { kind, is_float: false, sizes: Vec::new(), name: None, origin: origin.into() }
    }

    pub fn tensor(meta: &Meta, op: &str) -> Self {
        let origin = match op {
            _ if meta.dtype == DType::Bool => "mask",
            "arange" => "positions",
            "add" => "sum",
            "mul" | "matmul" | "bmm" => "product",
            "cat" | "stack" => "joined",
            "softmax" => "weights",
            "scaled_dot_product_attention" => "mixed",
            other => other,
        };
        let (is_float, sizes) = (meta.dtype.is_floating_point(), meta.sizes.clone());
        Self { is_float, sizes, ..Self::new(Type::Tensor, origin) }
    }
}

/// `let (outputs) = expr`. Without outputs, it asserts that `expr` is true.
pub struct Statement {
    pub outputs: Vec<usize>,
    pub expr: Expr,
    pub scope: usize,
    pub as_layer: Option<AsLayer>,
}

/// How a statement would read if a standard layer made it.
pub struct AsLayer {
    pub constructor: Expr,
    /// Its first argument is still to be set to the layer.
    pub call: Expr,
    /// The keys of the layer's tensors, with the weights that the statement has for them.
    pub weights: Vec<(String, usize)>,
    /// How many statements the layer stands for.
    pub statements: usize,
}

pub struct LayerSpec {
    pub path: String,
    pub constructor: Expr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Parameter,
    Buffer,
    /// Not in PyTorch's state dict.
    Constant,
}

pub struct Weight {
    pub key: String,
    pub role: Role,
    pub tensor: Tensor,
    /// The same for weights that are tied.
    pub tie: usize,
}

impl Graph {
    /// Drops what no output needs. Assertions stay if wanted, where they can be computed.
    pub fn prune(&mut self, with_assertions: bool) {
        let mut is_unknown = vec![false; self.variables.len()];
        self.statements.retain(|Statement { outputs, expr, .. }| {
            let unknown = expr.walk().any(|part| {
                matches!(part.head, Head::Unsupported(_))
                    || part.variable().is_some_and(|variable| is_unknown[variable])
            });
            outputs.iter().for_each(|&output| is_unknown[output] = unknown);
            !outputs.is_empty() || with_assertions && !unknown
        });
        let mut is_needed = vec![false; self.variables.len()];
        self.outputs.iter().for_each(|&output| is_needed[output] = true);
        self.statements.reverse();
        self.statements.retain(|Statement { outputs, expr, .. }| {
            let needed = outputs.is_empty() || outputs.iter().any(|&output| is_needed[output]);
            expr.variables().for_each(|variable| is_needed[variable] |= needed);
            needed
        });
        self.statements.reverse();
    }

    /// An error that lists every op that cannot be computed, with the modules that have it.
    pub fn check_support(&self) -> Result<()> {
        const SHOWN: usize = 3;
        let mut places = IndexMap::<&str, indexmap::IndexSet<usize>>::new();
        for Statement { expr, scope, .. } in &self.statements {
            for part in expr.walk() {
                if let Head::Unsupported(what) = &part.head {
                    places.entry(what).or_default().insert(*scope);
                }
            }
        }
        let mut report = String::from("the program has ops that are not supported:");
        for (what, scopes) in &places {
            let modules = scopes.iter().take(SHOWN).map(|&scope| self.scopes[scope].to_string());
            report += &format!("\n  {what}, in {}", Vec::from_iter(modules).join(", "));
            if scopes.len() > SHOWN {
                report += &format!(" and {} more", scopes.len() - SHOWN);
            }
        }
        if places.is_empty() { Ok(()) } else { Err(Error::Unsupported(report)) }
    }

    /// Makes a standard layer of each module that does just what one does.
    pub fn adopt_layers(&mut self) {
        let mut sizes = vec![0; self.scopes.len()];
        let mut is_shared = vec![false; self.weights.len()];
        for Statement { expr, scope, outputs, .. } in &self.statements {
            self.scopes.chain(*scope).for_each(|at| sizes[at] += usize::from(!outputs.is_empty()));
            for part in expr.walk() {
                if let Head::Weight(weight) = part.head {
                    let name = relative(&self.weights[weight].key, &self.scopes[*scope].path);
                    is_shared[weight] |= name.is_none_or(|name| name.contains('.'));
                }
            }
        }

        // For each module, its constructor and the calls that it fits.
        let mut fitting = IndexMap::<&str, (&Expr, Vec<usize>)>::new();
        for (at, Statement { scope, as_layer, .. }) in self.statements.iter().enumerate() {
            let (Some(layer), path) = (as_layer, &self.scopes[*scope].path) else { continue };
            let is_own = |(name, weight): &(String, usize)| {
                let is_argument = layer.call.walk().any(|part| part.head == Head::Weight(*weight));
                !is_shared[*weight] && !is_argument && self.weights[*weight].key == join(path, name)
            };
            if *scope > 0 && sizes[*scope] == layer.statements && layer.weights.iter().all(is_own) {
                let (first, calls) =
                    fitting.entry(path).or_insert((&layer.constructor, Vec::new()));
                calls.extend((**first == layer.constructor).then_some(at));
            }
        }
        let mut calls = HashMap::<&str, usize>::new();
        for scope in (0..sizes.len()).filter(|&scope| sizes[scope] > 0) {
            *calls.entry(&self.scopes[scope].path).or_default() += 1;
        }
        let adopted = fitting.into_iter().filter(|(path, (_, fit))| calls[path] == fit.len());
        let adopted = Vec::from_iter(adopted.map(|(path, (constructor, calls))| {
            (LayerSpec { path: path.into(), constructor: constructor.clone() }, calls)
        }));

        for (layer, calls) in adopted {
            for at in calls {
                let statement = &mut self.statements[at];
                statement.expr = statement.as_layer.take().expect("it fitted").call;
                statement.expr.args[0] = Head::Layer(self.layers.len()).into();
                statement.scope = self.scopes[statement.scope].parent;
                let name = layer.path.rsplit('.').next().unwrap_or_default();
                self.variables[statement.outputs[0]].origin = name.into();
            }
            self.layers.push(layer);
        }
        self.statements.iter_mut().for_each(|statement| statement.as_layer = None);
    }

    /// For each scope, the variables that it makes and that are read outside it, in their order.
    pub fn results(&self) -> Vec<Vec<usize>> {
        // A scope's statements are neighbours, so the last reader tells.
        let mut last_reader = vec![0; self.variables.len()];
        let mut ends = vec![0; self.scopes.len()];
        for (at, statement) in self.statements.iter().enumerate() {
            statement.expr.variables().for_each(|variable| last_reader[variable] = at);
            self.scopes.chain(statement.scope).for_each(|scope| ends[scope] = at);
        }
        self.outputs.iter().for_each(|&output| last_reader[output] = usize::MAX);
        let mut results = vec![Vec::new(); self.scopes.len()];
        for Statement { outputs, scope, .. } in &self.statements {
            for &output in outputs {
                let left =
                    self.scopes.chain(*scope).take_while(|&at| last_reader[output] > ends[at]);
                left.for_each(|scope| results[scope].push(output));
            }
        }
        results[0] = self.outputs.clone();
        results
    }
}
