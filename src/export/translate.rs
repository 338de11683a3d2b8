//! From PyTorch's nodes to statements.

use std::collections::HashMap;
use std::path::Path;

use super::aliases::{Cells, View};
use super::archive::{Archive, encoding};
use super::arithmetic::Operator;
use super::aten::{self, Arg, Op};
use super::expr::{Expr, Head, Type};
use super::graph::{AsLayer, Graph, Meta, Role, Size, Statement, Variable, Weight};
use super::inputs::{Inputs, argument_names, result_names};
use super::schema::{self, Argument, ExportedProgram, InputSpec, Node, OutputSpec, SymInt};
use super::scopes::relative;
use crate::{Context, DType, Error, Result};

const MAX_STATEMENTS: usize = 1 << 20;
const MAX_RANK: usize = 16;
/// Arithmetic on sizes is written where it is used, unless it has more terms than this.
const MAX_TERMS: usize = 24;

/// Reads a `.pt2` file. Every statement of the result can be computed.
pub fn read(ctx: &Context, path: &Path) -> Result<Graph> {
    let mut archive = Archive::open(path)?;
    let program = archive.program()?;
    let damaged = |why: String| Error::format(path, why);
    let mut translator = Translator::default();
    let mut frame = Frame { graph: &program.graph_module.graph, names: HashMap::new() };

    translator.take_inputs(&program, &mut frame).map_err(damaged)?;
    for spec in &program.graph_module.signature.input_specs {
        let (name, key, role) = match spec {
            InputSpec::Parameter { arg, parameter_name } => (arg, parameter_name, Role::Parameter),
            InputSpec::Buffer { arg, buffer_name, persistent } => {
                (arg, buffer_name, if *persistent { Role::Buffer } else { Role::Constant })
            }
            InputSpec::TensorConstant { arg, tensor_constant_name } => {
                (arg, tensor_constant_name, Role::Constant)
            }
            _ => continue,
        };
        let (tie, tensor) = archive.tensor(ctx, key)?;
        let meta = translator.meta(&frame, &name.name).map_err(damaged)?;
        let sizes = tensor.sizes().iter().map(|&size| Size::Fixed(size as i64));
        if !sizes.eq(meta.sizes.iter().copied()) || tensor.dtype() != meta.dtype {
            return Err(damaged(format!("{key:?} is not the tensor that the program takes")));
        }
        let value = translator.take_weight(Weight { key: key.clone(), role, tensor, tie })?;
        frame.names.insert(&name.name, Named::Tensor(translator.cells.add(value, meta, None)));
    }
    let mut keys = std::collections::HashSet::new();
    if let Some(weight) = translator.graph.weights.iter().find(|x| !keys.insert(&x.key)) {
        return Err(damaged(format!("two weights have the key {:?}", weight.key)));
    }
    translator.nodes(&mut frame).map_err(damaged)?;
    translator.take_outputs(&program, &frame).map_err(damaged)?;

    let mut graph = translator.graph;
    graph.prune(true);
    graph.check_support()?;
    graph.adopt_layers();
    graph.prune(true);
    Ok(graph)
}

/// For `map_err`: sizes that do not fit are the fault of the file.
pub fn damaged_in(path: &Path) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Panicked(why) | Error::Shape(why) => Error::format(path, why),
        other => other,
    }
}

/// Why a program makes no sense.
type Checked<T> = Result<T, String>;

#[derive(Clone)]
enum Named {
    Tensor(usize),
    Number(Expr),
}

/// A graph or a subgraph, with the values of its names.
struct Frame<'a> {
    graph: &'a schema::Graph,
    names: HashMap<&'a str, Named>,
}

#[derive(Default)]
struct Translator<'a> {
    graph: Graph,
    cells: Cells,
    formulas: HashMap<&'a str, usize>,
    /// The weights of each tie.
    ties: HashMap<usize, Vec<usize>>,
    /// How many constants of each module have no name of their own.
    unnamed: HashMap<String, usize>,
    /// The statement that makes each variable.
    definitions: Vec<Option<usize>>,
    unsupported_types: usize,
}

/// The variables and statements of a graph, apart from the translator's other parts.
fn emit(
    (graph, definitions): (&mut Graph, &mut Vec<Option<usize>>),
    expr: Expr,
    variables: Vec<Variable>,
) -> Vec<Expr> {
    let outputs = Vec::from_iter(graph.variables.len()..graph.variables.len() + variables.len());
    graph.variables.extend(variables);
    definitions.resize(graph.variables.len(), Some(graph.statements.len()));
    let values = outputs.iter().map(|&output| Head::Variable(output).into()).collect();
    let scope = graph.scopes.current();
    graph.statements.push(Statement { outputs, expr, scope, as_layer: None });
    values
}

