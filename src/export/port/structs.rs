//! Makes one struct of the modules that are alike. What differs becomes a parameter of `new`.

use std::collections::HashMap;
use std::fmt::Write;

use indexmap::IndexMap;

use super::fields::{Draft, Drafter, Field, Made};
use super::names::{Taken, camel_case};
use super::{Body, Source};
use crate::export::aten::Rule;
use crate::export::expr::{Expr, Head, Kind, Type};
use crate::export::graph::Graph;
use crate::tensor::Number;

pub(super) struct Struct {
    pub name: String,
    pub fields: Vec<Field>,
    /// The parameters of `new`, with their types.
    pub params: Vec<(String, String)>,
    pub methods: Vec<Body>,
    /// The scope that first calls it.
    first_call: usize,
}

/// The structs, each after those that it holds. The last is the model.
pub(super) fn structs(drafter: &mut Drafter, mut type_names: Taken) -> Rule<Vec<Struct>> {
    let (graph, nodes) = (drafter.graph, &drafter.tree.nodes);
    let class = |node: usize| &graph.scopes[nodes[node].calls[0]];
    let root = camel_case(class(0).class_name());
    let root = type_names.unique(if type_names.has(&root) { "Model" } else { &root }, "");
    let mut levels = vec![Vec::new(); nodes[0].height + 1];
    (0..nodes.len()).for_each(|node| levels[nodes[node].height].push(node));

    let mut structs = Vec::new();
    for level in levels {
        let mut alike = IndexMap::<_, Vec<_>>::new();
        for node in level {
            let draft = drafter.draft(node)?;
            if node > 0 && class(node).class.starts_with("torch.nn.") && is_only_sequential(&draft)
            {
                drafter.interfaces[node].made = Some(draft.fields[0].value.clone());
                continue;
            }
            let field = |x: &Field| (x.key.clone(), x.value.type_name.clone(), x.value.is_buffer);
            let fields = Vec::from_iter(draft.fields.iter().map(field));
            let methods =
                Vec::from_iter(draft.methods.iter().map(|body| outline(graph, body, false)));
            alike.entry((&class(node).class, fields, methods)).or_default().push((node, draft));
        }
        for modules in alike.into_values() {
            let (numbers, drafts): (Vec<usize>, Vec<Draft>) = modules.into_iter().unzip();
            let name = match camel_case(class(numbers[0]).class_name()) {
                _ if numbers[0] == 0 => root.clone(),
                name => type_names.unique(&name, ""),
            };
            let (unified, constructors) = unify(name, nodes[numbers[0]].calls[0], drafts);
            for (node, constructor) in numbers.into_iter().zip(constructors) {
                let type_name = unified.name.clone();
                drafter.interfaces[node].made =
                    Some(Made { type_name, is_buffer: false, constructor });
            }
            structs.push(unified);
        }
    }
    // In the order in which their first calls return.
    structs.sort_by_cached_key(|x| {
        let mut route = Vec::from_iter(graph.scopes.chain(x.first_call));
        route.reverse();
        route.push(usize::MAX);
        route
    });
    Ok(structs)
}

fn is_only_sequential(draft: &Draft) -> bool {
    let is_plain = |field: &Field| field.key.is_empty() && field.value.type_name == "Sequential";
    let is_call = |body: &Body| body.steps.len() == 1 && body.params.len() == 1;
    matches!((&draft.fields[..], &draft.methods[..]), ([field], [body])
        if is_plain(field) && is_call(body))
}

/// A text that is the same for bodies that differ at most in their variables, and unless
/// `with_numbers` in their numbers.
pub(super) fn outline(graph: &Graph, body: &Body, with_numbers: bool) -> String {
    let made = body.steps.iter().flat_map(|step| &step.outputs);
    let order: HashMap<usize, usize> = body.params.iter().chain(made).copied().zip(0..).collect();
    let mut text = String::new();
    for param in &body.params {
        text += graph.variables[*param].kind.name();
    }
    let reads = body.reads();
    for step in &body.steps {
        let is_read = Vec::from_iter(step.outputs.iter().map(|output| reads.contains_key(output)));
        text += &format!("{is_read:?}{}", outline_of(&step.expr, &order, with_numbers));
    }
    format!("{text}{:?}", Vec::from_iter(body.results.iter().map(|result| order[result])))
}

fn outline_of(expr: &Expr, order: &HashMap<usize, usize>, with_numbers: bool) -> String {
    let mut text = String::new();
    for part in expr.walk() {
        let _ = match &part.head {
            Head::Variable(variable) => write!(text, "v{}", order[variable]),
            Head::Number(number) if !with_numbers => write!(text, "{}", number.dtype()),
            head => write!(text, "{head:?}/{}", part.args.len()),
        };
        text.push(' ');
    }
    text
}

/// The parameters of a constructor.
#[derive(Default)]
struct Parameters {
    names: Taken,
    /// Each with its name and type, and its argument for each module.
    all: Vec<(String, String, Kind, Vec<Expr>)>,
    /// Numbers that agree in every module share a parameter.
    numbers: HashMap<(Type, String), String>,
    /// Those that methods need too.
    settings: IndexMap<String, Type>,
}

