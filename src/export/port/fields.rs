//! One module as fields and methods: numbered members become lists, and runs of their calls loops.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::names::{Taken, snake_case};
use super::tree::{Member, Tree};
use super::{Body, Method, Source, Step};
use crate::DType;
use crate::export::aten::{Op, Rule};
use crate::export::expr::{Expr, Head, Kind, Type};
use crate::export::graph::{Graph, Role};
use crate::nn::Identity;

/// A `Sequential` has an `Identity` for each layer that did nothing, up to so many in all.
const MAX_SEQUENTIAL: usize = 4096;

/// The place and the length of each `Vec` among a struct's fields.
type Lists = Vec<(String, usize)>;

#[derive(Clone)]
pub struct Field {
    pub name: String,
    /// Empty if it is flattened.
    pub key: String,
    pub value: Made,
}

/// The value of a field.
#[derive(Clone, PartialEq)]
pub struct Made {
    pub type_name: String,
    pub is_buffer: bool,
    pub constructor: Expr,
}

/// What the modules around one need to know of it.
#[derive(Default)]
pub struct Interface {
    pub made: Option<Made>,
    /// What follows `self.` to name each member, unless it is in a `Sequential`.
    pub places: HashMap<Member, String>,
    /// The method for each of its scopes.
    pub methods: HashMap<usize, Method>,
}

pub(super) struct Draft {
    pub fields: Vec<Field>,
    pub methods: Vec<Body>,
}

pub(super) struct Drafter<'a> {
    pub graph: &'a Graph,
    pub tree: &'a Tree,
    pub bodies: &'a [Body],
    /// For each node, which must be filled in for those inside the one that is drafted.
    pub interfaces: Vec<Interface>,
}