impl<'a> Translator<'a> {
    fn emit(&mut self, expr: Expr, variables: Vec<Variable>) -> Vec<Expr> {
        emit((&mut self.graph, &mut self.definitions), expr, variables)
    }

    /// Calls `work` with the cells, and a way to make statements.
    fn with_cells<T>(
        &mut self,
        work: impl FnOnce(&mut Cells, &mut super::aliases::Emit) -> T,
    ) -> T {
        work(&mut self.cells, &mut |expr, meta| {
            let variable = Variable::tensor(meta, expr.method().unwrap_or("x"));
            emit((&mut self.graph, &mut self.definitions), expr, vec![variable]).remove(0)
        })
    }

    fn size(&mut self, size: &'a SymInt) -> Size {
        let next = self.formulas.len();
        match size {
            SymInt::Fixed(size) => Size::Fixed(*size),
            SymInt::Formula { expr_str, .. } => {
                Size::Dynamic(*self.formulas.entry(expr_str).or_insert(next))
            }
        }
    }

    fn meta(&mut self, frame: &Frame<'a>, name: &str) -> Checked<Meta> {
        let meta = frame.graph.tensor_values.get(name);
        let meta = meta.ok_or_else(|| format!("the tensor {name:?} is not described"))?;
        if meta.sizes.len() > MAX_RANK {
            return Err(format!("{name:?} is past the limit of {MAX_RANK} dimensions"));
        }
        let encoding = encoding(meta.dtype);
        self.unsupported_types += usize::from(encoding.is_none());
        Ok(Meta {
            dtype: encoding.map_or(DType::F32, |encoding| encoding.dtype()),
            sizes: meta.sizes.iter().map(|size| self.size(size)).collect(),
            is_contiguous: meta.is_contiguous(),
        })
    }

    fn take_inputs(&mut self, program: &'a ExportedProgram, frame: &mut Frame<'a>) -> Checked<()> {
        let module = &program.graph_module;
        let is_argument = |spec: &&InputSpec| {
            matches!(spec, InputSpec::UserInput { .. } | InputSpec::ConstantInput(_))
        };
        let specs = Vec::from_iter(module.signature.input_specs.iter().filter(is_argument));
        let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
        let names = signature.and_then(argument_names).filter(|names| names.len() == specs.len());
        let mut inputs = Vec::new();
        for (position, spec) in specs.into_iter().enumerate() {
            let InputSpec::UserInput { arg } = spec else { continue };
            let tensor = match arg.chosen() {
                Argument::Tensor(tensor) => &tensor.name,
                Argument::Symbolic(name) => return Err(format!("the input {name:?} is no tensor")),
                _ => continue,
            };
            let name = names.as_ref().map_or(tensor, |names| &names[position]).clone();
            let meta = self.meta(frame, tensor)?;
            if self.unsupported_types > 0 {
                return Err(format!(
                    "the input {name:?} is complex, or of another unsupported type"
                ));
            }
            let value = Head::Variable(self.graph.variables.len()).into();
            let variable =
                Variable { name: Some(name.clone()), ..Variable::tensor(&meta, "input") };
            self.graph.variables.push(variable);
            self.definitions.push(None);
            inputs.push((name, meta.dtype, &frame.graph.tensor_values[tensor]));
            frame.names.insert(tensor, Named::Tensor(self.cells.add(value, meta, None)));
        }
        self.graph.inputs = Inputs::new(program, &inputs);
        Ok(())
    }

    fn take_weight(&mut self, mut weight: Weight) -> Result<Expr> {
        let (path, name) = weight.key.rsplit_once('.').unwrap_or(("", &weight.key));
        // PyTorch numbers these through the whole model, which would make equal blocks differ.
        if weight.role == Role::Constant && name.starts_with("lifted_tensor_") {
            if weight.tensor.dim() == 0 {
                return aten::constant(&weight.tensor);
            }
            let count = self.unnamed.entry(path.into()).or_default();
            weight.key = crate::nn::join(path, &format!("constant_{count}"));
            *count += 1;
        }
        let number = self.graph.weights.len();
        self.ties.entry(weight.tie).or_default().push(number);
        self.graph.weights.push(weight);
        Ok(Head::Weight(number).into())
    }

