//! A Python call: an op's name and its arguments.

use std::cell::Cell;
use std::fmt;

use ggml_torch::{Context, Tensor};
use serde_json::Value;

use crate::compare::Values;

/// Why a call has no result.
pub enum Stop {
    /// The library panicked or returned an error.
    Refused(String),
    /// It uses an argument that `docs/from-pytorch.md` lists as unsupported.
    Unsupported(&'static str),
    /// This program does not know the op or an argument. That is a failure, never a refusal.
    Unknown(String),
}

impl From<ggml_torch::Error> for Stop {
    fn from(error: ggml_torch::Error) -> Self {
        Self::Refused(error.to_string())
    }
}

#[derive(Clone)]
pub enum Arg {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Slice([Option<i64>; 3]),
    List(Vec<Arg>),
    Tensor(Tensor),
}

impl Arg {
    pub fn parse(ctx: &Context, value: &Value) -> Result<Self, String> {
        Ok(match value {
            Value::Null => Self::None,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Number(number) => match number.as_i64() {
                Some(int) => Self::Int(int),
                None => Self::Float(number.as_f64().ok_or("a number is out of range")?),
            },
            // "nan", "inf" and "-inf" are numbers.
            Value::String(text) => text.parse().map_or(Self::Text(text.clone()), Self::Float),
            Value::Array(items) => Self::List(
                items.iter().map(|item| Self::parse(ctx, item)).collect::<Result<_, _>>()?,
            ),
            Value::Object(fields) if fields.contains_key("slice") => {
                Self::Slice([0, 1, 2].map(|part| value["slice"][part].as_i64()))
            }
            Value::Object(_) => Self::Tensor(Values::parse(value)?.tensor(ctx)?),
        })
    }

    fn map_tensors(&self, change: &mut impl FnMut(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Tensor(tensor) => Self::Tensor(change(tensor)),
            Self::List(items) => {
                Self::List(items.iter().map(|item| item.map_tensors(change)).collect())
            }
            other => other.clone(),
        }
    }
}

pub struct Call {
    pub context: Context,
    pub op: String,
    /// The positional arguments, then the named ones.
    args: Vec<(Option<String>, Arg)>,
    /// Which of them have been read, so that none is ignored by mistake.
    read: Vec<Cell<bool>>,
}

/// The position of an argument that can be given only by name.
pub const NAMED: usize = usize::MAX;

impl Call {
    pub fn new(context: &Context, op: &str, args: Vec<(Option<String>, Arg)>) -> Self {
        let read = vec![Cell::new(false); args.len()];
        Self { context: context.clone(), op: op.to_owned(), args, read }
    }

    /// The same call with each tensor replaced. They are visited depth first.
    pub fn map_tensors(&self, mut change: impl FnMut(&Tensor) -> Tensor) -> Self {
        let args = self.args.iter().map(|(name, arg)| (name.clone(), arg.map_tensors(&mut change)));
        Self::new(&self.context, &self.op, args.collect())
    }

    /// The argument at `position` or under `name`, unless it is absent or `None`.
    pub fn optional<T: FromArg>(&self, position: usize, name: &str) -> Result<Option<T>, Stop> {
        let is_it =
            |at: &usize| self.args[*at].0.as_ref().map_or(*at == position, |own| own == name);
        let Some(at) = (0..self.args.len()).find(is_it) else {
            return Ok(None);
        };
        self.read[at].set(true);
        match &self.args[at].1 {
            Arg::None => Ok(None),
            arg => T::from_arg(arg, &self.context)
                .map(Some)
                .ok_or_else(|| Stop::Unknown(format!("cannot read `{name}` from {arg}"))),
        }
    }

    pub fn get<T: FromArg>(&self, position: usize, name: &str) -> Result<T, Stop> {
        self.optional(position, name)?.ok_or_else(|| Stop::Unknown(format!("`{name}` is missing")))
    }

    pub fn get_or<T: FromArg>(&self, position: usize, name: &str, default: T) -> Result<T, Stop> {
        Ok(self.optional(position, name)?.unwrap_or(default))
    }

    pub fn tensor(&self, position: usize, name: &str) -> Result<Tensor, Stop> {
        self.get(position, name)
    }

    pub fn int(&self, position: usize, name: &str) -> Result<i64, Stop> {
        self.get(position, name)
    }

    pub fn ints(&self, position: usize, name: &str) -> Result<Vec<i64>, Stop> {
        self.get(position, name)
    }

    /// An argument that is a `usize` in Rust, where the compiler refuses a negative one.
    pub fn count(&self, position: usize, name: &str, default: i64) -> Result<usize, Stop> {
        usize::try_from(self.get_or(position, name, default)?)
            .map_err(|_| Stop::Refused(format!("`{name}` is negative")))
    }

    /// Fails if the op left an argument unread.
    pub fn check_all_read(&self) -> Result<(), Stop> {
        match self.read.iter().position(|read| !read.get()) {
            Some(at) => Err(Stop::Unknown(format!("argument {at} is unknown"))),
            None => Ok(()),
        }
    }
}

pub trait FromArg: Sized {
    fn from_arg(arg: &Arg, ctx: &Context) -> Option<Self>;
}

macro_rules! from_arg {
    ($ctx:ident; $($type:ty { $($pattern:pat => $value:expr),* })*) => {$(
        impl FromArg for $type {
            #[allow(unused_variables, unreachable_patterns)]
            fn from_arg(arg: &Arg, $ctx: &Context) -> Option<Self> {
                match arg {
                    $($pattern => Some($value),)*
                    _ => None,
                }
            }
        }
    )*};
}

from_arg! {
    ctx;
    Arg { any => any.clone() }
    bool { &Arg::Bool(flag) => flag }
    i64 { &Arg::Int(int) => int, Arg::Tensor(one) => (one.dim() == 0).then(|| one.item().ok())?? }
    f64 { &Arg::Float(float) => float, &Arg::Int(int) => int as f64, &Arg::Bool(flag) => flag.into() }
    String { Arg::Text(text) => text.clone() }
    Tensor {
        Arg::Tensor(tensor) => tensor.clone(),
        &Arg::Bool(flag) => ctx.full((), flag),
        &Arg::Int(int) => ctx.full((), int),
        &Arg::Float(float) => ctx.full((), float)
    }
}

/// A list, or one item by itself.
impl<T: FromArg> FromArg for Vec<T> {
    fn from_arg(arg: &Arg, ctx: &Context) -> Option<Self> {
        match arg {
            Arg::List(items) => items.iter().map(|item| T::from_arg(item, ctx)).collect(),
            one => Some(vec![T::from_arg(one, ctx)?]),
        }
    }
}

impl fmt::Display for Arg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => write!(f, "None"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(int) => write!(f, "{int}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Slice(parts) => write!(f, "slice{parts:?}"),
            Self::List(items) => {
                write!(f, "[{}]", Vec::from_iter(items.iter().map(Self::to_string)).join(", "))
            }
            Self::Tensor(tensor) => write!(f, "{}{:?}", tensor.dtype(), tensor.sizes()),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let args = self.args.iter().map(|(name, arg)| match name {
            Some(name) => format!("{}={arg}", name.escape_debug()),
            None => arg.to_string(),
        });
        write!(f, "{}({})", self.op.escape_debug(), Vec::from_iter(args).join(", "))
    }
}
