//! Evaluating expressions.

use super::expr::{Expr, Head};
use crate::nn::{Forward, GRU, LSTM, Module};
use crate::tensor::Number;
use crate::{Context, DType, Tensor};

/// A standard layer that a program holds.
#[derive(Module)]
pub enum Layer {
    Plain(Box<dyn Forward>),
    Lstm(Box<LSTM>),
    Gru(Box<GRU>),
}

pub enum Value<'a> {
    None,
    Tensor(Tensor),
    Number(Number),
    DType(DType),
    Text(&'a str),
    List(Vec<Self>),
    Range(Vec<Self>),
    Ellipsis,
    Context(&'a Context),
    Layer(&'a Layer),
    NewLayer(Layer),
}

/// Computes `expr`, with `leaf` for the context, variables, weights and layers.
///
/// It gives `None` for a division by zero, and for what only a damaged program has.
pub fn evaluate<'a>(
    expr: &'a Expr,
    leaf: &dyn Fn(&Head) -> Option<Value<'a>>,
) -> Option<Value<'a>> {
    let args: Vec<_> = expr.args.iter().map(|arg| evaluate(arg, leaf)).collect::<Option<_>>()?;
    Some(match &expr.head {
        Head::None => Value::None,
        Head::Number(number) => Value::Number(*number),
        Head::DType(dtype) => Value::DType(*dtype),
        Head::Text(text) => Value::Text(text),
        Head::List => Value::List(args),
        Head::Range => Value::Range(args),
        Head::Ellipsis => Value::Ellipsis,
        Head::Size(dim) => (*kinds::Tensor(args.first()?)?.sizes().get(*dim)? as i64).into(),
        Head::Arithmetic(operator) => {
            let numbers: Option<Vec<_>> = args.iter().map(kinds::Scalar).collect();
            Value::Number(operator.apply(&numbers?)?)
        }
        Head::Call(form) => (form.run)(&args)?,
        Head::Context | Head::Variable(_) | Head::Weight(_) | Head::Layer(_) => leaf(&expr.head)?,
        Head::Unsupported(_) | Head::Source(_) => return None,
    })
}

macro_rules! results {
    ($($type:ty => |$value:pat_param| $result:expr;)*) => {$(
        impl From<$type> for Value<'_> {
            fn from($value: $type) -> Self {
                $result
            }
        }
    )*};
}

results! {
    Tensor => |tensor| Self::Tensor(tensor);
    (Tensor, Tensor) => |(a, b)| Self::List(vec![a.into(), b.into()]);
    (Tensor, (Tensor, Tensor)) => |(a, (b, c))| Self::List(vec![a.into(), b.into(), c.into()]);
    bool => |value| Self::Number(Number::Bool(value));
    i64 => |value| Self::Number(Number::Int(value));
    f64 => |value| Self::Number(Number::Float(value));
    LSTM => |layer| Self::NewLayer(Layer::Lstm(Box::new(layer)));
    GRU => |layer| Self::NewLayer(Layer::Gru(Box::new(layer)));
}

impl<L: Forward> From<L> for Value<'_> {
    fn from(layer: L) -> Self {
        Self::NewLayer(Layer::Plain(Box::new(layer)))
    }
}

/// A value as each [`Kind`](super::expr::Kind) of parameter takes it.
#[allow(non_snake_case)]
pub mod kinds {
    use super::{Context, DType, Forward, GRU, LSTM, Layer, Number, Tensor, Value};
    use crate::Indexer;
    use crate::tensor::TensorOrNumber as Operand;

    fn each<'a, T>(list: &'a Value, item: fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
        let Value::List(items) = list else { return None };
        items.iter().map(item).collect()
    }

    pub fn Tensor<'a>(value: &'a Value) -> Option<&'a Tensor> {
        if let Value::Tensor(tensor) = value { Some(tensor) } else { None }
    }

    pub fn Tensors(value: &Value) -> Option<Vec<Tensor>> {
        each(value, |item| Tensor(item).cloned())
    }

    /// For a slice of the tensors themselves.
    pub use self::Tensors as Owned;

    pub fn Optional<'a>(value: &'a Value) -> Option<Option<&'a Tensor>> {
        if let Value::None = value { Some(None) } else { Tensor(value).map(Some) }
    }

    pub fn Operand(value: &Value) -> Option<Operand> {
        Scalar(value).map(Operand::Scalar).or_else(|| Tensor(value).cloned().map(Operand::Tensor))
    }

    pub fn Scalar(value: &Value) -> Option<Number> {
        if let Value::Number(number) = value { Some(*number) } else { None }
    }

    /// For `impl Int`.
    pub fn Int(value: &Value) -> Option<i64> {
        if let Number::Int(int) = Scalar(value)? { Some(int) } else { None }
    }

    pub fn Count(value: &Value) -> Option<usize> {
        Int(value)?.try_into().ok()
    }

    pub fn Float(value: &Value) -> Option<f32> {
        Some(Double(value)? as f32)
    }

    pub fn Double(value: &Value) -> Option<f64> {
        Some(Scalar(value)?.to_f64())
    }

    pub fn Doubles(value: &Value) -> Option<Vec<f64>> {
        each(value, Double)
    }

    pub fn Bool(value: &Value) -> Option<bool> {
        if let Number::Bool(flag) = Scalar(value)? { Some(flag) } else { None }
    }

    pub fn Shape(value: &Value) -> Option<Vec<i64>> {
        Int(value).map(|size| vec![size]).or_else(|| each(value, Int))
    }

    pub fn Index(value: &Value) -> Option<Vec<Indexer>> {
        each(value, |entry| match entry {
            Value::None => Some(Indexer::NEW_AXIS),
            Value::Ellipsis => Some(Indexer::ELLIPSIS),
            Value::Tensor(tensor) => Some(tensor.into()),
            Value::Range(parts) => {
                let part = |at: usize, absent| Int(&parts[at]).unwrap_or(absent);
                Some(Indexer::from(part(0, 0)..part(1, i64::MAX)).step(part(2, 1)))
            }
            _ => Int(entry).map(Indexer::from),
        })
    }

    pub fn DType(value: &Value) -> Option<DType> {
        if let Value::DType(dtype) = value { Some(*dtype) } else { None }
    }

    pub fn Text<'a>(value: &Value<'a>) -> Option<&'a str> {
        if let Value::Text(text) = value { Some(text) } else { None }
    }

    pub fn Context<'a>(value: &Value<'a>) -> Option<&'a Context> {
        if let Value::Context(context) = value { Some(context) } else { None }
    }

    pub fn Layer<'a>(value: &Value<'a>) -> Option<&'a dyn Forward> {
        if let Value::Layer(Layer::Plain(layer)) = value { Some(&**layer) } else { None }
    }

    pub fn Lstm<'a>(value: &Value<'a>) -> Option<&'a LSTM> {
        if let Value::Layer(Layer::Lstm(layer)) = value { Some(layer) } else { None }
    }

    pub fn Gru<'a>(value: &Value<'a>) -> Option<&'a GRU> {
        if let Value::Layer(Layer::Gru(layer)) = value { Some(layer) } else { None }
    }
}