    fn take_outputs(&mut self, program: &ExportedProgram, frame: &Frame<'a>) -> Checked<()> {
        let module = &program.graph_module;
        let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
        let mut names = signature.and_then(result_names).unwrap_or_default().into_iter();
        let mut taken = std::collections::HashSet::new();
        self.graph.scopes.enter("");
        for spec in &module.signature.output_specs {
            let arg = match spec {
                OutputSpec::UserOutput { arg } => arg,
                OutputSpec::UserInputMutation(_) => continue,
                OutputSpec::BufferMutation(_) => {
                    return Err("the program changes its buffers. Export it after eval()".into());
                }
            };
            let (value, meta) = self.argument(frame, arg)?;
            let name = names.next().filter(|name| name.starts_with(char::is_alphabetic));
            let is_own = |&variable: &usize| self.definitions[variable].is_some() && meta.is_some();
            let output = match value.variable().filter(is_own).filter(|&at| taken.insert(at)) {
                Some(variable) => variable,
                None if value.is_none() => continue,
                None => {
                    let variable = match &meta {
                        Some(meta) => Variable::tensor(meta, "output"),
                        None => Variable::new(Type::Tensor, "output"),
                    };
                    self.emit(aten::as_output(value, meta.is_some())?, vec![variable]);
                    self.graph.variables.len() - 1
                }
            };
            self.graph.variables[output].name = name;
            self.graph.outputs.push(output);
        }
        if self.graph.outputs.is_empty() { Err("the program has no output".into()) } else { Ok(()) }
    }

    fn nodes(&mut self, frame: &mut Frame<'a>) -> Checked<()> {
        for node in &frame.graph.nodes {
            let target = node.target.strip_prefix("torch.ops.").unwrap_or(&node.target);
            let name = target.strip_prefix("aten.").and_then(|name| name.split('.').next());
            let result = node.outputs.first().map(Argument::chosen);
            match (name.unwrap_or(target), result) {
                (
                    "higher_order.wrap_with_set_grad_enabled" | "higher_order.wrap_with_autocast",
                    _,
                ) => {
                    self.inline(frame, node)?;
                }
                ("_assert_scalar", _) => {
                    let (holds, _) = self.argument(frame, first_argument(node)?)?;
                    self.emit(holds, Vec::new());
                }
                (name, _) if name.starts_with("_assert_") || name.starts_with("sym_constrain") => {}
                (name, Some(Argument::Symbolic(result))) if node.outputs.len() == 1 => {
                    let number = self.number(frame, node, name, result)?;
                    frame.names.insert(result, Named::Number(number));
                }
                (name, _) => self.tensors(frame, node, name)?,
            }
            if self.graph.statements.len() > MAX_STATEMENTS {
                return Err(format!("the program is past the limit of {MAX_STATEMENTS} ops"));
            }
        }
        Ok(())
    }

    /// The body of a `with` block, whose arguments follow it.
    fn inline(&mut self, frame: &mut Frame<'a>, node: &'a Node) -> Checked<()> {
        let mut args = node.inputs.iter().map(|input| &input.arg);
        let body = args.find_map(|arg| match arg {
            Argument::Graph { graph } => Some(&**graph),
            _ => None,
        });
        let graph = body.ok_or("a block has no body")?;
        let mut inner = Frame { graph, names: HashMap::new() };
        inner.rename(graph.inputs.iter(), frame, args)?;
        self.nodes(&mut inner)?;
        frame.rename(node.outputs.iter(), &inner, graph.outputs.iter())
    }

    fn argument(&mut self, frame: &Frame<'a>, arg: &Argument) -> Checked<(Expr, Option<Meta>)> {
        let list = |items: &mut dyn Iterator<Item = Checked<Expr>>| -> Checked<Expr> {
            Ok(items.collect::<Checked<Vec<_>>>()?.into())
        };
        let value = match arg {
            Argument::None(_) | Argument::Other(_) | Argument::Graph { .. } => Expr::NONE,
            Argument::Tensor(tensor) => return self.read(frame, &tensor.name),
            Argument::Symbolic(name) => return self.read(frame, name),
            Argument::Either(inner) => return self.argument(frame, inner),
            Argument::Tensors(all) => {
                list(&mut all.iter().map(|x| Ok(self.read(frame, &x.name)?.0)))?
            }
            Argument::List(all) => list(&mut all.iter().map(|x| Ok(self.argument(frame, x)?.0)))?,
            Argument::Ints(all) => list(&mut all.iter().map(|&int| Ok(int.into())))?,
            Argument::Floats(all) => list(&mut all.iter().map(|&x| Ok(f64::from(x).into())))?,
            Argument::Int(int) => (*int).into(),
            Argument::Float(float) => f64::from(*float).into(),
            Argument::Bool(flag) => (*flag).into(),
            Argument::Text(text) => Head::Text(text.clone()).into(),
            Argument::ScalarType(number) => {
                encoding(*number).map_or(Expr::NONE, |x| x.dtype().into())
            }
        };
        Ok((value, None))
    }

