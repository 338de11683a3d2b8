//! Expressions on the public API, which can be evaluated and also printed as Rust.

use std::fmt;

use super::arithmetic::Operator;
use super::value::Value;
use crate::DType;
use crate::tensor::Number;

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub head: Head,
    pub args: Vec<Expr>,
    /// It is what a builder has anyway, so that a port need not set it.
    pub is_default: bool,
    /// The [`Size::Dynamic`](super::graph::Size) that a number is equal to.
    pub formula: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Head {
    None,
    Number(Number),
    DType(DType),
    Text(String),
    List,
    /// Its arguments are the start, the end and the step, each of which may be `None`.
    Range,
    Ellipsis,
    Context,
    Variable(usize),
    Weight(usize),
    Layer(usize),
    /// The size of its argument in this dimension.
    Size(usize),
    Arithmetic(Operator),
    Call(&'static Form),
    /// What cannot be computed, and why. It is an error only if an output depends on it.
    Unsupported(String),
    /// What only ports have.
    Source(super::port::Source),
}

/// One way to call the library: the Rust text, and the same text compiled.
pub struct Form {
    pub text: &'static str,
    pub params: &'static [(&'static str, Kind)],
    /// Gives `None` if a value is not of its parameter's kind.
    pub run: fn(&[Value]) -> Option<Value<'static>>,
}

/// What a parameter of a [`Form`] takes. [`kinds`](super::value::kinds) has the Rust type of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Tensor,
    Tensors,
    Owned,
    Optional,
    Operand,
    Scalar,
    Int,
    Count,
    Float,
    Double,
    Doubles,
    Bool,
    Shape,
    Index,
    DType,
    Text,
    Context,
    Layer,
    Lstm,
    Gru,
    /// An `i64` and a module, which only the functions of a port take.
    Long,
    Module,
}

/// The type of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Type {
    Bool,
    Usize,
    I64,
    F32,
    F64,
    Tensor,
    Context,
}

/// Makes an [`Expr`] that calls `$body`, whose text is what a port prints.
///
/// Each parameter is the argument of `$op` with that name, where `x` is the first. `= value` is a
/// default for one that is absent, and `=> value` is given in the argument's place.
macro_rules! call {
    ($op:expr, ($($name:ident: $kind:ident $(= $default:expr)? $(=> $given:expr)?),* $(,)?)
        $body:expr
    ) => {{
        use $crate::export::expr::{Expr, Form, Head};
        use $crate::export::value::Value;
        static FORM: Form = Form {
            text: stringify!($body),
            params: &[$((stringify!($name), $crate::export::expr::Kind::$kind)),*],
            run: |values| {
                let [$($name),*] = values else { return None };
                $(let $name = $crate::export::value::kinds::$kind($name)?;)*
                Some(Value::from($body))
            },
        };
        Expr::new(Head::Call(&FORM), vec![$($op.bind(
            (stringify!($name), $crate::export::expr::Kind::$kind),
            None$(.or(Some(Expr::from($default))))?,
            None$(.or(Some(Expr::from($given))))?,
        )?),*])
    }};
}

impl Expr {
    pub const NONE: Self = Self::new(Head::None, Vec::new());

    pub const fn new(head: Head, args: Vec<Self>) -> Self {
        Self { head, args, is_default: false, formula: None }
    }

    pub fn range(start: impl Into<Self>, end: impl Into<Self>, step: impl Into<Self>) -> Self {
        Self::new(Head::Range, vec![start.into(), end.into(), step.into()])
    }

    pub fn is_none(&self) -> bool {
        self.head == Head::None
    }

    pub fn number(&self) -> Option<Number> {
        if let Head::Number(number) = self.head { Some(number) } else { None }
    }

    pub fn int(&self) -> Option<i64> {
        if let Head::Number(Number::Int(int)) = self.head { Some(int) } else { None }
    }

    pub fn variable(&self) -> Option<usize> {
        if let Head::Variable(variable) = self.head { Some(variable) } else { None }
    }

    /// The first method that a call names, such as `transpose`.
    pub fn method(&self) -> Option<&'static str> {
        let Head::Call(form) = self.head else { return None };
        Some(form.text.split_once('.')?.1.split(['(', ':']).next()?.trim())
    }

    /// It and all that is in it, from left to right.
    pub fn walk(&self) -> impl Iterator<Item = &Self> {
        let mut stack = vec![self];
        std::iter::from_fn(move || stack.pop().inspect(|expr| stack.extend(expr.args.iter().rev())))
    }

    /// As [`walk`](Self::walk). What `change` puts in an expression's place is walked too.
    pub fn walk_mut(&mut self, change: &mut impl FnMut(&mut Self)) {
        change(self);
        self.args.iter_mut().for_each(|arg| arg.walk_mut(change));
    }

    pub fn variables(&self) -> impl Iterator<Item = usize> {
        self.walk().filter_map(Self::variable)
    }
}

macro_rules! conversions {
    ($($type:ty => |$value:ident| $expr:expr;)*) => {$(
        impl From<$type> for Expr {
            fn from($value: $type) -> Self {
                $expr
            }
        }
    )*};
}

conversions! {
    Head => |head| Self::new(head, Vec::new());
    &Expr => |expr| expr.clone();
    Vec<Expr> => |items| Self::new(Head::List, items);
    DType => |dtype| Head::DType(dtype).into();
    Number => |number| Head::Number(number).into();
    bool => |value| Number::Bool(value).into();
    i64 => |value| Number::Int(value).into();
    i32 => |value| i64::from(value).into();
    usize => |value| (value as i64).into();
    f64 => |value| Number::Float(value).into();
}

impl PartialEq for Form {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.params == other.params
    }
}

impl fmt::Debug for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text)
    }
}
