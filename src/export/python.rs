//! Parses the Python that constrains sizes: guards, and SymPy's formulas. None of it is executed.

use super::arithmetic::Operator;
use super::expr::{Expr, Head};

/// Also bounds the depth of a formula.
const MAX_TOKENS: usize = 1000;
const MAX_NESTING: usize = 48;

/// The tightest come last, and those that start alike come longest first.
const LEVELS: [&[(&str, Operator)]; 5] = {
    use Operator::*;
    [
        &[("or", Or)],
        &[("and", And)],
        &[("==", Eq), ("!=", Ne), ("<=", Le), (">=", Ge), ("<", Lt), (">", Gt)],
        &[("+", Add), ("-", Sub)],
        &[("*", Mul), ("//", FloorDiv), ("/", TrueDiv), ("%", Mod)],
    ]
};

/// What the names in a formula stand for.
pub trait Names {
    /// A symbol, such as `s72`.
    fn symbol(&mut self, name: &str) -> Option<Expr>;
    /// An input, whose keys are joined by dots.
    fn input(&self, name: &str) -> Option<Expr>;
}

/// `None` if `text` has anything else than arithmetic on symbols and on the sizes of inputs.
pub fn parse(text: &str, names: &mut dyn Names) -> Option<Expr> {
    let mut parser = Parser { rest: text, names, tokens: 0, nesting: 0 };
    parser.binary(0).filter(|_| parser.rest.trim().is_empty())
}

struct Parser<'a> {
    rest: &'a str,
    names: &'a mut dyn Names,
    tokens: usize,
    nesting: usize,
}

fn apply(operator: Operator, args: Vec<Expr>) -> Expr {
    Expr::new(Head::Arithmetic(operator), args)
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Option<()> {
        self.eat(token).then_some(())
    }

    fn until(&mut self, end: char) -> Option<&'a str> {
        let text;
        (text, self.rest) = self.rest.split_once(end)?;
        Some(text)
    }

    fn binary(&mut self, level: usize) -> Option<Expr> {
        let Some(operators) = LEVELS.get(level) else { return self.unary() };
        let mut left = self.binary(level + 1)?;
        while let Some((_, operator)) = operators.iter().find(|(token, _)| self.eat(token)) {
            left = apply(*operator, vec![left, self.binary(level + 1)?]);
        }
        Some(left)
    }

    fn unary(&mut self) -> Option<Expr> {
        (self.tokens, self.nesting) = (self.tokens + 1, self.nesting + 1);
        if self.tokens > MAX_TOKENS || self.nesting > MAX_NESTING {
            return None;
        }
        let expr = if self.eat("-") {
            apply(Operator::Neg, vec![self.unary()?])
        } else if self.eat("not ") {
            apply(Operator::Not, vec![self.binary(2)?])
        } else {
            let base = self.atom()?;
            if self.eat("**") { apply(Operator::Pow, vec![base, self.unary()?]) } else { base }
        };
        self.nesting -= 1;
        Some(expr)
    }

    fn atom(&mut self) -> Option<Expr> {
        if self.eat("(") {
            return self.binary(0).filter(|_| self.eat(")"));
        }
        let rest = self.rest.trim_start();
        let is_word = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
        let word;
        (word, self.rest) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
        match word {
            "L" => self.size_of_input(),
            "Symbol" => {
                self.expect("('")?;
                let name = self.until('\'')?;
                self.until(')').and_then(|_| self.names.symbol(name))
            }
            "Integer" => self.atom(),
            _ if word.starts_with(|c: char| c.is_ascii_digit()) => match word.parse::<i64>() {
                Ok(int) => Some(int.into()),
                Err(_) => word.parse::<f64>().ok().map(Expr::from),
            },
            _ if self.eat("(") => self.function(Operator::named(word)?),
            _ => self.names.symbol(word),
        }
    }

    fn function(&mut self, operator: Operator) -> Option<Expr> {
        let mut result = self.binary(0)?;
        if operator.arity() == 1 {
            result = apply(operator, vec![result]);
        }
        while self.eat(",") {
            result = apply(operator, vec![result, self.binary(0)?]);
        }
        self.expect(")").map(|()| result)
    }

    /// What follows the `L` of `L['batch']['ids'].size()[1]`.
    fn size_of_input(&mut self) -> Option<Expr> {
        let mut keys = Vec::new();
        while self.eat("[") {
            keys.push(self.until(']')?.trim_matches('\''));
        }
        self.expect(".size()[")?;
        let dim = self.until(']')?.parse().ok()?;
        Some(Expr::new(Head::Size(dim), vec![self.names.input(&keys.join("."))?]))
    }
}
