//! `-e`.

#[derive(clap::Args)]
pub struct EscapeArg {
    /// Read \n, \r, \t, \', \", \\ and \xNN in texts as the characters that they stand for
    #[arg(short, long, overrides_with = "no_escape")]
    escape: bool,

    /// Take texts as they are, which is the default
    #[arg(long, hide = true)]
    no_escape: bool,
}

impl EscapeArg {
    pub fn apply(&self, text: &str) -> String {
        if self.escape { unescape(text) } else { text.to_owned() }
    }
}

/// Any other backslash stays, as in llama.cpp.
fn unescape(text: &str) -> String {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    let digit = |digit: &u8| char::from(*digit).to_digit(16);
    while let [first, after @ ..] = rest {
        let (byte, after) = match (first, after) {
            (b'\\', [b'n', after @ ..]) => (b'\n', after),
            (b'\\', [b'r', after @ ..]) => (b'\r', after),
            (b'\\', [b't', after @ ..]) => (b'\t', after),
            (b'\\', [quoted @ (b'\'' | b'"' | b'\\'), after @ ..]) => (*quoted, after),
            (b'\\', [b'x', high, low, tail @ ..]) => match digit(high).zip(digit(low)) {
                Some((high, low)) => ((16 * high + low) as u8, tail),
                None => (*first, after),
            },
            _ => (*first, after),
        };
        bytes.push(byte);
        rest = after;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
