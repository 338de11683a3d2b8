//! Prints expressions as Rust, each on one line.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Method, Source};
use crate::DType;
use crate::export::expr::{Expr, Form, Head, Kind, Type};
use crate::export::graph::Variable;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    Or,
    And,
    Comparison,
    BitOr,
    BitAnd,
    Sum,
    Product,
    Cast,
    Unary,
    Atom,
}

pub struct Code(pub String, pub Precedence);

impl Code {
    pub fn atom(text: String) -> Self {
        Self(text, Precedence::Atom)
    }

    /// In brackets, if it binds less tightly than `least`.
    pub fn within(self, least: Precedence) -> String {
        if self.1 < least { format!("({})", self.0) } else { self.0 }
    }

    pub fn prefix(sign: &str, operand: Self) -> Self {
        let least = if operand.0.starts_with(sign) { Precedence::Atom } else { Precedence::Unary };
        Self(format!("{sign}{}", operand.within(least)), Precedence::Unary)
    }

    pub fn infix(left: Self, sign: &str, precedence: Precedence, right: Self) -> Self {
        let right = if right.1 <= precedence { format!("({})", right.0) } else { right.0 };
        Self(format!("{} {sign} {right}", left.within(precedence)), precedence)
    }
}

pub struct Printer<'a> {
    pub variables: &'a [Variable],
    pub names: HashMap<usize, String>,
    /// The variables that are references already.
    pub borrowed: HashSet<usize>,
    /// The variables that a fold may take, as nothing else reads them any more.
    pub movable: HashSet<usize>,
    /// The library's names that have been printed.
    pub imports: &'a RefCell<BTreeSet<String>>,
}

/// The words, strings and signs of a form's text.
fn tokens(text: &str) -> Vec<&str> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let len = match first {
            '"' => rest[1..].find('"').map_or(rest.len(), |at| at + 2),
            _ => rest.find(|c| !is_word(c)).unwrap_or(rest.len()).max(1),
        };
        tokens.push(&rest[..len]);
        rest = rest[len..].trim_start();
    }
    tokens
}

/// The library's types and functions that a form names.
pub fn imports_of(form: &Form) -> impl Iterator<Item = &'static str> {
    let tokens = tokens(form.text);
    let is_import = |at: &usize, tokens: &[&str]| {
        let word = tokens[*at];
        let is_type = word.starts_with(char::is_uppercase) && !["Some", "None"].contains(&word);
        (is_type || word == "keepdim") && (*at == 0 || tokens[at - 1] != ":")
    };
    (0..tokens.len()).filter_map(move |at| is_import(&at, &tokens).then_some(tokens[at]))
}

