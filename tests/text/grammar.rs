//! `Grammar`: which texts each kind of source allows.
#![cfg(feature = "grammar")]

use std::collections::BTreeSet;

use ggml_torch::model::{Constraint, Grammar};
use ggml_torch::text::Tokenizer;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use serde_json::{Value, json};

use crate::reply::{TURNS, chat, format, template, vocabulary};

fn allowed(grammar: &mut Grammar, tokenizer: &Tokenizer) -> Vec<u32> {
    // Each of these vocabularies is small, or has its end token near its end.
    let mut logits = vec![0.0; tokenizer.end_tokens()[0] as usize + 700];
    grammar.mask(&mut logits).unwrap();
    (0..).zip(logits).filter(|(_, logit)| *logit == 0.0).map(|(token, _)| token).collect()
}

/// Whether a model could write `text` and end there.
fn matches(grammar: &Grammar, tokenizer: &Tokenizer, text: &str) -> bool {
    let mut grammar = grammar.clone();
    for token in tokenizer.encode(text, false).unwrap() {
        let is_allowed = allowed(&mut grammar, tokenizer).contains(&token);
        assert!(is_allowed || !grammar.surely_allows(token), "{text:?}");
        if !is_allowed {
            return false;
        }
        grammar.accept(token).unwrap();
    }
    allowed(&mut grammar, tokenizer).contains(&tokenizer.end_tokens()[0])
}

/// The tokens of a model that knows nothing, but likes to close what it has opened.
fn babble(grammar: &Grammar, tokenizer: &Tokenizer, rng: &mut Pcg64) -> Vec<u32> {
    let (mut grammar, mut tokens) = (grammar.clone(), Vec::new());
    while !grammar.is_complete() {
        let all = allowed(&mut grammar, tokenizer);
        let closes = |token: &u32| match &tokenizer.token_bytes(*token)[..] {
            b"\"" | b"]" | b"}" | b"," => true,
            marker => marker.len() > 2 && b"<[".contains(&marker[0]),
        };
        let closers = Vec::from_iter(
            all.iter().rev().take(40).chain(all.iter().take(200)).copied().filter(closes),
        );
        let closer = closers.choose(rng).filter(|_| rng.random_bool(0.5));
        let token = *closer.or(all.choose(rng)).unwrap();
        grammar.accept(token).unwrap();
        tokens
            .extend(Some(token).filter(|token| {
                !(grammar.is_complete() && tokenizer.end_tokens().contains(token))
            }));
        assert!(tokens.len() < 1000, "{:?}", tokenizer.decode(&tokens[..100]));
    }
    tokens
}

type Language = BTreeSet<String>;
const LETTERS: [&str; 3] = ["a", "b", "é"];
const LONGEST: usize = 4;

fn joined(left: &Language, right: &Language) -> Language {
    let pairs = left.iter().flat_map(|a| right.iter().map(move |b| format!("{a}{b}")));
    pairs.filter(|text| text.chars().count() <= LONGEST).collect()
}

fn language(texts: &[&str]) -> Language {
    texts.iter().map(|text| text.to_string()).collect()
}

fn repeated(once: &Language, least: usize, most: usize) -> Language {
    let powers = std::iter::successors(Some(language(&[""])), |fewer| Some(joined(fewer, once)));
    powers.take(most + 1).skip(least).flatten().collect()
}