impl Drafter<'_> {
    pub fn draft(&mut self, node: usize) -> Rule<Draft> {
        let calls = &self.tree.nodes[node].calls;
        let mut bodies = Vec::from_iter(calls.iter().map(|&scope| self.bodies[scope].clone()));
        let (fields, lists) = self.fields(node, &mut bodies)?;
        let (mut methods, mut known) = (Vec::<Body>::new(), HashMap::new());
        for (&scope, mut body) in calls.iter().zip(bodies) {
            body.steps.iter_mut().for_each(|step| self.name_members(node, &mut step.expr));
            lists.iter().for_each(|(list, len)| roll(&mut body, list, *len));
            let text = super::structs::outline(self.graph, &body, true);
            let number = *known.entry(text).or_insert(methods.len());
            let method = Method {
                receiver: String::new(),
                name: method_name(number),
                kinds: body.params.iter().map(|&at| self.graph.variables[at].kind.kind()).collect(),
                is_trait: number == 0 && is_forward(self.graph, &body),
            };
            self.interfaces[node].methods.insert(scope, method);
            methods.extend((number == methods.len()).then_some(body));
        }
        Ok(Draft { fields, methods })
    }

    fn fields(&mut self, node: usize, bodies: &mut [Body]) -> Rule<(Vec<Field>, Lists)> {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for (&member, key) in &self.tree.nodes[node].members {
            let (list, last) = key.rsplit_once('.').unwrap_or(("", key));
            let position = last.parse::<usize>().ok().filter(|at| at.to_string() == last);
            let group = groups.entry(position.map_or((&key[..], false), |_| (list, true)));
            group.or_default().push((position.unwrap_or(0), member, self.made(member)?));
        }
        let class = &self.graph.scopes[self.tree.nodes[node].calls[0]].class;
        let (mut fields, mut lists, mut taken) = (Vec::new(), Vec::new(), Taken::default());
        let mut add = |key: &str, value| {
            let name = match key.chars().next() {
                None => "layers".into(),
                Some('0'..='9') => snake_case(&format!("layer.{key}")),
                Some(_) => snake_case(key),
            };
            fields.push(Field { name: taken.unique(&name, "_"), key: key.into(), value });
            fields[fields.len() - 1].name.clone()
        };
        let mut places = HashMap::new();
        for ((key, is_numbered), mut items) in groups {
            items.sort_by_key(|item| item.0);
            let first = items[0].2.clone();
            let is_vec = items.iter().enumerate().all(|(at, (position, _, made))| {
                (at, &made.type_name, made.is_buffer)
                    == (*position, &first.type_name, first.is_buffer)
            });
            let is_sequential = key.is_empty() && class.ends_with("container.Sequential");
            let chain =
                (is_numbered && (is_sequential || !is_vec)).then(|| self.chain(&items, bodies));
            if let Some((body, start)) = chain.flatten() {
                let name = add(key, sequential(&items)?);
                let run = Vec::from_iter(bodies[body].steps.drain(start..start + items.len()));
                let expr = forward(format!("self.{name}"))
                    .with(run[0].expr.args.last().cloned().into_iter().collect());
                let outputs = run[run.len() - 1].outputs.clone();
                bodies[body].steps.insert(start, Step { outputs, expr });
            } else if is_numbered && is_vec {
                let name = add(key, list(&items));
                places
                    .extend(items.iter().map(|(at, member, _)| (*member, format!("{name}[{at}]"))));
                lists.push((format!("self.{name}"), items.len()));
            } else {
                for (_, member, made) in items {
                    places.insert(member, add(&self.tree.nodes[node].members[&member], made));
                }
            }
        }
        self.interfaces[node].places = places;
        Ok((fields, lists))
    }

    fn made(&self, member: Member) -> Rule<Made> {
        let op = Op::default();
        Ok(match member {
            Member::Module(node) => self.interfaces[node].made.clone().expect("it is lower"),
            Member::Layer(layer) => {
                let constructor = self.graph.layers[layer].constructor.clone();
                let Head::Call(form) = constructor.head else { unreachable!("it is a call") };
                let type_name = form.text.split(':').next().unwrap_or_default().trim().into();
                Made { type_name, is_buffer: false, constructor }
            }
            Member::Weight(weight) => {
                let weight = &self.graph.weights[weight];
                let shape =
                    Vec::from_iter(weight.tensor.sizes().iter().map(|&size| Expr::from(size)));
                let constructor = match weight.tensor.dtype() {
                    dtype @ (DType::Bool | DType::I32 | DType::I64) => {
                        call!(op, (ctx: Context, dtype: DType => dtype, size: Shape => shape)
                            ctx.new_tensor(dtype, size))
                    }
                    _ => call!(op, (ctx: Context, size: Shape => shape) ctx.zeros(size)),
                };
                Made {
                    type_name: "Tensor".into(),
                    is_buffer: weight.role != Role::Parameter,
                    constructor,
                }
            }
        })
    }

    /// The body and the step from which `items` are called, if all they do is to feed each other.
    fn chain(&self, items: &[Item], bodies: &[Body]) -> Option<(usize, usize)> {
        let [body] = bodies else { return None };
        let callee = |step: &Step| match &step.expr.head {
            Head::Source(Source::Scope(scope)) => {
                let node = self.tree.node_of(self.graph, *scope);
                self.interfaces[node].methods[scope].is_trait.then_some(Member::Module(node))
            }
            _ if is_plain_layer(&step.expr) => {
                self.tree.member(self.graph, &step.expr.args[0].head)
            }
            _ => None,
        };
        let start = body.steps.iter().position(|step| callee(step) == Some(items[0].1))?;
        let run = body.steps.get(start..start + items.len())?;
        let mut uses = HashMap::<_, usize>::new();
        for part in body.steps.iter().flat_map(|step| step.expr.walk()) {
            if let Some(member) = self.tree.member(self.graph, &part.head) {
                *uses.entry(member).or_default() += 1;
            }
        }
        let is_next = |(step, (_, member, _)): (&Step, &Item)| {
            callee(step) == Some(*member)
                && uses[member] == 1
                && !self.tree.reached.contains(member)
        };
        let reads = body.reads();
        let feeds = |pair: &[Step]| {
            let output = pair[0].outputs[0];
            pair[1].expr.args.last().and_then(Expr::variable) == Some(output) && reads[&output] == 1
        };
        let fits = run.iter().zip(items).all(is_next) && run.windows(2).all(feeds);
        (fits && items[items.len() - 1].0 < MAX_SEQUENTIAL).then_some((0, start))
    }

    /// What follows `self.` in `node` to name `member`.
    pub fn place(&self, node: usize, member: Member) -> Option<String> {
        let route = self.tree.route(node, member).into_iter().rev();
        let names =
            route.map(|(owner, member)| Some(&self.interfaces[owner].places.get(&member)?[..]));
        Some(names.collect::<Option<Vec<_>>>()?.join("."))
    }

    fn name_members(&self, node: usize, expr: &mut Expr) {
        let place = |member| format!("self.{}", self.place(node, member).expect("it has a field"));
        expr.walk_mut(&mut |part| {
            if is_plain_layer(part) {
                let layer = self.tree.member(self.graph, &part.args.remove(0).head);
                part.head = Head::Source(forward(place(layer.expect("it is a layer"))));
            }
            let Some(member) = self.tree.member(self.graph, &part.head) else { return };
            part.head = Head::Source(match (&part.head, member) {
                (Head::Source(Source::Scope(scope)), Member::Module(callee)) => {
                    let method = self.interfaces[callee].methods[scope].clone();
                    Source::Method(Method { receiver: place(member), ..method })
                }
                _ => Source::Name(place(member), Type::Tensor),
            });
        });
    }
}

