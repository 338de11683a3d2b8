//! Writes a program as Rust source, with a struct for each of PyTorch's classes.
//!
//! The statements are gathered into the `calls` of modules. Each module of the `tree` gets its
//! `fields`, and those that are alike but for numbers become one of the `structs`.

mod body;
mod calls;
mod fields;
mod file;
mod names;
mod numbers;
mod print;
mod project;
mod structs;
mod tree;
mod wrap;

pub use self::project::port;
use super::expr::{Expr, Head, Kind, Type};

/// The expressions that only source text has.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A field, or a parameter of a constructor.
    Name(String, Type),
    /// The call of a scope, until its module has a field.
    Scope(usize),
    Method(Method),
    /// That method of each item of a list, whose result is the next one's argument `carried`.
    Fold {
        method: Method,
        carried: usize,
    },
    /// A constructor with its parameters, which a unit struct does not have.
    New {
        name: String,
        params: Option<Vec<(String, Kind)>>,
    },
    Vec,
    /// A `Vec` of as many as the first argument says of the second.
    Repeat,
    Sequential,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Method {
    receiver: String,
    name: String,
    kinds: Vec<Kind>,
    /// Whether it is that of the trait `Forward`.
    is_trait: bool,
}

impl Source {
    fn with(self, args: Vec<Expr>) -> Expr {
        Expr::new(Head::Source(self), args)
    }
}

/// `let (outputs) = expr;`
#[derive(Clone, PartialEq)]
struct Step {
    outputs: Vec<usize>,
    expr: Expr,
}

/// A method's parameters, statements and results.
#[derive(Clone, Default, PartialEq)]
struct Body {
    params: Vec<usize>,
    steps: Vec<Step>,
    results: Vec<usize>,
}

impl Type {
    fn kind(self) -> Kind {
        match self {
            Self::Bool => Kind::Bool,
            Self::Usize => Kind::Count,
            Self::I64 => Kind::Long,
            Self::F32 => Kind::Float,
            Self::F64 => Kind::Double,
            Self::Tensor => Kind::Tensor,
            Self::Context => Kind::Context,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::Usize => "usize",
            Self::I64 => "i64",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Tensor => "Tensor",
            Self::Context => "Context",
        }
    }
}

impl Expr {
    /// The name and the kind of the parameter that takes the argument `at`, if this is a call.
    fn parameter(&self, at: usize) -> Option<(&str, Kind)> {
        match &self.head {
            Head::Call(form) => form.params.get(at).copied(),
            Head::Source(Source::Method(method) | Source::Fold { method, .. }) => {
                Some(("n", *method.kinds.get(at)?))
            }
            Head::Source(Source::New { params: Some(params), .. }) => {
                params.get(at).map(|(name, kind)| (&name[..], *kind))
            }
            Head::Source(Source::Repeat) if at == 0 => Some(("count", Kind::Count)),
            _ => None,
        }
    }
}
