//! The text of `model.rs`.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use super::body::{Methods, wanted_names};
use super::fields::{Drafter, Field, is_forward, method_name};
use super::names::{RESERVED_TYPES, Taken};
use super::print::imports_of;
use super::structs::{Struct, structs};
use super::tree::{Member, Tree};
use super::wrap::{wrap, wrap_names};
use super::{Body, calls};
use crate::export::aten::Rule;
use crate::export::expr::{Expr, Head, Type};
use crate::export::graph::{Graph, Size};

/// The source, and what a program needs to know to call it.
pub struct ModelFile {
    pub text: String,
    pub name: String,
    /// The expression that makes a model, with `ctx` in scope.
    pub constructor: String,
    /// The variables that `forward` takes.
    pub params: Vec<usize>,
    pub is_trait: bool,
    pub wanted_names: HashMap<usize, String>,
    /// The weights that it holds apart from those of its layers.
    pub weights: Vec<usize>,
    pub layers: Vec<usize>,
}

pub fn model_file(graph: &mut Graph) -> Rule<ModelFile> {
    let bodies = calls::bodies(graph);
    let graph = &*graph;
    let tree = Tree::new(graph, &bodies);
    let interfaces = tree.nodes.iter().map(|_| Default::default()).collect();
    let mut drafter = Drafter { graph, tree: &tree, bodies: &bodies, interfaces };
    let structs = structs(&mut drafter, library_names(graph))?;
    let root = structs.last().expect("the model is one");

    let imports = RefCell::new(BTreeSet::from(["Module", "Tensor"].map(String::from)));
    let [inner, outer] = [false, true].map(|is_root| Methods {
        graph,
        wanted: wanted_names(graph, is_root),
        imports: &imports,
    });
    let mut items = String::new();
    for each in &structs {
        let is_root = each.name == root.name;
        let ties = if is_root { ties(&drafter) } else { Vec::new() };
        items += &definition(each, is_root);
        items += &implementation(each, is_root, &ties, if is_root { &outer } else { &inner });
    }
    let (nn, top): (Vec<_>, Vec<_>) = imports.take().into_iter().partition(|name| is_in_nn(name));
    let import = |path: &str, names: Vec<String>| match &names[..] {
        [name] => format!("use {path}::{name};\n"),
        _ => wrap_names(&format!("use {path}::"), &names),
    };
    let header = format!("//! PyTorch's `{}`.\n\n", root.name);
    let members = || tree.nodes.iter().flat_map(|node| node.members.keys());
    let is_weight =
        |member: &Member| if let Member::Weight(at) = *member { Some(at) } else { None };
    let is_layer = |member: &Member| if let Member::Layer(at) = *member { Some(at) } else { None };
    Ok(ModelFile {
        text: header + &import("ggml_torch::nn", nn) + &import("ggml_torch", top) + &items,
        name: root.name.clone(),
        constructor: match (root.fields.is_empty(), root.params.is_empty()) {
            (true, _) => root.name.clone(),
            (_, true) => format!("{}::new()", root.name),
            _ => format!("{}::new(&ctx)", root.name),
        },
        params: bodies[0].params.clone(),
        is_trait: is_forward(graph, &bodies[0]),
        weights: members().filter_map(is_weight).collect(),
        layers: members().filter_map(is_layer).collect(),
        wanted_names: outer.wanted,
    })
}

fn is_in_nn(name: &str) -> bool {
    let is_setting =
        ["Options", "Mode", "Padding", "Reduction"].iter().any(|end| name.ends_with(end));
    !is_setting && !["Context", "DType", "Tensor", "keepdim", "s"].contains(&name)
}

/// The names that no struct may take.
fn library_names(graph: &Graph) -> Taken {
    let constructors = graph.layers.iter().map(|layer| &layer.constructor);
    let all = graph.statements.iter().map(|statement| &statement.expr).chain(constructors);
    let mut names = BTreeSet::from_iter(RESERVED_TYPES.split_whitespace());
    for part in all.flat_map(Expr::walk) {
        if let Head::Call(form) = part.head {
            names.extend(imports_of(form));
        }
    }
    let mut taken = Taken::default();
    names.into_iter().for_each(|name| _ = taken.unique(name, ""));
    taken
}

/// The places of tied weights, each with the place of the first that it is tied to.
fn ties(drafter: &Drafter) -> Vec<(String, String)> {
    let graph = drafter.graph;
    let by_key: HashMap<_, _> = graph.weights.iter().map(|x| (&x.key[..], x.tie)).collect();
    let (mut firsts, mut ties) = (HashMap::new(), Vec::new());
    let mut members =
        Vec::from_iter(drafter.tree.nodes.iter().flat_map(|node| node.members.keys()));
    members.sort_by_key(|member| if let Member::Layer(at) = member { *at } else { 0 });
    for &member in members {
        let (tie, end) = match member {
            Member::Weight(weight) => (graph.weights[weight].tie, ""),
            Member::Layer(layer) => {
                let layer = &graph.layers[layer];
                let Head::Call(form) = layer.constructor.head else { continue };
                let has_matrix =
                    imports_of(form).any(|name| ["Linear", "Embedding"].contains(&name));
                let tie = by_key.get(&format!("{}.weight", layer.path)[..]).filter(|_| has_matrix);
                let Some(&tie) = tie else { continue };
                (tie, ".weight")
            }
            Member::Module(_) => continue,
        };
        let Some(place) = drafter.place(0, member).map(|place| place + end) else { continue };
        let first = firsts.entry(tie).or_insert_with(|| place.clone());
        ties.extend((*first != place).then(|| (place, first.clone())));
    }
    ties
}

