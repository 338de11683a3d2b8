//! A method's text: short statements are joined, and the remaining variables get names.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::names::{Taken, snake_case};
use super::print::Printer;
use super::wrap::{WIDTH, wrap};
use super::{Body, Source, Step};
use crate::export::aten::{self, Op};
use crate::export::expr::{Expr, Head, Type};
use crate::export::graph::Graph;

/// The room for an expression after its indent and `let name =`.
const JOINED_WIDTH: usize = WIDTH - 18;

/// What each variable should be called, where the model or the way that it is used says so.
///
/// Inside the model, a float input or output is an `x` like any other.
pub fn wanted_names(graph: &Graph, is_root: bool) -> HashMap<usize, String> {
    let mut names = HashMap::new();
    for (variable, known) in graph.variables.iter().enumerate() {
        let origin = Some(&known.origin).filter(|origin| ["cos", "sin"].contains(&&origin[..]));
        let given = known.name.as_ref().filter(|_| is_root || !known.is_float);
        names.extend(given.or(origin).map(|name| (variable, snake_case(name))));
        names.extend((known.kind == Type::Context).then(|| (variable, "ctx".into())));
    }
    for call in graph.statements.iter().flat_map(|statement| statement.expr.walk()) {
        for (at, arg) in call.args.iter().enumerate() {
            if let (Some(variable), Some((name @ ("q" | "k" | "v" | "mask"), _))) =
                (arg.variable(), call.parameter(at))
            {
                names.entry(variable).or_insert_with(|| name.into());
            }
        }
    }
    names
}

pub struct Methods<'a> {
    pub graph: &'a Graph,
    pub wanted: HashMap<usize, String>,
    pub imports: &'a RefCell<BTreeSet<String>>,
}

impl Methods<'_> {
    pub fn printer(&self) -> Printer<'_> {
        let (names, borrowed, movable) = Default::default();
        Printer {
            variables: &self.graph.variables,
            names,
            borrowed,
            movable,
            imports: self.imports,
        }
    }

    /// `start` is what comes before the parameters, such as `fn forward`.
    pub(super) fn text(&self, start: &str, body: &Body) -> String {
        let mut printer = self.printer();
        printer.borrowed = body.params.iter().copied().collect();
        let steps = self.joined(body, &printer);
        self.name(&body.params, &steps, &mut printer);

        let kind = |variable: &usize| self.graph.variables[*variable].kind;
        let params = body.params.iter().map(|param| {
            let borrow = if kind(param) >= Type::Tensor { "&" } else { "" };
            format!(", {}: {borrow}{}", printer.names[param], kind(param).name())
        });
        let results = Vec::from_iter(body.results.iter().map(|result| kind(result).name()));
        let signature = format!("{start}(&self{})", String::from_iter(params));
        let mut text = wrap("", &signature, &format!(" -> {} {{", tuple(&results)), 1);

        let has_context = body.params.iter().any(|param| kind(param) == Type::Context);
        if !has_context
            && steps.iter().flat_map(|step| step.expr.walk()).any(|part| part.head == Head::Context)
            && let Some(tensor) = body.params.iter().find(|param| kind(param) == Type::Tensor)
        {
            text += &format!("        let ctx = {}.context();\n", printer.names[tensor]);
        }
        for Step { outputs, expr } in &steps {
            let value = match outputs[..] {
                [output] if kind(&output) != Type::Tensor => printer.number(expr, kind(&output)),
                _ => printer.value(expr),
            };
            let name = |output| printer.names.get(output).map_or("_", |name| &name[..]);
            let pattern = match &Vec::from_iter(outputs.iter().map(name))[..] {
                [] => {
                    text += &wrap("", &value.0, "", 2);
                    continue;
                }
                // Only an LSTM is a call of the library with three results.
                [y, "_", "_"] if matches!(expr.head, Head::Call(_)) => format!("({y}, _)"),
                [y, h, c] if matches!(expr.head, Head::Call(_)) => format!("({y}, ({h}, {c}))"),
                names => tuple(names),
            };
            text += &wrap(&format!("let {pattern} = "), &value.0, ";", 2);
        }
        text + "    }\n"
    }

    /// The steps with what is read once put where it is read. The last gives the results.
    fn joined(&self, body: &Body, printer: &Printer) -> Vec<Step> {
        let (reads, mut steps) = (body.reads(), body.steps.clone());
        let is_tensor = |variable: &usize| self.graph.variables[*variable].kind == Type::Tensor;
        match steps.last_mut() {
            Some(last)
                if last.outputs == body.results
                    && body.results.iter().all(is_tensor)
                    && (last.outputs.len() < 3 || !matches!(last.expr.head, Head::Call(_))) =>
            {
                last.outputs.clear();
            }
            _ => {
                let mut results =
                    Vec::from_iter(body.results.iter().map(|&at| Head::Variable(at).into()));
                let expr = if results.len() == 1 { results.remove(0) } else { results.into() };
                steps.push(Step { outputs: Vec::new(), expr });
            }
        }

        let (mut waiting, mut joined) = (HashMap::<usize, Expr>::new(), HashSet::new());
        for step in &mut steps {
            let candidates = match &step.expr.head {
                // The other arguments would be computed anew for each item.
                Head::Source(Source::Fold { carried, .. }) => &step.expr.args[*carried],
                _ => &step.expr,
            };
            for variable in Vec::from_iter(candidates.variables()) {
                let Some(value) = waiting.remove(&variable) else { continue };
                let is_sized = |part: &Expr| {
                    matches!(part.head, Head::Size(_)) && part.args[0].variable() == Some(variable)
                };
                let mut longer = step.expr.clone();
                longer.walk_mut(&mut |part| {
                    if part.variable() == Some(variable) {
                        *part = value.clone();
                    }
                });
                longer.walk_mut(&mut merge_new_axes);
                // A result is moved into the tuple, and cannot be read after that.
                let reads_result = step.expr.head == Head::List
                    && value.variables().any(|read| body.results.contains(&read));
                let fits = printer.value(&longer).0.len() <= JOINED_WIDTH;
                if fits && !reads_result && !step.expr.walk().any(is_sized) {
                    step.expr = longer;
                    joined.insert(variable);
                }
            }
            if let [output] = step.outputs[..]
                && reads[&output] == 1
                && is_tensor(&output)
                && !self.wanted.contains_key(&output)
                && !matches!(step.expr.head, Head::Source(Source::Fold { .. }))
            {
                waiting.insert(output, step.expr.clone());
            }
        }
        steps.retain(|step| !step.outputs.first().is_some_and(|output| joined.contains(output)));
        steps
    }

    /// A value that replaces another takes its name, as `x` does in Python.
    fn name(&self, params: &[usize], steps: &[Step], printer: &mut Printer) {
        let mut last_reads = HashMap::new();
        for (at, step) in steps.iter().enumerate() {
            last_reads.extend(step.expr.variables().map(|variable| (variable, at)));
        }
        let (mut taken, mut folded) = (Taken::default(), HashSet::new());
        let give = |taken: &mut Taken, variable: usize, role: Option<String>| {
            let known = &self.graph.variables[variable];
            let x = (known.is_float && !taken.has("x")).then(|| "x".to_owned());
            let name = self.wanted.get(&variable).cloned().or(x).or(role);
            taken.unique(&name.unwrap_or_else(|| snake_case(&known.origin)), "_")
        };
        // What has a name of its own must not find it taken.
        let (named, others): (Vec<_>, Vec<_>) =
            params.iter().partition(|at| self.wanted.contains_key(at));
        for param in named.into_iter().chain(others) {
            let role = is_only_added(param, steps).then(|| "residual".into());
            printer.names.insert(param, give(&mut taken, param, role));
        }
        for (at, step) in steps.iter().enumerate() {
            let read = Vec::from_iter(step.expr.variables());
            let ended = Vec::from_iter(read.iter().filter(|variable| last_reads[variable] == at));
            ended.iter().for_each(|variable| taken.release(&printer.names[variable]));
            if matches!(step.expr.head, Head::Source(Source::Fold { .. })) {
                let is_own =
                    |x: &&usize| !params.contains(x) && read.iter().filter(|y| y == x).count() == 1;
                let is_new = |x: &&usize| !folded.contains(*x);
                printer.movable.extend(ended.iter().copied().filter(is_own).filter(is_new));
                folded.extend(read.iter().copied());
            }
            let first = read
                .first()
                .filter(|first| ended.contains(first) && !self.wanted.contains_key(first));
            let is_float = |variable: &usize| self.graph.variables[*variable].is_float;
            let role =
                first.filter(|first| is_float(first)).map(|first| printer.names[first].clone());
            let role = role.or_else(|| layer_in(&step.expr));
            for &output in step.outputs.iter().filter(|output| last_reads.contains_key(output)) {
                let role = role.clone().filter(|_| is_float(&output));
                printer.names.insert(output, give(&mut taken, output, role));
            }
        }
    }
}

