//! Python's arithmetic on sizes and other plain numbers.

use crate::tensor::Number;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Sub,
    Mul,
    TrueDiv,
    FloorDiv,
    Mod,
    Pow,
    Min,
    Max,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    And,
    Or,
    Not,
    Neg,
    Float,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
}

impl Operator {
    /// The operator of a node's target, a function in a guard or a class of SymPy.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.rsplit('.').next()?.trim_matches('_').to_lowercase();
        Some(match name.strip_prefix("sym_").unwrap_or(&name) {
            "add" => Self::Add,
            "sub" => Self::Sub,
            "mul" => Self::Mul,
            "truediv" => Self::TrueDiv,
            "floordiv" => Self::FloorDiv,
            "mod" | "pythonmod" => Self::Mod,
            "pow" => Self::Pow,
            "min" => Self::Min,
            "max" => Self::Max,
            "eq" => Self::Eq,
            "ne" => Self::Ne,
            "lt" => Self::Lt,
            "le" => Self::Le,
            "gt" => Self::Gt,
            "ge" => Self::Ge,
            "and" => Self::And,
            "or" => Self::Or,
            "not" => Self::Not,
            "neg" => Self::Neg,
            "float" => Self::Float,
            "sqrt" => Self::Sqrt,
            "floor" => Self::Floor,
            "ceil" => Self::Ceil,
            "trunc" | "int" => Self::Trunc,
            _ => return None,
        })
    }

    pub fn arity(self) -> usize {
        use Operator::*;
        if matches!(self, Not | Neg | Float | Sqrt | Floor | Ceil | Trunc) { 1 } else { 2 }
    }

    /// The result, unless Python would raise an error or an integer overflows.
    pub fn apply(self, numbers: &[Number]) -> Option<Number> {
        use Number::{Bool, Float, Int};
        Some(match (self, numbers) {
            (Self::Not, [a]) => Bool(a.to_f64() == 0.0),
            (Self::Neg, [Int(a)]) => Int(a.checked_neg()?),
            (Self::Neg, [a]) => Float(-a.to_f64()),
            (Self::Float, [a]) => Float(a.to_f64()),
            (Self::Sqrt, [a]) => Float(a.to_f64().sqrt()),
            (Self::Floor, [a]) => Int(a.to_f64().floor() as i64),
            (Self::Ceil, [a]) => Int(a.to_f64().ceil() as i64),
            (Self::Trunc, [a]) => Int(a.to_i64()),
            (Self::And, [Bool(a), Bool(b)]) => Bool(a & b),
            (Self::Or, [Bool(a), Bool(b)]) => Bool(a | b),
            (_, [a, b]) => match (self.compare(a.to_f64(), b.to_f64()), a, b) {
                (Some(holds), ..) => Bool(holds),
                (_, Float(_), _) | (_, _, Float(_)) => {
                    Float(self.on_floats(a.to_f64(), b.to_f64())?)
                }
                _ if self == Self::TrueDiv => Float(self.on_floats(a.to_f64(), b.to_f64())?),
                _ => Int(self.on_ints(a.to_i64(), b.to_i64())?),
            },
            _ => return None,
        })
    }

    pub fn compare(self, a: f64, b: f64) -> Option<bool> {
        Some(match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Gt => a > b,
            Self::Ge => a >= b,
            _ => return None,
        })
    }

    fn on_ints(self, a: i64, b: i64) -> Option<i64> {
        let quotient = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
        match self {
            Self::Add => a.checked_add(b),
            Self::Sub => a.checked_sub(b),
            Self::Mul => a.checked_mul(b),
            Self::FloorDiv => quotient(),
            Self::Mod => a.checked_sub(quotient()?.checked_mul(b)?),
            Self::Pow => a.checked_pow(b.try_into().ok()?),
            Self::Min => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
            _ => None,
        }
    }

    fn on_floats(self, a: f64, b: f64) -> Option<f64> {
        Some(match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::TrueDiv if b != 0.0 => a / b,
            Self::FloorDiv if b != 0.0 => (a / b).floor(),
            Self::Mod if b != 0.0 => a - (a / b).floor() * b,
            Self::Pow => a.powf(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            _ => return None,
        })
    }
}