fn definition(each: &Struct, is_root: bool) -> String {
    let start =
        format!("\n#[derive(Module)]\n{}struct {}", if is_root { "pub " } else { "" }, each.name);
    if each.fields.is_empty() {
        return start + ";\n";
    }
    let field = |Field { name, key, value }: &Field| {
        let mut attributes = Vec::from_iter(value.is_buffer.then(|| "buffer".to_owned()));
        if key != name {
            attributes.push(if key.is_empty() {
                "flatten".into()
            } else {
                format!("rename = {key:?}")
            });
        }
        let line = format!("    {name}: {},\n", value.type_name);
        if attributes.is_empty() {
            line
        } else {
            format!("    #[module({})]\n{line}", attributes.join(", "))
        }
    };
    format!("{start} {{\n{}}}\n", String::from_iter(each.fields.iter().map(field)))
}

fn implementation(
    each: &Struct,
    is_root: bool,
    ties: &[(String, String)],
    methods: &Methods,
) -> String {
    let (printer, public) = (methods.printer(), if is_root { "pub " } else { "" });
    let mut inherent = Vec::new();
    if !each.fields.is_empty() {
        let params = each.params.iter().map(|(name, type_name)| format!("{name}: {type_name}"));
        let signature = format!("{public}fn new({})", Vec::from_iter(params).join(", "));
        let fields =
            each.fields.iter().map(|field| match printer.value(&field.value.constructor).0 {
                value if value == field.name => value,
                value => format!("{}: {value}", field.name),
            });
        let value = format!("Self {{ {} }}", Vec::from_iter(fields).join(", "));
        let mut text = String::from(if is_root {
            "    /// Its weights are still to be loaded.\n"
        } else {
            ""
        });
        text += &wrap("", &signature, " -> Self {", 1);
        if ties.is_empty() {
            text += &wrap("", &value, "", 2);
        } else {
            text += &wrap("let mut model = ", &value, ";", 2);
            for (place, first) in ties {
                text +=
                    &wrap(&format!("model.{place} = "), &format!("model.{first}.clone()"), ";", 2);
            }
            text += "        model\n";
        }
        inherent.push(text + "    }\n");
    }
    if each.params.iter().any(|(name, _)| name == "ctx") {
        printer.import("Context");
    }

    let mut forward = String::new();
    for (number, body) in each.methods.iter().enumerate() {
        let notes = if is_root { describe_inputs(methods, body) } else { String::new() };
        if body.params.iter().any(|&param| methods.graph.variables[param].kind == Type::Context) {
            printer.import("Context");
        }
        if number == 0 && is_forward(methods.graph, body) {
            printer.import("Forward");
            let text = methods.text("fn forward", body);
            forward = format!("\nimpl Forward for {} {{\n{notes}{text}}}\n", each.name);
        } else {
            inherent
                .push(notes + &methods.text(&format!("{public}fn {}", method_name(number)), body));
        }
    }
    match inherent.is_empty() {
        true => forward,
        false => format!("\nimpl {} {{\n{}}}\n{forward}", each.name, inherent.join("\n")),
    }
}

/// A doc comment with each input's type and shape. Dynamic sizes are letters, the same where they
/// must be.
fn describe_inputs(methods: &Methods, body: &Body) -> String {
    let inputs = &methods.graph.inputs;
    let (mut text, mut dynamic) = (String::new(), Vec::<&Expr>::new());
    for (param, input) in body.params.iter().filter_map(|&at| Some((at, inputs.each.get(at)?))) {
        let (mut sizes, mut limits) = (Vec::new(), String::new());
        for (size, known) in input.sizes.iter().zip(&methods.graph.variables[param].sizes) {
            if let Size::Fixed(size) = known {
                sizes.push(size.to_string());
                continue;
            }
            let is_new = !dynamic.contains(&size);
            dynamic.extend(is_new.then_some(size));
            let at = dynamic.iter().position(|known| *known == size).unwrap_or(0);
            let letter = char::from(b'a' + (at % 26) as u8);
            sizes.push(letter.into());
            let (_, max) = inputs.range(size);
            if is_new && max < i64::MAX {
                limits += &format!(", with `{letter}` up to {max}");
            }
        }
        let (name, dtype) = (&methods.wanted[&param], input.dtype);
        text += &format!("    /// - `{name}`: {dtype:?} `[{}]`{limits}.\n", sizes.join(", "));
    }
    text
}
