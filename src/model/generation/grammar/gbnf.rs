//! llama.cpp's GBNF, restated in llguidance's dialect of Lark.
//!
//! GBNF matches characters, while Lark first cuts the text into the longest lexemes that it can, and
//! would find no `"s"` after `[a-z]+`. So a grammar without recursion becomes one lexeme, and in any
//! other each character is a lexeme.

use std::collections::HashMap;

use crate::text::Tokenizer;

const MAX_NESTING: usize = 100;
const MAX_COUNT: u32 = 1_000_000;

type Result<T> = std::result::Result<T, String>;
type Alternatives = Vec<Vec<Item>>;

enum Atom {
    /// A regular expression for each of some characters in a row.
    Characters(Vec<String>),
    Rule(usize),
    /// Token ids, as Lark spells them.
    Tokens(String),
}

struct Item {
    atom: Atom,
    /// How often it occurs, as Lark spells that.
    count: String,
}

struct Parser<'a> {
    rest: &'a str,
    tokenizer: &'a Tokenizer,
    numbers: HashMap<&'a str, usize>,
    /// A group is a rule with no name. One that is not defined yet has no alternatives.
    rules: Vec<Alternatives>,
}

pub(super) fn to_lark(source: &str, tokenizer: &Tokenizer) -> Result<String> {
    let mut parser = Parser { rest: source, tokenizer, numbers: HashMap::new(), rules: Vec::new() };
    parser.definitions().map_err(|why| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        format!("line {line}: {why}")
    })?;
    let root = parser.number("root");
    let undefined = parser.numbers.iter().filter(|(_, at)| parser.rules[**at].is_empty());
    if let Some((name, _)) = undefined.min_by_key(|(_, at)| **at) {
        return Err(format!("the rule {name:?} is not defined"));
    }

    let is_lexeme = is_regular(&parser.rules);
    let name = |at: usize| format!("{}{at}", if is_lexeme { 'R' } else { 'r' });
    let spell = |Item { atom, count }: &Item| match atom {
        Atom::Characters(each) if each.is_empty() => "\"\"".into(),
        Atom::Characters(each) => {
            format!("(/{}/){count}", each.join(if is_lexeme { "" } else { "/ /" }))
        }
        Atom::Rule(at) => name(*at) + count,
        Atom::Tokens(ids) => format!("{ids}{count}"),
    };
    let sequence = |items: &Vec<Item>| match &items[..] {
        [] => "\"\"".into(),
        _ => Vec::from_iter(items.iter().map(spell)).join(" "),
    };
    let definitions = parser.rules.iter().enumerate().map(|(at, alternatives)| {
        format!("{}: {}\n", name(at), Vec::from_iter(alternatives.iter().map(sequence)).join(" | "))
    });
    Ok(format!("start: {}\n{}", name(root), String::from_iter(definitions)))
}

/// Whether no rule leads back to itself or names a token.
fn is_regular(rules: &[Alternatives]) -> bool {
    let atoms = |at: usize| rules[at].iter().flatten().map(|item| &item.atom);
    let mut uses = vec![0_usize; rules.len()];
    for atom in (0..rules.len()).flat_map(atoms) {
        match atom {
            Atom::Rule(used) => uses[*used] += 1,
            Atom::Tokens(_) => return false,
            Atom::Characters(_) => {}
        }
    }
    // Taking away the rules that no other uses leaves only those of a cycle.
    let mut unused = Vec::from_iter((0..rules.len()).filter(|&at| uses[at] == 0));
    while let Some(at) = unused.pop() {
        for atom in atoms(at) {
            if let &Atom::Rule(used) = atom {
                uses[used] -= 1;
                unused.extend((uses[used] == 0).then_some(used));
            }
        }
    }
    uses.iter().all(|&count| count == 0)
}

impl<'a> Parser<'a> {
    fn definitions(&mut self) -> Result<()> {
        self.skip_space();
        while !self.rest.is_empty() {
            let name = self.word();
            if name.is_empty() || !self.symbol("::=") {
                return Err(self.expected("a rule, as in name ::= \"text\""));
            }
            let at = self.number(name);
            self.rules[at] = self.alternatives(0)?;
        }
        Ok(())
    }