    fn read(&mut self, frame: &Frame<'a>, name: &str) -> Checked<(Expr, Option<Meta>)> {
        let cell = match frame.get(name)? {
            Named::Tensor(cell) => cell,
            Named::Number(number) => return Ok((number, None)),
        };
        let mut value = self.with_cells(|cells, emit| cells.read(cell, emit));
        // The graph knows tied weights by one key, but each module should use its own.
        if let Head::Weight(weight) = &mut value.head {
            let Graph { scopes, weights, .. } = &self.graph;
            let tied = &self.ties[&weights[*weight].tie];
            let own = scopes.chain(scopes.current()).find_map(|scope| {
                let is_inside =
                    |at: &usize| relative(&weights[*at].key, &scopes[scope].path).is_some();
                [*weight].into_iter().chain(tied.iter().copied().take(256)).find(is_inside)
            });
            *weight = own.unwrap_or(*weight);
        }
        Ok((value, Some(self.cells.meta(cell).clone())))
    }

    fn arguments(&mut self, frame: &Frame<'a>, node: &'a Node) -> Checked<Vec<Arg<'a>>> {
        let each = node.inputs.iter().map(|input| {
            let (value, meta) = self.argument(frame, &input.arg)?;
            Ok(Arg { name: &input.name, value, meta })
        });
        each.collect()
    }

    /// A node that gives a plain number.
    fn number(
        &mut self,
        frame: &Frame<'a>,
        node: &'a Node,
        name: &str,
        result: &str,
    ) -> Checked<Expr> {
        if matches!(name, "item" | "_local_scalar_dense") {
            self.graph.scopes.enter(&node.metadata.nn_module_stack);
        }
        let op = Op { name, args: self.arguments(frame, node)?, ..Op::default() };
        let size = frame.graph.sym_int_values.get(result).map(|size| self.size(size));
        let mut number = match (size, Operator::named(name)) {
            (Some(Size::Fixed(size)), _) => return Ok(size.into()),
            (_, Some(operator)) if op.args.len() == operator.arity() => {
                let args = op.args.iter().map(|arg| arg.value.clone()).collect();
                Expr::new(Head::Arithmetic(operator), args)
            }
            _ => aten::number(&op).unwrap_or_else(|why| unsupported(node, &why, &op)),
        };
        let is_evaluated = matches!(number.head, Head::Call(_) | Head::Unsupported(_));
        if is_evaluated || number.walk().nth(MAX_TERMS).is_some() {
            let is_bool = frame.graph.sym_bool_values.contains_key(result);
            let kind = if is_bool { Type::Bool } else { size.map_or(Type::F64, |_| Type::I64) };
            number = self.emit(number, vec![Variable::new(kind, "n")]).remove(0);
        }
        if let Some(Size::Dynamic(formula)) = size {
            number.formula = Some(formula);
        }
        Ok(number)
    }

    /// A node that gives tensors.
    fn tensors(&mut self, frame: &mut Frame<'a>, node: &'a Node, name: &str) -> Checked<()> {
        self.graph.scopes.enter(&node.metadata.nn_module_stack);
        let names = Vec::from_iter(node.outputs.iter().flat_map(names_in));
        let (args, before) = (self.arguments(frame, node)?, self.unsupported_types);
        let results =
            names.iter().map(|name| self.meta(frame, name)).collect::<Checked<Vec<_>>>()?;
        let (name, writes) = aten::without_mutation(name);
        let overload = node.target.rsplit('.').next().unwrap_or_default();
        let graph = Some((&self.graph, &self.definitions[..]));
        let op = Op { name, overload, args, results, graph };

        let expr = match self.unsupported_types > before {
            true => Err("with complex numbers or another unsupported type".into()),
            false => aten::translate(&op),
        };
        let as_layer = expr.as_ref().ok().and_then(|_| aten::as_layer(&op));
        let expr = expr.unwrap_or_else(|why| unsupported(node, &why, &op));
        let is_view = aten::is_view(&op);
        let (given, results) = (op.args.first().map(|arg| arg.value.clone()), op.results);
        let first = match node.inputs.first().map(|input| input.arg.chosen()) {
            Some(Argument::Tensor(tensor)) => Some(frame.get(&tensor.name)?),
            _ => None,
        };
        let first = if let Some(Named::Tensor(cell)) = first { Some(cell) } else { None };

        // A view is the same thing as its base.
        let base = given.as_ref().filter(|_| is_view || name == "to").and_then(|x| match x.head {
            Head::Variable(base) => Some(&self.graph.variables[base].origin[..]),
            Head::Weight(base) => self.graph.weights[base].key.rsplit('.').next(),
            _ => None,
        });
        let origin = base.filter(|base| *base != "input").unwrap_or(name).to_owned();
        let values = self.statements(&origin, expr, as_layer, &results);
        for ((result, meta), (value, call)) in names.into_iter().zip(results).zip(values) {
            let view = first.filter(|_| is_view).map(|base| {
                let is_whole = given.as_ref() == Some(&value) || name == "dropout";
                View { base, call: (!is_whole).then_some(call) }
            });
            let cell = match first {
                Some(target) if writes && !is_view => {
                    self.with_cells(|cells, emit| cells.write(target, value, emit));
                    target
                }
                _ => self.cells.add(value, meta, view),
            };
            frame.names.insert(result, Named::Tensor(cell));
        }
        Ok(())
    }

    /// Each result as a variable, or as the value that an op leaves unchanged, with its expression.
    fn statements(
        &mut self,
        origin: &str,
        expr: Expr,
        as_layer: Option<AsLayer>,
        results: &[Meta],
    ) -> Vec<(Expr, Expr)> {
        let variable = |meta| Variable::tensor(meta, origin);
        let before = self.graph.statements.len();
        let values = if expr.head == Head::List || results.len() == 1 {
            let mut each = if expr.head == Head::List { expr.args } else { vec![expr] };
            let unknown = || Head::Unsupported(format!("a further result of {origin:?}")).into();
            each.resize_with(results.len(), unknown);
            let value = |(expr, meta): (Expr, _)| match expr.head {
                Head::Variable(_) | Head::Weight(_) => (expr.clone(), expr),
                _ => (self.emit(expr.clone(), vec![variable(meta)]).remove(0), expr),
            };
            each.into_iter().zip(results).map(value).collect()
        } else if results.is_empty() {
            Vec::new()
        } else {
            let values = self.emit(expr, results.iter().map(variable).collect());
            values.into_iter().map(|value| (value, Expr::NONE)).collect()
        };
        if let Some(statement) = self.graph.statements.get_mut(before) {
            statement.as_layer = as_layer;
        }
        values
    }
}

