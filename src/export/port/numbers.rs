//! Prints arithmetic on plain numbers. Sizes are `usize` until something could make them negative.

use super::Source;
use super::print::{Code, Precedence, Printer};
use crate::export::arithmetic::Operator;
use crate::export::expr::{Expr, Head, Type};
use crate::tensor::Number;

impl Printer<'_> {
    pub fn type_of(&self, expr: &Expr) -> Type {
        use Operator::*;
        match &expr.head {
            Head::Number(Number::Bool(_)) => Type::Bool,
            Head::Number(Number::Int(0..)) | Head::Size(_) => Type::Usize,
            Head::Number(Number::Int(_)) => Type::I64,
            Head::Number(Number::Float(_)) => Type::F64,
            Head::Variable(variable) => self.variables[*variable].kind,
            Head::Source(Source::Name(_, kind)) => *kind,
            Head::Arithmetic(Eq | Ne | Lt | Le | Gt | Ge | And | Or | Not) => Type::Bool,
            Head::Arithmetic(Floor | Ceil | Trunc) => Type::I64,
            Head::Arithmetic(operator) => self.operand_type(*operator, &expr.args),
            _ => Type::Tensor,
        }
    }

    fn operand_type(&self, operator: Operator, args: &[Expr]) -> Type {
        use Operator::*;
        let least = match operator {
            And | Or | Not => Type::Bool,
            Sub | Neg => Type::I64,
            TrueDiv | Float | Sqrt | Floor | Ceil | Trunc => Type::F64,
            _ => Type::Usize,
        };
        args.iter().map(|arg| self.type_of(arg)).fold(least, Type::max)
    }

    /// A number in whatever type it has.
    pub fn any_number(&self, expr: &Expr) -> Code {
        match expr.number() {
            Some(Number::Float(float))
                if f64::from(float as f32) == float && float.abs() > 1e38 =>
            {
                self.number(expr, Type::F32)
            }
            _ => self.number(expr, self.type_of(expr)),
        }
    }

    pub fn number(&self, expr: &Expr, wanted: Type) -> Code {
        let code = match &expr.head {
            Head::Number(number) => return literal(*number, wanted),
            Head::Size(dim) => Code::atom(format!("{}.size({dim})", self.receiver(&expr.args[0]))),
            Head::Arithmetic(operator) => self.arithmetic(*operator, &expr.args),
            _ => self.value(expr),
        };
        let cast = |code: Code, to| {
            Code(format!("{} as {to}", code.within(Precedence::Cast)), Precedence::Cast)
        };
        match (self.type_of(expr), wanted) {
            (own, _) if own == wanted || own == Type::Tensor => code,
            (Type::Bool, Type::F32 | Type::F64) => cast(cast(code, "u8"), wanted.name()),
            _ => cast(code, wanted.name()),
        }
    }

    fn arithmetic(&self, operator: Operator, args: &[Expr]) -> Code {
        use Operator::*;
        let kind = self.operand_type(operator, args);
        let operand = |at: usize| self.number(&args[at], kind);
        let infix = |sign, precedence| Code::infix(operand(0), sign, precedence, operand(1));
        let function = |name: &str| {
            let args = Vec::from_iter((0..args.len()).map(|at| operand(at).0));
            Code::atom(format!("{}::{name}({})", kind.name(), args.join(", ")))
        };
        let rounded = |name| Code(format!("{} as i64", function(name).0), Precedence::Cast);
        // `as i64 <` would start a list of generic arguments.
        let comparison = |sign| {
            let [a, b] = [0, 1].map(|at| operand(at).within(Precedence::Unary));
            Code(format!("{a} {sign} {b}"), Precedence::Comparison)
        };
        match (operator, kind) {
            (Add, _) if args[0].int().is_some_and(|int| int < 0 && int > i64::MIN) => {
                let amount = literal(Number::Int(-args[0].int().unwrap_or(0)), kind);
                Code::infix(operand(1), "-", Precedence::Sum, amount)
            }
            (Add, _) => infix("+", Precedence::Sum),
            (Sub, _) => infix("-", Precedence::Sum),
            (Mul, _) => infix("*", Precedence::Product),
            (TrueDiv, _) | (FloorDiv, Type::Usize) => infix("/", Precedence::Product),
            (Mod, Type::Usize) => infix("%", Precedence::Product),
            (FloorDiv, _) => function("div_euclid"),
            (Mod, _) => function("rem_euclid"),
            (Pow, Type::F64) => function("powf"),
            (Pow, _) => {
                let (base, power) = (operand(0).0, operand(1).within(Precedence::Cast));
                Code::atom(format!("{}::pow({base}, {power} as u32)", kind.name()))
            }
            (Min, _) => function("min"),
            (Max, _) => function("max"),
            (Eq, _) => comparison("=="),
            (Ne, _) => comparison("!="),
            (Lt, _) => comparison("<"),
            (Le, _) => comparison("<="),
            (Gt, _) => comparison(">"),
            (Ge, _) => comparison(">="),
            (And, _) => infix("&&", Precedence::And),
            (Or, _) => infix("||", Precedence::Or),
            (Not, _) => Code::prefix("!", operand(0)),
            (Neg, _) => Code::prefix("-", operand(0)),
            (Float, _) => operand(0),
            (Sqrt, _) => function("sqrt"),
            (Floor, _) => rounded("floor"),
            (Ceil, _) => rounded("ceil"),
            (Trunc, _) => rounded("trunc"),
        }
    }
}

fn literal(number: Number, wanted: Type) -> Code {
    let (float, name) = (number.to_f64(), wanted.name());
    let text = match wanted {
        Type::Bool => (float != 0.0).to_string(),
        Type::F32 | Type::F64 if float.is_nan() => format!("{name}::NAN"),
        Type::F32 if float as f32 == f32::MAX => "f32::MAX".into(),
        Type::F32 if float as f32 == f32::MIN => "f32::MIN".into(),
        Type::F32 | Type::F64
            if float.is_infinite() || wanted == Type::F32 && (float as f32).is_infinite() =>
        {
            format!("{name}::{}INFINITY", if float < 0.0 { "NEG_" } else { "" })
        }
        Type::F32 => format!("{:?}", float as f32),
        Type::F64 => format!("{float:?}"),
        // A literal that could be any integer is an `i32`.
        _ if i32::try_from(number.to_i64()).is_err() => format!("{}_{name}", number.to_i64()),
        _ => number.to_i64().to_string(),
    };
    let precedence = if text.starts_with('-') { Precedence::Unary } else { Precedence::Atom };
    Code(text, precedence)
}
