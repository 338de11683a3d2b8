//! Where a text stands in JSON, as far as its own bytes tell.

/// As many as a 64-bit integer has.
const MAX_DIGITS_IN_A_ROW: u32 = 20;
/// In a number with decimals. With more, a parser's rounding could take it past a bound.
const MAX_SIGNIFICANT_DIGITS: u32 = 16;
/// Parsers refuse a number that overflows a double.
const MAX_EXPONENT: u32 = 307;

#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// How many arrays and objects are open.
    pub depth: usize,
    place: Place,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Between,
    String,
    Escape,
    Digits {
        in_a_row: u32,
        significant: u32,
        are_decimals: bool,
    },
    Exponent {
        digits: u32,
        value: u32,
    },
}

impl Position {
    pub fn is_in_string(self) -> bool {
        matches!(self.place, Place::String | Place::Escape)
    }

    pub fn advance(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.push(byte));
    }

    /// Whether `bytes` would make a number longer than is of use.
    pub fn overextends_number(mut self, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| {
            self.push(byte);
            match self.place {
                Place::Digits { in_a_row, significant, are_decimals } => {
                    // A point needs a digit after it.
                    let room = MAX_SIGNIFICANT_DIGITS - u32::from(in_a_row == 0);
                    in_a_row > MAX_DIGITS_IN_A_ROW || are_decimals && significant > room
                }
                Place::Exponent { digits, value } => digits > 3 || value > MAX_EXPONENT,
                _ => false,
            }
        })
    }

    fn push(&mut self, byte: u8) {
        use Place::*;
        self.place = match (self.place, byte) {
            (String, b'\\') => Escape,
            (String, b'"') => Between,
            (String | Escape, _) | (_, b'"') => String,
            (Between, b'0'..=b'9') => {
                Digits { in_a_row: 1, significant: u32::from(byte != b'0'), are_decimals: false }
            }
            (Digits { in_a_row, significant, are_decimals }, b'0'..=b'9') => Digits {
                in_a_row: in_a_row + 1,
                significant: significant + u32::from(significant > 0 || byte != b'0'),
                are_decimals,
            },
            (Digits { significant, .. }, b'.') => {
                Digits { in_a_row: 0, significant, are_decimals: true }
            }
            (Digits { .. }, b'e' | b'E') | (Exponent { .. }, b'+' | b'-') => {
                Exponent { digits: 0, value: 0 }
            }
            (Exponent { digits, value }, b'0'..=b'9') => Exponent {
                digits: digits + 1,
                value: value.saturating_mul(10).saturating_add((byte - b'0').into()),
            },
            (_, b'[' | b'{') => {
                self.depth += 1;
                Between
            }
            (_, b']' | b'}') => {
                self.depth = self.depth.saturating_sub(1);
                Between
            }
            _ => Between,
        };
    }
}