impl Printer<'_> {
    pub fn import(&self, name: &str) {
        self.imports.borrow_mut().insert(name.into());
    }

    fn is_place(expr: &Expr) -> bool {
        matches!(expr.head, Head::Variable(_) | Head::Source(Source::Name(..)))
    }

    /// The expression as it stands, without borrowing it.
    pub fn value(&self, expr: &Expr) -> Code {
        let each = |args: &[Expr]| Vec::from_iter(args.iter().map(|arg| self.value(arg).0));
        Code::atom(match &expr.head {
            Head::Call(form) => return self.call(form, &expr.args),
            Head::Number(_) | Head::Size(_) | Head::Arithmetic(_) => return self.any_number(expr),
            Head::Variable(variable) => {
                self.names.get(variable).map_or("hidden", |name| name).into()
            }
            Head::Context => "ctx".into(),
            Head::Text(text) => format!("{text:?}"),
            Head::DType(dtype) => self.dtype(*dtype),
            Head::List => format!("({})", each(&expr.args).join(", ")),
            Head::Source(Source::Name(name, _)) => name.clone(),
            Head::Source(Source::Method(method)) => {
                self.method(method, &method.receiver, self.arguments(expr))
            }
            Head::Source(Source::Fold { method, carried }) => self.fold(expr, method, *carried),
            Head::Source(Source::New { name, params: None }) => name.clone(),
            Head::Source(Source::New { name, .. }) => {
                format!("{name}::new({})", self.arguments(expr).join(", "))
            }
            Head::Source(Source::Vec) => format!("vec![{}]", each(&expr.args).join(", ")),
            Head::Source(Source::Repeat) => match &each(&expr.args)[..] {
                [count, item] if count == "1" => format!("vec![{item}]"),
                both => format!("(0..{}).map(|_| {}).collect()", both[0], both[1]),
            },
            Head::Source(Source::Sequential) => {
                self.import("Sequential");
                let layers = each(&expr.args).into_iter().map(|layer| format!(".append({layer})"));
                format!("Sequential::new(){}", String::from_iter(layers))
            }
            Head::None
            | Head::Range
            | Head::Ellipsis
            | Head::Weight(_)
            | Head::Layer(_)
            | Head::Unsupported(_)
            | Head::Source(Source::Scope(_)) => "None".into(),
        })
    }

    fn dtype(&self, dtype: DType) -> String {
        self.import("DType");
        format!("DType::{dtype:?}")
    }

    pub fn receiver(&self, expr: &Expr) -> String {
        self.value(expr).within(Precedence::Atom)
    }

    fn reference(&self, expr: &Expr) -> Code {
        match expr.variable() {
            Some(variable) if self.borrowed.contains(&variable) => self.value(expr),
            _ => {
                Code(format!("&{}", self.value(expr).within(Precedence::Unary)), Precedence::Unary)
            }
        }
    }

    /// For what takes a number, a tensor or a reference.
    fn operand(&self, expr: &Expr) -> Code {
        let is_borrowed = Self::is_place(expr) && self.type_of(expr) == Type::Tensor;
        if is_borrowed { self.reference(expr) } else { self.value(expr) }
    }

    fn owned(&self, expr: &Expr) -> String {
        let is_movable = expr.variable().is_some_and(|variable| self.movable.contains(&variable));
        self.value(expr).0 + if Self::is_place(expr) && !is_movable { ".clone()" } else { "" }
    }

    fn arguments(&self, call: &Expr) -> Vec<String> {
        let kind = |at| call.parameter(at).map_or(Kind::Module, |(_, kind)| kind);
        call.args.iter().enumerate().map(|(at, arg)| self.argument(arg, kind(at))).collect()
    }

    fn argument(&self, expr: &Expr, kind: Kind) -> String {
        let list =
            |item: &dyn Fn(&Expr) -> String| Vec::from_iter(expr.args.iter().map(item)).join(", ");
        match kind {
            Kind::Tensor => self.reference(expr).0,
            Kind::Optional if !expr.is_none() => format!("Some({})", self.reference(expr).0),
            Kind::Operand => self.operand(expr).0,
            Kind::Tensors if expr.args.iter().any(Self::is_place) => {
                format!("[{}]", list(&|item| self.reference(item).0))
            }
            Kind::Tensors => format!("[{}]", list(&|item| self.value(item).0)),
            Kind::Owned => {
                format!("[{}]", list(&|item| format!("{}.clone()", self.receiver(item))))
            }
            Kind::Count => self.number(expr, Type::Usize).0,
            Kind::Long => self.number(expr, Type::I64).0,
            Kind::Float => self.number(expr, Type::F32).0,
            Kind::Double => self.number(expr, Type::F64).0,
            Kind::Doubles => format!("[{}]", list(&|item| self.number(item, Type::F64).0)),
            Kind::Shape if expr.head == Head::List && expr.args.len() == 1 => {
                self.value(&expr.args[0]).0
            }
            // The longest tuple that is a `Shape`.
            Kind::Shape if expr.head == Head::List && expr.args.len() > 8 => {
                format!("[{}]", list(&|item| self.number(item, Type::I64).0))
            }
            Kind::Index => {
                self.import("s");
                format!("s![{}]", list(&|entry| self.subscript(entry)))
            }
            _ => self.value(expr).0,
        }
    }

    fn subscript(&self, entry: &Expr) -> String {
        match (&entry.head, &entry.args[..]) {
            (Head::Ellipsis, _) => "...".into(),
            (Head::Range, [start, end, step]) => {
                let bounds = [start, end].into_iter().filter(|bound| !bound.is_none());
                let kind = bounds.map(|bound| self.type_of(bound)).fold(Type::Usize, Type::max);
                let bound =
                    |x: &Expr| if x.is_none() { String::new() } else { self.number(x, kind).0 };
                let step =
                    if step.is_none() { String::new() } else { format!(";{}", self.value(step).0) };
                format!("{}..{}{step}", bound(start), bound(end))
            }
            _ => self.operand(entry).0,
        }
    }

    fn method(&self, method: &Method, receiver: &str, args: Vec<String>) -> String {
        if method.is_trait {
            self.import("Forward");
        }
        format!("{receiver}.{}({})", method.name, args.join(", "))
    }

    fn fold(&self, expr: &Expr, method: &Method, carried: usize) -> String {
        let others = expr.args.iter().enumerate().filter(|(at, _)| *at != carried);
        let taken = Vec::from_iter(
            others.flat_map(|(_, arg)| arg.variables()).map(|at| self.names.get(&at)),
        );
        let free = |name: &str| {
            let mut names =
                (1..).map(|at| if at == 1 { name.into() } else { format!("{name}_{at}") });
            names.find(|name| !taken.contains(&Some(name))).unwrap_or_default()
        };
        let (x, layer, mut args) = (free("x"), free("layer"), self.arguments(expr));
        args[carried] = format!("&{x}");
        let (first, call) = (self.owned(&expr.args[carried]), self.method(method, &layer, args));
        format!("{}.iter().fold({first}, |{x}, {layer}| {call})", method.receiver)
    }

    /// The form's text with arguments for its parameters, less the setters that repeat a default.
    fn call(&self, form: &Form, args: &[Expr]) -> Code {
        imports_of(form).for_each(|name| self.import(name));
        let position = |word: &str| form.params.iter().position(|(name, _)| *name == word);
        let tokens = tokens(form.text);
        let precedence = |sign| match sign {
            "+" | "-" => Precedence::Sum,
            "&" => Precedence::BitAnd,
            "|" => Precedence::BitOr,
            _ => Precedence::Product,
        };
        match (&tokens[..], args) {
            ([sign @ ("-" | "!"), _], [x]) => return Code::prefix(sign, self.operand(x)),
            ([_, sign, _], [a, b]) => {
                return Code::infix(self.operand(a), sign, precedence(*sign), self.operand(b));
            }
            _ => {}
        }
        let (mut text, mut at) = (String::new(), 0);
        while let Some(&token) = tokens.get(at) {
            if let [".", setter, "(", name, ")", ..] = tokens[at..]
                && setter == name
                && position(name).is_some_and(|position| args[position].is_default)
            {
                at += 5;
                continue;
            }
            let is_member = at > 0 && [".", ":"].contains(&tokens[at - 1]);
            text += &match position(token).filter(|_| !is_member) {
                Some(position) if tokens.get(at + 1) == Some(&".") => {
                    self.receiver(&args[position])
                }
                Some(position) => self.argument(&args[position], form.params[position].1),
                None if token == "," => ", ".into(),
                None => token.into(),
            };
            at += 1;
        }
        Code::atom(text)
    }
}
