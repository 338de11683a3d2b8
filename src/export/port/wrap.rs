//! Breaks long lines of Rust much as rustfmt does.

pub const WIDTH: usize = 100;

/// `before`, `code` and `after` as lines at `level` indents, each with its line break.
pub fn wrap(before: &str, code: &str, after: &str, level: usize) -> String {
    let line = |text: &str, level: usize| format!("{}{text}\n", "    ".repeat(level));
    let fits = |text: &str, level: usize| 4 * level + text.len() <= WIDTH;
    let whole = format!("{before}{code}{after}");
    if fits(&whole, level) {
        return line(&whole, level);
    }
    if before.ends_with("= ") && fits(&format!("{code}{after}"), level + 1) {
        return line(before.trim_end(), level) + &line(&format!("{code}{after}"), level + 1);
    }
    // A closure's or an operator's start stays with what follows it.
    let start = match code.strip_prefix('|') {
        Some(rest) => rest.find("| ").map_or(0, |at| at + 3),
        None => {
            ["+ ", "- ", "* ", "/ ", "& "].iter().find(|x| code.starts_with(*x)).map_or(0, |_| 2)
        }
    };
    let (before, code) = (&format!("{before}{}", &code[..start]), &code[start..]);

    let outer = outermost(code);
    let is_operator =
        |at: &usize| [" + ", " - ", " * ", " / ", " & "].iter().any(|x| code[*at..].starts_with(x));
    let operators = Vec::from_iter(outer.iter().copied().filter(is_operator));
    let after_call = |at: &usize| code[*at..].starts_with('.') && code[..*at].ends_with(')');
    let calls = Vec::from_iter(outer.iter().copied().filter(after_call));
    let breaks = if operators.is_empty() { calls } else { operators };
    if let Some(&first) = breaks.first() {
        let mut text = wrap(before, &code[..first], "", level);
        for (&start, &end) in breaks.iter().zip(breaks[1..].iter().chain([&code.len()])) {
            let after = if end == code.len() { after } else { "" };
            text += &wrap("", code[start..end].trim_start(), after, level + 1);
        }
        return text;
    }

    let open = outer.iter().rev().find(|&&at| code[at..].starts_with(['(', '[', '{']));
    let Some(&open) = open.filter(|_| code.ends_with([')', ']', '}'])) else {
        return line(&whole, level);
    };
    let (inner, close) = code[open + 1..].split_at(code.len() - open - 2);
    let items = items(inner.trim());
    let is_grouping = items.len() == 1
        && !code[..open].ends_with(|c: char| c.is_alphanumeric() || "!& ".contains(c))
        || items.len() == 1 && code[..=open].ends_with("&(");
    let mut text = line(&format!("{before}{}", &code[..=open]), level);
    for item in items {
        text += &wrap("", item, if is_grouping { "" } else { "," }, level + 1);
    }
    text + &line(&format!("{close}{after}"), level)
}

/// A `use` of `names`, with as many on a line as fit.
pub fn wrap_names(start: &str, names: &[String]) -> String {
    let line = format!("{start}{{{}}};\n", names.join(", "));
    if line.len() <= WIDTH {
        return line;
    }
    let mut lines = vec![format!("{start}{{")];
    for name in names {
        match lines[1..].last_mut().filter(|line| line.len() + name.len() + 2 <= WIDTH) {
            Some(line) => *line += &format!(" {name},"),
            None => lines.push(format!("    {name},")),
        }
    }
    lines.join("\n") + "\n};\n"
}

/// The positions in `code` that are outside brackets and strings. An opening bracket is one.
fn outermost(code: &str) -> Vec<usize> {
    let (mut positions, mut depth, mut in_string, mut is_escaped) = (Vec::new(), 0, false, false);
    for (at, letter) in code.char_indices() {
        if depth == 0 && !in_string {
            positions.push(at);
        }
        match letter {
            '"' if !is_escaped => in_string = !in_string,
            '(' | '[' | '{' if !in_string => depth += 1,
            ')' | ']' | '}' if !in_string => depth -= 1,
            _ => {}
        }
        is_escaped = letter == '\\' && !is_escaped;
    }
    positions
}

/// What the commas of a list separate. A closure is always the last.
fn items(list: &str) -> Vec<&str> {
    let (mut items, mut start) = (Vec::new(), 0);
    for at in outermost(list).into_iter().filter(|&at| list[at..].starts_with(", ")) {
        if !list[start..].starts_with('|') {
            items.push(&list[start..at]);
            start = at + 2;
        }
    }
    items.extend(Some(&list[start..]).filter(|last| !last.is_empty()));
    items
}
