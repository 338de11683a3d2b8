//! Gathers a graph's statements into the bodies of the calls that they were recorded in.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::{Body, Source, Step};
use crate::export::expr::{Expr, Head, Type};
use crate::export::graph::{Graph, Size, Variable};
use crate::export::scopes::relative;

/// The body of each scope, which is empty if nothing is left of it.
pub(super) fn bodies(graph: &mut Graph) -> Vec<Body> {
    take_sizes_from_near(graph);
    graph.prune(false);
    let mut bodies = vec![Body::default(); graph.scopes.len()];
    let mut places = vec![0; graph.scopes.len()];
    for statement in &graph.statements {
        let mut step = Step { outputs: statement.outputs.clone(), expr: statement.expr.clone() };
        for scope in graph.scopes.chain(statement.scope) {
            bodies[scope].steps.push(step);
            if bodies[scope].steps.len() > 1 {
                break;
            }
            places[scope] = bodies[graph.scopes[scope].parent].steps.len();
            step = Step { outputs: Vec::new(), expr: Source::Scope(scope).with(Vec::new()) };
        }
    }
    // A scope comes after its parent, so this finishes each call before its caller.
    for (scope, results) in graph.results().into_iter().enumerate().rev() {
        if bodies[scope].steps.is_empty() {
            continue;
        }
        bodies[scope].results = results.clone();
        let args = take_parameters(graph, scope, &mut bodies[scope]);
        if scope > 0 {
            let call = &mut bodies[graph.scopes[scope].parent].steps[places[scope]];
            (call.outputs, call.expr.args) = (results, args);
        }
    }
    bodies
}

/// Makes a parameter of all that the body takes from outside, and gives the arguments for them.
fn take_parameters(graph: &mut Graph, scope: usize, body: &mut Body) -> Vec<Expr> {
    let own: HashSet<usize> = body.steps.iter().flat_map(|step| step.outputs.clone()).collect();
    let mut fresh = |origin: &str| {
        graph.variables.push(Variable::new(Type::Tensor, origin));
        graph.variables.len() - 1
    };
    let (mut params, mut weights) = (IndexMap::new(), HashMap::new());
    let mut needs_context = false;
    for step in &mut body.steps {
        step.expr.walk_mut(&mut |part| match part.head {
            Head::Variable(variable) if !own.contains(&variable) => {
                params.insert(variable, Expr::from(part.head.clone()));
            }
            Head::Weight(weight) if scope > 0 => {
                let key = &graph.weights[weight].key;
                if relative(key, &graph.scopes[scope].path).is_none() {
                    let name = key.rsplit('.').next().unwrap_or_default();
                    let param = *weights.entry(weight).or_insert_with(|| fresh(name));
                    params.insert(param, std::mem::replace(part, Head::Variable(param).into()));
                }
            }
            Head::Context => needs_context = true,
            _ => {}
        });
    }
    if scope == 0 {
        params.sort_keys();
    }
    // Any tensor can tell its context.
    if needs_context && params.keys().all(|&param| graph.variables[param].kind != Type::Tensor) {
        graph.variables.push(Variable::new(Type::Context, "ctx"));
        params.shift_insert(0, graph.variables.len() - 1, Head::Context.into());
    }
    body.params = params.keys().copied().collect();
    params.into_values().collect()
}

/// PyTorch reads each size once, from the model's inputs. A module should ask a tensor that it has.
fn take_sizes_from_near(graph: &mut Graph) {
    let Graph { statements, variables, scopes, .. } = graph;
    let mut starts = vec![usize::MAX; scopes.len()];
    let mut made_at = HashMap::new();
    for (at, statement) in statements.iter().enumerate() {
        scopes.chain(statement.scope).for_each(|scope| starts[scope] = starts[scope].min(at));
        made_at.extend(statement.outputs.iter().map(|&output| (output, at)));
    }
    let mut known = HashMap::new();
    let learn = |known: &mut HashMap<_, _>, scope: usize, tensor: usize| {
        for (dim, size) in variables[tensor].sizes.iter().enumerate() {
            if let Size::Dynamic(formula) = *size {
                known.entry((scope, formula)).or_insert((tensor, dim));
            }
        }
    };
    for statement in statements.iter() {
        for tensor in values_read(&statement.expr) {
            let is_given =
                |&scope: &usize| made_at.get(&tensor).is_none_or(|&at| at < starts[scope]);
            for scope in scopes.chain(statement.scope).take_while(is_given) {
                learn(&mut known, scope, tensor);
            }
        }
    }
    for statement in statements {
        let scope = statement.scope;
        values_read(&statement.expr)
            .into_iter()
            .for_each(|tensor| learn(&mut known, scope, tensor));
        statement.expr.walk_mut(&mut |part| {
            if let Some(&(tensor, dim)) =
                part.formula.and_then(|formula| known.get(&(scope, formula)))
            {
                *part = Expr::new(Head::Size(dim), vec![Head::Variable(tensor).into()]);
            }
        });
        statement.outputs.iter().for_each(|&tensor| learn(&mut known, scope, tensor));
    }
}

/// The variables of which more than a size is read.
fn values_read(expr: &Expr) -> Vec<usize> {
    match expr.head {
        Head::Size(_) => Vec::new(),
        Head::Variable(variable) => vec![variable],
        _ => expr.args.iter().flat_map(values_read).collect(),
    }
}