/// It keeps the op's arguments, so that the ops before it are reported too.
fn unsupported(node: &Node, why: &str, op: &Op) -> Expr {
    let target = node.target.strip_prefix("torch.ops.").unwrap_or(&node.target);
    let what = format!("{} {why}", target.escape_debug()).trim_end().to_owned();
    Expr::new(Head::Unsupported(what), op.args.iter().map(|arg| arg.value.clone()).collect())
}

fn first_argument(node: &Node) -> Checked<&Argument> {
    Ok(&node.inputs.first().ok_or_else(|| format!("{:?} has no argument", node.target))?.arg)
}

fn names_in(arg: &Argument) -> Vec<&str> {
    match arg.chosen() {
        Argument::Tensor(tensor) => vec![&tensor.name],
        Argument::Tensors(tensors) => tensors.iter().map(|tensor| &tensor.name[..]).collect(),
        Argument::Symbolic(name) => vec![name],
        _ => Vec::new(),
    }
}

impl<'a> Frame<'a> {
    fn get(&self, name: &str) -> Checked<Named> {
        self.names.get(name).cloned().ok_or_else(|| format!("{name:?} is used but never computed"))
    }

    /// Gives each of `names` the value that its counterpart has in `other`.
    fn rename(
        &mut self,
        names: impl Iterator<Item = &'a Argument>,
        other: &Self,
        values: impl Iterator<Item = &'a Argument>,
    ) -> Checked<()> {
        for (name, value) in names.flat_map(names_in).zip(values.flat_map(names_in)) {
            self.names.insert(name, other.get(value)?);
        }
        Ok(())
    }
}