/// `x.unsqueeze(1).unsqueeze(2)` reads better as Python's `x[:, None, None]`.
fn merge_new_axes(expr: &mut Expr) {
    let new_axis = |expr: &Expr| {
        let dim =
            expr.args.get(1).filter(|_| expr.method() == Some("unsqueeze") && expr.args.len() == 2);
        usize::try_from(dim?.int()?).ok().filter(|&dim| dim < 16)
    };
    let (Some(dim), Some(inner)) = (new_axis(expr), expr.args.first()) else { return };
    let all = Expr::range(Expr::NONE, Expr::NONE, Expr::NONE);
    let mut entries = match (new_axis(inner), inner.method(), &inner.args[..]) {
        (Some(first), ..) => [vec![all.clone(); first], vec![Expr::NONE]].concat(),
        (_, Some("index"), [_, list]) if list.args.iter().all(|x| x.is_none() || *x == all) => {
            list.args.clone()
        }
        _ => return,
    };
    entries.resize(entries.len().max(dim), all);
    entries.insert(dim, Expr::NONE);
    if let Ok(merged) = aten::index(&Op::default(), inner.args[0].clone(), entries) {
        *expr = merged;
    }
}

fn tuple(items: &[&str]) -> String {
    if let [item] = items { (*item).into() } else { format!("({})", items.join(", ")) }
}

fn is_only_added(variable: usize, steps: &[Step]) -> bool {
    let parts = steps.iter().flat_map(|step| step.expr.walk());
    let mut readers =
        parts.filter(|part| part.args.iter().any(|arg| arg.variable() == Some(variable)));
    readers.all(|reader| matches!(reader.head, Head::Call(form) if form.text.contains('+')))
}

/// The field of the outermost module that an expression calls.
fn layer_in(expr: &Expr) -> Option<String> {
    expr.walk().find_map(|part| match &part.head {
        Head::Source(Source::Method(method) | Source::Fold { method, .. }) => {
            Some(snake_case(method.receiver.rsplit('.').next()?))
        }
        _ => None,
    })
}
