//! Rust identifiers from Python's names, whatever those hold.

use std::collections::HashMap;

const MAX_LENGTH: usize = 64;

/// Rust's keywords, and what the methods of a port use themselves.
const RESERVED: &str = "abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv \
    pub ref return self static struct super trait true try type typeof unsafe unsized use virtual \
    where while yield ctx keepdim";

/// The types and traits that every port may need under their own names.
pub const RESERVED_TYPES: &str = "Self Tensor Context DType Module Forward Sequential Identity Vec \
    Box Option Some None Result Ok Err String Clone Copy Send Sync Sized Drop Into From Default \
    Iterator IntoIterator FromIterator Checkpoint StateDict";

/// The words of a name, which end at anything else than ASCII letters and digits, and at capitals.
fn words(name: &str) -> Vec<String> {
    let letters = Vec::from_iter(name.chars().take(MAX_LENGTH));
    let mut words = vec![String::new()];
    for (at, letter) in letters.iter().enumerate() {
        let is_lower = |at: usize| letters.get(at).is_some_and(char::is_ascii_lowercase);
        let starts =
            letter.is_ascii_uppercase() && (is_lower(at.wrapping_sub(1)) || is_lower(at + 1));
        if starts || !letter.is_ascii_alphanumeric() {
            words.push(String::new());
        }
        let last = words.len() - 1;
        words[last].extend(Some(letter).filter(|letter| letter.is_ascii_alphanumeric()));
    }
    words.retain(|word| !word.is_empty());
    words
}

pub fn snake_case(name: &str) -> String {
    let name = words(name).join("_").to_ascii_lowercase();
    match name.chars().next() {
        None => "unnamed".into(),
        Some('0'..='9') => format!("x{name}"),
        _ if RESERVED.split_whitespace().any(|word| word == name) => format!("{name}_"),
        _ => name,
    }
}

pub fn camel_case(name: &str) -> String {
    let capital = |word: String| word[..1].to_ascii_uppercase() + &word[1..];
    let name: String = words(name).into_iter().map(capital).collect();
    if name.starts_with(char::is_alphabetic) { name } else { format!("Module{name}") }
}

/// Names that are in use, each with the last number that made another of it.
#[derive(Default)]
pub struct Taken(HashMap<String, usize>);

impl Taken {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn release(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// Takes `name`, or else that with `separator` and a number.
    pub fn unique(&mut self, name: &str, separator: &str) -> String {
        let mut unique = name.to_owned();
        while self.has(&unique) {
            let number = self.0.entry(name.into()).and_modify(|number| *number += 1).or_default();
            unique = format!("{}{separator}{number}", name.trim_end_matches('_'));
        }
        self.0.insert(unique.clone(), 1);
        unique
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_becomes_an_identifier() {
        let fields =
            ["LayerNorm", "self", "DenseReluDense", "a-b\"; }", "名前", "2d", "__x__", "QKV"];
        let expected =
            ["layer_norm", "self_", "dense_relu_dense", "a_b", "unnamed", "x2d", "x", "qkv"];
        assert_eq!(fields.map(snake_case), expected);
        let classes = ["T5LayerFF", "_private_block", "3D", ""];
        assert_eq!(classes.map(camel_case), ["T5LayerFF", "PrivateBlock", "Module3D", "Module"]);
        let mut taken = Taken::default();
        assert_eq!(
            ["a_2", "a", "a", "a"].map(|name| taken.unique(name, "_")),
            ["a_2", "a", "a_3", "a_4"]
        );
    }
}