impl Parameters {
    /// Changes `expr` to stand for itself and `others`, which differ from it only in numbers.
    fn generalize(
        &mut self,
        expr: &mut Expr,
        others: &[&Expr],
        place: (&str, Kind),
        in_method: bool,
    ) {
        let Some(own) = expr.number() else {
            for at in 0..expr.args.len() {
                let (name, kind) = match (expr.parameter(at), &expr.head, place.1) {
                    (Some((name, kind)), ..) => (name.to_owned(), kind),
                    (_, Head::List, Kind::Doubles) => (place.0.to_owned(), Kind::Double),
                    (_, Head::Range, _) => (["start", "end", "step"][at].to_owned(), Kind::Int),
                    _ => (place.0.to_owned(), Kind::Scalar),
                };
                let others = Vec::from_iter(others.iter().map(|other| &other.args[at]));
                self.generalize(&mut expr.args[at], &others, (&name, kind), in_method);
            }
            return;
        };
        let values =
            Vec::from_iter([own].into_iter().chain(others.iter().filter_map(|x| x.number())));
        let texts = Vec::from_iter(values.iter().map(|value| format!("{value:?}")));
        if texts.iter().all(|text| *text == texts[0]) {
            return expr.is_default &= others.iter().all(|other| other.is_default);
        }
        let kind = match (own, place.1) {
            (Number::Bool(_), _) => Type::Bool,
            (Number::Float(_), Kind::Float) => Type::F32,
            (Number::Float(_), _) => Type::F64,
            (_, Kind::Long) => Type::I64,
            _ if values.iter().all(|value| value.to_i64() >= 0) => Type::Usize,
            _ => Type::I64,
        };
        let name = self.numbers.entry((kind, texts.concat())).or_insert_with(|| {
            let name = self.names.unique(setting_name(place.0), "_");
            let values = values.into_iter().map(Expr::from).collect();
            self.all.push((name.clone(), kind.name().into(), kind.kind(), values));
            name
        });
        if in_method {
            self.settings.insert(name.clone(), kind);
        }
        let text = if in_method { format!("self.{name}") } else { name.clone() };
        *expr = Source::Name(text, kind).with(Vec::new());
    }
}

fn setting_name(parameter: &str) -> &str {
    match parameter {
        "shape" | "sizes" => "size",
        "other" => "value",
        other => other,
    }
}

/// The struct, and the call that constructs each of the modules.
fn unify(name: String, first_call: usize, mut drafts: Vec<Draft>) -> (Struct, Vec<Expr>) {
    let others = drafts.split_off(1);
    let Draft { mut fields, mut methods } = drafts.remove(0);
    let mut parameters = Parameters::default();
    fields.iter().for_each(|field| _ = parameters.names.unique(&field.name, "_"));
    for (at, field) in fields.iter_mut().enumerate() {
        let own = &mut field.value.constructor;
        let theirs = Vec::from_iter(others.iter().map(|other| &other.fields[at].value.constructor));
        let outline = |expr| outline_of(expr, &HashMap::new(), false);
        if theirs.iter().all(|other| outline(other) == outline(own)) {
            parameters.generalize(own, &theirs, ("n", Kind::Module), false);
        } else {
            let given = Source::Name(field.name.clone(), Type::Tensor).with(Vec::new());
            let values =
                [std::mem::replace(own, given)].into_iter().chain(theirs.into_iter().cloned());
            let type_name = field.value.type_name.clone();
            parameters.all.push((field.name.clone(), type_name, Kind::Module, values.collect()));
        }
    }
    for (method, body) in methods.iter_mut().enumerate() {
        for (at, step) in body.steps.iter_mut().enumerate() {
            let theirs = Vec::from_iter(others.iter().map(|x| &x.methods[method].steps[at].expr));
            parameters.generalize(&mut step.expr, &theirs, ("n", Kind::Scalar), true);
        }
    }
    for (name, kind) in parameters.settings {
        let constructor = Source::Name(name.clone(), kind).with(Vec::new());
        let value = Made { type_name: kind.name().into(), is_buffer: false, constructor };
        fields.push(Field { key: name.clone(), name, value });
    }

    let mut all = parameters.all;
    if fields.iter().flat_map(|x| x.value.constructor.walk()).any(|part| part.head == Head::Context)
    {
        let contexts = vec![Head::Context.into(); others.len() + 1];
        all.insert(0, ("ctx".into(), "&Context".into(), Kind::Context, contexts));
    }
    let kinds = Vec::from_iter(all.iter().map(|(name, _, kind, _)| (name.clone(), *kind)));
    let new = Source::New { name: name.clone(), params: (!fields.is_empty()).then_some(kinds) };
    let constructor =
        |at: usize| new.clone().with(all.iter().map(|param| param.3[at].clone()).collect());
    let constructors = (0..=others.len()).map(constructor).collect();
    let params = all.into_iter().map(|(name, type_name, ..)| (name, type_name)).collect();
    (Struct { name, fields, params, methods, first_call }, constructors)
}