/// A numbered member.
type Item = (usize, Member, Made);

fn is_plain_layer(expr: &Expr) -> bool {
    expr.parameter(0).is_some_and(|(_, kind)| kind == Kind::Layer)
}

fn forward(receiver: String) -> Source {
    Source::Method(Method {
        receiver,
        name: method_name(0),
        kinds: vec![Kind::Tensor],
        is_trait: true,
    })
}

pub fn method_name(number: usize) -> String {
    if number == 0 { "forward".into() } else { format!("forward_{}", number + 1) }
}

/// Whether it maps one tensor to another.
pub(super) fn is_forward(graph: &Graph, body: &Body) -> bool {
    let is_one = |all: &[usize]| matches!(all, [one] if graph.variables[*one].kind == Type::Tensor);
    is_one(&body.params) && is_one(&body.results)
}

fn sequential(items: &[Item]) -> Rule<Made> {
    let mut layers = Vec::new();
    for (position, _, made) in items {
        layers.resize(*position, call!(Op::default(), () Identity));
        layers.push(made.constructor.clone());
    }
    let constructor = Source::Sequential.with(layers);
    Ok(Made { type_name: "Sequential".into(), is_buffer: false, constructor })
}

fn list(items: &[Item]) -> Made {
    let first = &items[0].2;
    let constructor = match items.iter().all(|item| item.2 == *first) {
        true => Source::Repeat.with(vec![items.len().into(), first.constructor.clone()]),
        false => Source::Vec.with(items.iter().map(|item| item.2.constructor.clone()).collect()),
    };
    Made { type_name: format!("Vec<{}>", first.type_name), is_buffer: first.is_buffer, constructor }
}

/// Makes a fold of each run of steps that passes one tensor through all of `list`.
fn roll(body: &mut Body, list: &str, len: usize) {
    let (reads, mut start) = (body.reads(), 0);
    while let Some(run) = body.steps.get(start..start + len) {
        if let Some(fold) = folded(run, list, &reads) {
            body.steps.splice(start..start + len, [fold]);
        }
        start += 1;
    }
}

fn folded(run: &[Step], list: &str, reads: &HashMap<usize, usize>) -> Option<Step> {
    let Head::Source(Source::Method(method)) = &run[0].expr.head else { return None };
    let is_item = |(at, step): (usize, &Step)| {
        let expected = Method { receiver: format!("{list}[{at}]"), ..method.clone() };
        step.outputs.len() == 1 && step.expr.head == Head::Source(Source::Method(expected))
    };
    if !run.iter().enumerate().all(is_item) {
        return None;
    }
    let carries = |&carried: &usize| {
        method.kinds[carried] == Kind::Tensor
            && run.windows(2).all(|pair| {
                let mut expected = pair[0].expr.args.clone();
                expected[carried] = Head::Variable(pair[0].outputs[0]).into();
                pair[1].expr.args == expected && reads[&pair[0].outputs[0]] == 1
            })
    };
    let carried = (0..method.kinds.len()).find(carries)?;
    let method = Method { receiver: list.into(), ..method.clone() };
    let expr = Source::Fold { method, carried }.with(run[0].expr.args.clone());
    Some(Step { outputs: run[run.len() - 1].outputs.clone(), expr })
}

impl Body {
    /// How often each variable is read, or returned.
    pub(super) fn reads(&self) -> HashMap<usize, usize> {
        let mut reads = HashMap::new();
        let read = self.steps.iter().flat_map(|step| step.expr.variables());
        read.chain(self.results.iter().copied()).for_each(|at| *reads.entry(at).or_default() += 1);
        reads
    }
}