    fn alternatives(&mut self, depth: usize) -> Result<Alternatives> {
        if depth > MAX_NESTING {
            return Err(format!("groups are nested past the limit of {MAX_NESTING}"));
        }
        let mut alternatives = vec![self.sequence(depth)?];
        while self.symbol("|") {
            alternatives.push(self.sequence(depth)?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        while let Some(atom) = self.atom(depth)? {
            let mut item = Item { atom, count: self.count()?.unwrap_or_default() };
            while let Some(count) = self.count()? {
                item = Item { atom: self.group(vec![vec![item]]), count };
            }
            items.push(item);
        }
        Ok(items)
    }

    /// `None` at the end of a sequence.
    fn atom(&mut self, depth: usize) -> Result<Option<Atom>> {
        self.skip_space();
        Ok(Some(if self.take("\"") {
            let mut each = Vec::new();
            while !self.take("\"") {
                each.push(escaped(self.character()?));
            }
            Atom::Characters(each)
        } else if self.take("[") {
            Atom::Characters(vec![self.class()?])
        } else if self.take(".") {
            Atom::Characters(vec!["(?s:.)".into()])
        } else if self.take("(") {
            let inner = self.alternatives(depth + 1)?;
            if !self.symbol(")") {
                return Err(self.expected("')'"));
            }
            self.group(inner)
        } else if self.take("!") {
            // An end token comes only where the grammar is complete.
            let others = self.tokenizer.end_tokens().iter().map(|id| format!(",{id}"));
            Atom::Tokens(format!("<[^{}{}]>", self.token()?, String::from_iter(others)))
        } else if self.rest.starts_with('<') {
            Atom::Tokens(format!("<[{}]>", self.token()?))
        } else {
            let (before, name) = (self.rest, self.word());
            if name.is_empty() || self.symbol("::=") {
                self.rest = before;
                return Ok(None);
            }
            Atom::Rule(self.number(name))
        }))
    }

    /// What follows `[`.
    fn class(&mut self) -> Result<String> {
        let (negation, mut ranges) = (if self.take("^") { "^" } else { "" }, String::new());
        while !self.take("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err(format!("the range from {first:?} to {last:?} is empty"));
            }
            ranges += &format!("{}-{}", escaped(first), escaped(last));
        }
        if ranges.is_empty() {
            return Err("a class of characters is empty".into());
        }
        Ok(format!("[{negation}{ranges}]"))
    }

    fn character(&mut self) -> Result<char> {
        let mut chars = self.rest.chars();
        let (first, after_first) = (chars.next(), chars.as_str());
        let (c, digits) = match (first, chars.next()) {
            (Some('\\'), Some('x')) => (None, 2),
            (Some('\\'), Some('u')) => (None, 4),
            (Some('\\'), Some('U')) => (None, 8),
            (Some('\\'), Some('n')) => (Some('\n'), 0),
            (Some('\\'), Some('r')) => (Some('\r'), 0),
            (Some('\\'), Some('t')) => (Some('\t'), 0),
            (Some('\\'), escape) => (escape.filter(char::is_ascii_punctuation), 0),
            (Some(c), _) => {
                self.rest = after_first;
                return Ok(c);
            }
            (None, _) => return Err("a string or a class of characters does not end".into()),
        };
        let hex = chars.as_str().get(..digits).filter(|hex| !hex.starts_with('+'));
        let c = c.or_else(|| char::from_u32(u32::from_str_radix(hex?, 16).ok()?));
        let c = c.ok_or_else(|| self.expected("an escape such as \\n or \\u00e9"))?;
        self.rest = &chars.as_str()[digits..];
        Ok(c)
    }

    /// `<[ID]>`, or a token's own spelling, such as `<think>`.
    fn token(&mut self) -> Result<u32> {
        let end = self.rest.find('>').filter(|_| self.rest.starts_with('<'));
        let (spelling, rest) = self.rest.split_at(end.ok_or_else(|| self.expected("a token"))? + 1);
        let id = match spelling.strip_prefix("<[").and_then(|rest| rest.strip_suffix("]>")) {
            Some(digits) => digits.parse().ok(),
            None => self.tokenizer.token_id(spelling),
        };
        self.rest = rest;
        id.ok_or_else(|| format!("{spelling} is not a token of this vocabulary"))
    }

    fn count(&mut self) -> Result<Option<String>> {
        if let Some(operator) = ["*", "+", "?"].into_iter().find(|operator| self.symbol(operator)) {
            return Ok(Some(operator.into()));
        }
        if !self.symbol("{") {
            return Ok(None);
        }
        let least = self.bound()?;
        let most = match self.symbol(",") {
            false => Some(least),
            true if self.symbol("}") => return Ok(Some(format!("{{{least},}}"))),
            true => Some(self.bound()?).filter(|&most| least <= most),
        };
        match most.filter(|_| self.symbol("}")) {
            Some(most) => Ok(Some(format!("{{{least},{most}}}"))),
            None => Err("a repetition is {m}, {m,} or {m,n}, with n no less than m".into()),
        }
    }

    fn bound(&mut self) -> Result<u32> {
        self.skip_space();
        let bound = self.word().parse().ok().filter(|&bound| bound <= MAX_COUNT);
        bound.ok_or_else(|| format!("a repetition needs a number from 0 to {MAX_COUNT}"))
    }

    fn number(&mut self, name: &'a str) -> usize {
        *self.numbers.entry(name).or_insert_with(|| {
            self.rules.push(Vec::new());
            self.rules.len() - 1
        })
    }

    fn group(&mut self, alternatives: Alternatives) -> Atom {
        self.rules.push(alternatives);
        Atom::Rule(self.rules.len() - 1)
    }

    fn word(&mut self) -> &'a str {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
        let word;
        (word, self.rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        word
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// [`take`](Self::take), after any space.
    fn symbol(&mut self, text: &str) -> bool {
        self.skip_space();
        self.take(text)
    }

    /// Line ends are space too: a rule ends where the next begins.
    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| !matches!(c, '\n' | '\r')).trim_start();
        }
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.lines().next() {
            Some(line) => {
                format!("expected {what} at {:?}", String::from_iter(line.chars().take(20)))
            }
            None => format!("expected {what} at the end"),
        }
    }
}

fn escaped(c: char) -> String {
    if c.is_ascii_alphanumeric() { c.into() } else { format!("\\x{{{:x}}}", u32::from(c)) }
}