/// A random expression, and its short texts if `rules` are those of the rules that it may name.
fn expression(rng: &mut Pcg64, rules: &[Language], depth: usize) -> (String, Language) {
    let atoms: [(&str, &[&str]); 7] = [
        ("\"a\"", &["a"]),
        ("\"ab\"", &["ab"]),
        (r#""\u00e9""#, &["é"]),
        ("\"\"", &[""]),
        ("[a-b]", &["a", "b"]),
        (r"[^\x61]", &["b", "é"]),
        (".", &LETTERS),
    ];
    let kind = rng.random_range(if depth == 0 { 0..2 } else { 0..6 });
    if kind == 0 && !rules.is_empty() {
        let at = rng.random_range(0..rules.len());
        return (format!("rule-{at}"), rules[at].clone());
    } else if kind < 2 {
        let (source, texts) = atoms.choose(rng).unwrap();
        return (source.to_string(), language(texts));
    }
    let [(a, left), (b, right)] = [(); 2].map(|()| expression(rng, rules, depth - 1));
    let counts =
        [("*", 0, 9), ("+", 1, 9), ("?", 0, 1), ("{2}", 2, 2), ("{2,}", 2, 9), ("{0, 2}", 0, 2)];
    match (kind, *counts.choose(rng).unwrap()) {
        (2, _) => (format!("({a} |\r\n {b})"), &left | &right),
        (3, (count, least, most)) => (format!("({a}){count}"), repeated(&left, least, most)),
        _ => (format!("{a} {b}"), joined(&left, &right)),
    }
}

#[test]
fn a_random_gbnf_grammar_allows_its_language_and_no_more() {
    let (tokenizer, texts) =
        (Tokenizer::open(crate::data("chat")).unwrap(), repeated(&language(&LETTERS), 0, LONGEST));
    let mut matched = 0;
    for seed in 0..60 {
        // The languages grow to their fixed point. Every other grammar has no recursion.
        let (mut rules, mut source) = (vec![Language::new(); 3], String::new());
        for _ in 0..12 {
            let rng = &mut Pcg64::seed_from_u64(seed);
            source = "# Random.\nroot ::= rule-2\n".into();
            for at in 0..3 {
                let (a, left) = expression(rng, &rules[..at], 1);
                let (b, right) = expression(rng, &rules[..if seed % 2 == 0 { at } else { 3 }], 3);
                source += &format!("rule-{at} ::= {a} | {b} # ::= \"\n");
                rules[at] = &left | &right;
            }
        }
        let grammar = Grammar::gbnf(&tokenizer, &source).unwrap();
        for text in &texts {
            assert_eq!(
                matches(&grammar, &tokenizer, text),
                rules[2].contains(text),
                "{text:?}: {source}"
            );
        }
        matched += rules[2].len();
    }
    assert!(matched > 500);
}

#[test]
fn sources_allow_what_they_say() {
    let tokenizer = vocabulary();
    let [gbnf, regex, schema] = [Grammar::gbnf, Grammar::regex, Grammar::json_schema];
    let tree = r##"{"type": "array", "items": {"$ref": "#"}, "maxItems": 2}"##;
    for (compile, source, yes, no) in [
        (gbnf, "\u{FEFF}root ::= [a-z]+ \"s\" [\\]/+-]\r", "cats/", "cat/"),
        (gbnf, "root ::= \"(\" root \")\" | [a-z]+ \"s\"", "((cats))", "((cats)"),
        (
            gbnf,
            "root ::= <think> !</think>* </think> \"a\"",
            "<think>b c</think>a",
            "<think></think>",
        ),
        (gbnf, "root ::= [^a]* <|channel|>", "b<|channel|>", "b<|start|><|channel|>"),
        (regex, r"^\d{2}/[\w.]+$", "12/a_.", "１２/a"),
        (regex, "a|b c", "b c", "a c"),
        (regex, "", "", "a"),
        (schema, tree, "[[], [\n  [],[]]]", "[[], [], []]"),
        (schema, "true", r#"{"a": [null]}"#, "[1,  2]"),
        (schema, r#"{"type": "string"}"#, r#""é\n""#, r#""<|channel|>""#),
    ] {
        let grammar = compile(&tokenizer, source).unwrap();
        assert!(
            matches(&grammar, &tokenizer, yes) && !matches(&grammar, &tokenizer, no),
            "{source}"
        );
    }
}

#[test]
fn a_bad_or_huge_source_is_refused_with_its_reason() {
    let tokenizer = vocabulary();
    let [gbnf, lark, regex, schema] =
        [Grammar::gbnf, Grammar::lark, Grammar::regex, Grammar::json_schema];
    for (compile, source, reason) in [
        (gbnf, "", "\"root\" is not defined"),
        (gbnf, "root ::= other", "\"other\" is not defined"),
        (gbnf, "\nroot ::= \"a", "line 2: a string"),
        (gbnf, "root ::= (\"a\"", "')'"),
        (gbnf, "root = \"a\"", "::="),
        (gbnf, r#"root ::= "\q""#, "escape"),
        (gbnf, "root ::= [b-a]", "empty"),
        (gbnf, "root ::= \"a\"{3,2}", "repetition"),
        (gbnf, "root ::= <nothing>", "not a token"),
        (gbnf, &format!("root ::= {}", "(".repeat(100_000)), "nested"),
        (lark, "start: other", "other"),
        (lark, &" ".repeat(2 << 20), "1 MiB"),
        (regex, "(", "regular expression"),
        (regex, "a\\", "backslash"),
        (schema, "{", "not JSON"),
        (schema, "[]", "object"),
        (schema, r#"{"type": "array", "uniqueItems": true}"#, "uniqueItems"),
        (schema, r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "minimum"),
        (schema, r#"{"$ref": "other.json"}"#, "other.json"),
    ] {
        let error = compile(&tokenizer, source).unwrap_err().to_string();
        assert!(error.contains(reason) && error.len() < 1000, "{reason}: {error}");
    }
}

#[test]
fn a_long_chain_of_rules_overflows_no_stack() {
    let tokenizer = vocabulary();
    for last in ["\"a\"", "\"a\" | \"b\" root"] {
        let chain = String::from_iter((0..20_000).map(|at| format!("r{at} ::= r{}\n", at + 1)));
        let grammar = Grammar::gbnf(&tokenizer, &format!("root ::= r0\n{chain}r20000 ::= {last}"));
        assert!(matches(&grammar.unwrap(), &tokenizer, "a"));
    }
}

#[test]
fn every_vocabulary_babbles_valid_json() {
    let schema = json!({
        "type": "object", "required": ["name", "sizes"], "additionalProperties": false,
        "properties": {
            "name": {"type": "string", "minLength": 2, "maxLength": 5},
            "sizes": {"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": -3, "maximum": 120}},
        },
    });
    let rng = &mut Pcg64::seed_from_u64(1);
    for tokenizer in crate::all_tokenizers() {
        let grammar = Grammar::json_schema(&tokenizer, &schema.to_string()).unwrap();
        for _ in 0..20 {
            let text = tokenizer.decode(&babble(&grammar, &tokenizer, rng)).unwrap();
            let value: Value = serde_json::from_str(&text).unwrap();
            assert!((2..=5).contains(&value["name"].as_str().unwrap().chars().count()), "{text}");
            let sizes: Vec<f64> = serde_json::from_value(value["sizes"].clone()).unwrap();
            assert!(!sizes.is_empty() && sizes.iter().all(|size| (-3.0..=120.0).contains(size)));
        }
    }
}

#[test]
fn in_every_format_a_forced_call_parses_as_a_valid_call() {
    let parameters = json!({"type": "object", "required": ["city", "days"], "properties": {
        "city": {"enum": ["東京", "Zürich"]}, "note": {"type": "string", "maxLength": 3},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    }});
    let mut chat = chat();
    chat.set("tools", json!([{"name": "go", "parameters": parameters}, {"name": "go_on"}]))
        .unwrap();
    let rng = &mut Pcg64::seed_from_u64(1);
    for source in TURNS.iter().map(|(name, _)| template(name)).chain([crate::reply::PLAIN.into()]) {
        let format = format(&source, &chat);
        for name in [None, Some("go")] {
            let grammar = format.call_grammar(name, name.is_none()).unwrap();
            let grammar = Grammar::lark(format.tokenizer(), &grammar).unwrap();
            for _ in 0..3 {
                let text =
                    format.tokenizer().decode(&babble(&grammar, format.tokenizer(), rng)).unwrap();
                let reply = format.parse(&text);
                assert!(
                    !reply.tool_calls.is_empty() && reply.content.is_empty(),
                    "{text:?} {reply:?}"
                );
                for call in reply.tool_calls {
                    let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
                    let is_valid = match &*call.name {
                        "go" => {
                            ["東京", "Zürich"].iter().any(|city| arguments["city"] == *city)
                                && (1..=9).any(|days| arguments["days"] == days)
                        }
                        other => other == "go_on" && name.is_none() && arguments == json!({}),
                    };
                    assert!(is_valid, "{text:?} {call:?}");
                }
            }
        }
    }
}

#[test]
fn a_forced_call_may_be_spelled_as_the_template_spells_it() {
    let arguments = json!({"code": "if a < b: pass", "count": -3, "unit": "°C"});
    for (name, _) in TURNS {
        let format = format(&template(name), &chat());
        let text =
            crate::reply::rendered(format.tokenizer(), "", &[("run-it.now", arguments.clone())]);
        let grammar = Grammar::lark(format.tokenizer(), &format.call_grammar(None, true).unwrap());
        // Without content, there is no line break between it and the call.
        let text = text.unwrap().replace("\n\n\n", "\n\n");
        assert!(
            matches(&grammar.unwrap(), format.tokenizer(), text.trim_start()),
            "{name}: {text:?}"
        );
    }
}

/// The text of a model that takes the first of its `habits` that it may, and else any token, and
/// whether it was steered.
fn ramble(
    grammar: &Grammar,
    tokenizer: &Tokenizer,
    habits: &[&str],
    limit: usize,
    rng: &mut Pcg64,
) -> (String, bool) {
    let habits =
        Vec::from_iter(habits.iter().map(|text| tokenizer.encode(text, false).unwrap()[0]));
    let (mut grammar, mut tokens, mut is_steered) = (grammar.clone(), Vec::new(), false);
    while !grammar.is_complete() && tokens.len() < limit {
        let chosen = habits.iter().copied().find(|&token| grammar.surely_allows(token));
        let chosen =
            chosen.unwrap_or_else(|| *allowed(&mut grammar, tokenizer).choose(rng).unwrap());
        let other = grammar.steer(chosen, limit - tokens.len() - 1);
        is_steered |= other.is_some();
        tokens.push(other.unwrap_or(chosen));
        grammar.accept(tokens[tokens.len() - 1]).unwrap();
    }
    tokens.retain(|token| !tokenizer.end_tokens().contains(token));
    (tokenizer.decode(&tokens).unwrap(), is_steered)
}

#[test]
fn numbers_and_nesting_end_with_no_limit_in_sight() {
    let (format, rng) = (format(&template(TURNS[0].0), &chat()), &mut Pcg64::seed_from_u64(1));
    let tokenizer = format.tokenizer();
    let mut text = |schema: Value, habits: &[&str]| {
        let lark = Grammar::lark(tokenizer, &format!("start: %json {schema}")).unwrap();
        let (text, is_steered) = ramble(&lark, tokenizer, habits, 100_000, rng);
        assert!(!is_steered);
        serde_json::from_str::<Value>(&text).expect(&text);
        text.replace([' ', '\n', '\t', '\r'], "")
    };
    assert_eq!(text(json!({"type": "integer"}), &["7"]), "7".repeat(20));
    let below_one = json!({"type": "number", "minimum": 0, "exclusiveMaximum": 1});
    assert_eq!(text(below_one, &["9", ".", "0"]), format!("0.{}", "9".repeat(16)));
    assert_eq!(text(json!({"type": "number"}), &["e", "9"]), "9e99");
    // What the schema asks for is not cut, and neither is a string.
    let digits = json!({"type": "string", "pattern": "^[0-9]{1,50}$"});
    assert_eq!(text(digits, &["7"]).len(), 52);
    assert_eq!(text(json!({"type": "string", "maxLength": 50}), &["["]).len(), 52);
    assert_eq!(text(json!({"const": 0.123_456_789_012_345_68}), &[]), "0.12345678901234568");

    let list = json!({"properties": {"a": {"$ref": "#"}}, "type": "object", "additionalProperties": false});
    assert_eq!(text(list, &["a", ":", "{", "\""]), r#"{"a":"#.repeat(32) + "{}" + &"}".repeat(32));
}

#[test]
fn free_text_before_json_has_no_bounds_and_leaves_no_trace() {
    let tokenizer = vocabulary();
    let source = "start: /(?s:.*)/ <|channel|> %json {\"type\": \"array\"}";
    let grammar = Grammar::lark(&tokenizer, source).unwrap();
    let thought = format!("{}{} \"<|channel|>", "[".repeat(40), "1".repeat(40));
    assert!(matches(&grammar, &tokenizer, &format!("{thought}[1, [{}]]", "1".repeat(20))));
    assert!(!matches(&grammar, &tokenizer, &format!("{thought}[{}]", "1".repeat(21))));
}

#[test]
fn json_is_closed_at_the_limit() {
    let record = |properties: Value| {
        let names = Vec::from_iter(properties.as_object().unwrap().keys().cloned());
        json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
    };
    let text = |format: &str| json!({"type": "string", "format": format});
    let sum = record(json!({"a": {"$ref": "#"}, "b": {"$ref": "#"}}));
    let sevens = json!({"type": "integer", "minimum": 10, "maximum": 999_999, "multipleOf": 7});
    let schemas = [
        json!({}),
        json!({"type": "number"}),
        json!({"type": "array", "items": {"type": "string", "minLength": 9}, "minItems": 3}),
        json!({"anyOf": [sum, record(json!({"n": sevens}))]}),
        json!({"type": "array", "items": record(json!({"é": text("email"), "day": text("date-time")}))}),
        record(
            json!({"a": {"type": "string"}, "b": {"type": "string", "pattern": "^[a-z]+![0-9]+é$"}}),
        ),
    ];
    let (rng, mut steered) = (&mut Pcg64::seed_from_u64(1), 0);
    for tokenizer in [vocabulary(), Tokenizer::open(crate::data("chat")).unwrap()] {
        for schema in &schemas {
            let grammar = Grammar::json_schema(&tokenizer, &schema.to_string()).unwrap();
            let plain = Grammar::lark(&tokenizer, &format!("start: %json {schema}")).unwrap();
            for habits in [&[][..], &["a"], &["a", "1", ",", "{", "["], &[",", "{", "\""]] {
                let limit = rng.random_range(60..if habits.len() == 1 { 600 } else { 120 });
                let (text, is_steered) = ramble(&grammar, &tokenizer, habits, limit, rng);
                assert!(serde_json::from_str::<Value>(&text).is_ok(), "{schema}, {limit}: {text}");
                assert!(matches(&plain, &tokenizer, &text), "{schema}: {text}");
                steered += usize::from(is_steered);
            }
        }
    }
    assert!(steered > 20, "{steered}");
}

#[test]
fn json_that_cannot_be_closed_is_left_as_it_comes() {
    let (tokenizer, rng) = (vocabulary(), &mut Pcg64::seed_from_u64(1));
    let endless = json!({"type": "array", "items": {"$ref": "#"}, "minItems": 1});
    let long = json!({"type": "string", "minLength": 3000});
    for (schema, habit) in [(endless, "["), (long, "a")] {
        let source = format!(
            "start: %json {}",
            schema.to_string().replacen(
                '{',
                r#"{"x-guidance": {"whitespace_flexible": false},"#,
                1
            )
        );
        let grammar = Grammar::lark(&tokenizer, &source).unwrap().close_at_limit(true);
        let (text, is_steered) = ramble(&grammar, &tokenizer, &[habit], 100, rng);
        assert!(!is_steered && text.ends_with(&habit.repeat(99)), "{text}");
    }
}

#[test]
fn a_long_text_that_needs_no_mask_does_not_exhaust_the_lexer() {
    let (tokenizer, rng) = (vocabulary(), &mut Pcg64::seed_from_u64(1));
    let grammar = Grammar::json_schema(&tokenizer, r#"{"type": "string", "maxLength": 30000}"#);
    let (text, _) = ramble(&grammar.unwrap(), &tokenizer, &["a", "\""], 100_000, rng);
    assert_eq!(text.len(), 30_002);
}
