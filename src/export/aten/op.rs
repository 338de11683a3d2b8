//! One node's arguments, as the entries of the table read them.

use super::Rule;
use crate::DType;
use crate::export::arithmetic::Operator;
use crate::export::expr::{Expr, Head, Kind};
use crate::export::graph::{Graph, Meta, Size, Statement};
use crate::tensor::Number;

#[derive(Default)]
pub struct Op<'a> {
    pub name: &'a str,
    pub overload: &'a str,
    pub args: Vec<Arg<'a>>,
    pub results: Vec<Meta>,
    /// What has been translated, with the statement that makes each variable.
    pub graph: Option<(&'a Graph, &'a [Option<usize>])>,
}

pub struct Arg<'a> {
    pub name: &'a str,
    pub value: Expr,
    pub meta: Option<Meta>,
}

fn unfit(name: &str) -> String {
    format!("with such an argument `{name}`")
}

impl Op<'_> {
    /// `x` is the first argument, whatever its name.
    fn find(&self, name: &str) -> Option<&Arg<'_>> {
        let arg = self.args.iter().find(|arg| name == "x" || arg.name == name);
        arg.filter(|arg| !arg.value.is_none())
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn arg(&self, name: &str) -> Rule {
        Ok(self.find(name).ok_or_else(|| format!("without `{name}`"))?.value.clone())
    }

    pub fn arg_or(&self, name: &str, default: impl Into<Expr>) -> Expr {
        self.find(name).map_or_else(|| default.into(), |arg| arg.value.clone())
    }

    /// The argument at `position`, for ops whose overloads name it differently.
    pub fn nth(&self, position: usize) -> Rule {
        Ok(self.args.get(position).ok_or("with too few arguments")?.value.clone())
    }

    pub fn list(&self, name: &str) -> Rule<Vec<Expr>> {
        let list = self.arg(name)?;
        if list.head == Head::List { Ok(list.args) } else { Ok(vec![list]) }
    }

    /// Sizes for the spatial dimensions, as one number if they are all the same.
    pub fn spatial(&self, name: &str) -> Expr {
        spatial(self.list(name).unwrap_or_default())
    }

    pub fn int(&self, name: &str, default: i64) -> Rule<i64> {
        self.arg_or(name, default).int().ok_or_else(|| unfit(name))
    }

    /// Whether an argument that defaults to `default` has that value.
    pub fn is_default(&self, name: &str, default: f64) -> bool {
        self.arg_or(name, default).number().is_some_and(|number| number.to_f64() == default)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.arg_or(name, false) == true.into()
    }

    pub fn text<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        match self.find(name).map(|arg| &arg.value.head) {
            Some(Head::Text(text)) => text,
            _ => default,
        }
    }

    pub fn meta(&self, name: &str) -> Rule<&Meta> {
        self.find(name).and_then(|arg| arg.meta.as_ref()).ok_or_else(|| unfit(name))
    }

    pub fn rank(&self) -> Rule<usize> {
        Ok(self.meta("x")?.sizes.len())
    }

    pub fn result(&self) -> Rule<&Meta> {
        self.results.first().ok_or_else(|| "without a result".into())
    }

    /// A dimension of the first argument, counted from its start.
    pub fn dim(&self, name: &str, default: i64) -> Rule<usize> {
        let rank = self.rank()?.max(1) as i64;
        let dim = Some(self.int(name, default)?).filter(|dim| (-rank..rank).contains(dim));
        Ok(dim.ok_or_else(|| unfit(name))?.rem_euclid(rank) as usize)
    }

    /// A size of an argument, as a number if it is fixed.
    pub fn size(&self, name: &str, dim: usize) -> Rule {
        Ok(match *self.meta(name)?.sizes.get(dim).ok_or_else(|| unfit(name))? {
            Size::Fixed(size) => size.into(),
            Size::Dynamic(formula) => {
                Expr { formula: Some(formula), ..Expr::new(Head::Size(dim), vec![self.arg(name)?]) }
            }
        })
    }

    /// The expression that made `value`, if that is a variable, and otherwise `value`.
    pub fn definition<'a>(&'a self, value: &'a Expr) -> &'a Expr {
        self.statement(value).map_or(value, |statement| &statement.expr)
    }

    /// The expression that made `value`, if this call of the op's module did.
    pub fn own_definition(&self, value: &Expr) -> Option<&Expr> {
        let scope = self.graph?.0.scopes.current();
        self.statement(value).filter(|made| made.scope == scope).map(|made| &made.expr)
    }

    fn statement(&self, value: &Expr) -> Option<&Statement> {
        let (graph, definitions) = self.graph?;
        Some(&graph.statements[definitions[value.variable()?]?])
    }

    /// The number that a tensor of rank 0 is known to hold.
    pub fn as_scalar(&self, value: &Expr) -> Option<Expr> {
        let made = self.definition(value);
        match (made.method()?, &made.args[..]) {
            ("full", [_, shape, value]) if *shape == Vec::new().into() => Some(value.clone()),
            ("zeros", [_, shape]) if *shape == Vec::new().into() => Some(0.0.into()),
            _ => None,
        }
    }

    /// The first argument, in the type that the op's `dtype` asks for.
    pub fn converted(&self) -> Rule {
        let (x, from, to) = (self.arg("x")?, self.meta("x")?.dtype, self.result()?.dtype);
        let is_computed_so = from.is_floating_point() && to.is_floating_point();
        if self.has("dtype") && !is_computed_so { self.cast(x, from, to) } else { Ok(x) }
    }

    pub fn cast(&self, x: Expr, from: DType, to: DType) -> Rule {
        Ok(if from == to {
            x
        } else {
            call!(self, (x: Tensor => x, dtype: DType => to) x.to(dtype))
        })
    }

    /// `x` times an argument that defaults to 1.
    pub fn scaled(&self, x: Expr, factor: &str) -> Rule {
        Ok(match (self.is_default(factor, 1.0), x.number()) {
            (true, _) => x,
            (_, Some(_)) => arithmetic(Operator::Mul, x, self.arg(factor)?),
            _ => call!(self, (x: Tensor => x, factor: Operand => self.arg(factor)?) x * factor),
        })
    }

    /// The value of one parameter of `call!`.
    pub fn bind(
        &self,
        (name, kind): (&str, Kind),
        default: Option<Expr>,
        given: Option<Expr>,
    ) -> Rule {
        let found = given.or_else(|| self.find(name).map(|arg| arg.value.clone()));
        let mut value = match (found.filter(|value| !value.is_none()), &default, kind) {
            (Some(value), ..) => value,
            (None, Some(default), _) => default.clone(),
            (None, None, Kind::Optional) => Expr::NONE,
            (None, None, Kind::Context) => Head::Context.into(),
            (None, None, _) => return Err(format!("without `{name}`")),
        };
        match (kind, value.number()) {
            (Kind::Float | Kind::Double, Some(number)) => value = number.to_f64().into(),
            (Kind::Operand, None) => value = self.as_scalar(&value).unwrap_or(value),
            (Kind::Tensor, Some(number)) => {
                value = call!(self, (ctx: Context, value: Scalar => number) ctx.full((), value));
            }
            _ => {}
        }
        value.is_default = value.args.is_empty() && default.is_some_and(|x| x.head == value.head);
        Ok(value)
    }
}

pub fn spatial(sizes: Vec<Expr>) -> Expr {
    match sizes.first() {
        None => Expr::NONE,
        Some(first) if sizes.iter().all(|size| size == first) => first.clone(),
        Some(_) => sizes.into(),
    }
}

/// Arithmetic on numbers, done at once if they are known.
pub fn arithmetic(operator: Operator, a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
    let (a, b) = (a.into(), b.into());
    match (a.number(), b.number(), operator) {
        (Some(a), Some(b), _) if operator.apply(&[a, b]).is_some() => {
            operator.apply(&[a, b]).map_or(Expr::NONE, Expr::from)
        }
        (Some(Number::Int(0)), _, Operator::Add) | (Some(Number::Int(1)), _, Operator::Mul) => b,
        _ => Expr::new(Head::Arithmetic(operator), vec![a, b]),
    }
}

pub fn product(factors: Vec<Expr>) -> Expr {
    factors.into_iter().fold(1.into(), |product, factor| arithmetic(Operator::Mul, product, factor))
}
