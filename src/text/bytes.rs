//! How vocabularies spell bytes.

use tokenizers::decoders::DecoderWrapper;

pub(super) fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

/// The bytes of an entry of a byte-level vocabulary. An added token may be plain text instead.
pub(super) fn byte_level_entry(token: String, is_added: bool) -> Vec<u8> {
    let can_be_text = |bytes: &Vec<u8>| {
        matches!(bytes[..], [0x80..=0xBF | 0xC2..=0xF4]) || str::from_utf8(bytes).is_ok()
    };
    let bytes = token.chars().map(byte_of).collect::<Option<Vec<u8>>>();
    bytes.filter(|bytes| !is_added || can_be_text(bytes)).unwrap_or_else(|| token.into())
}

/// The byte that a character of a byte-level vocabulary stands for. The printable bytes of
/// Latin-1 stand for themselves, and the other 68 follow in order from U+0100.
fn byte_of(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code.try_into().ok(),
        code => (0..=0x20).chain(0x7F..=0xA0).chain([0xAD]).nth(code.checked_sub(0x100)? as usize),
    }
}

/// The byte of a SentencePiece entry such as `<0x0A>`.
pub(super) fn fallback_byte(token: &str) -> Option<u8> {
    let hex = token.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
    u8::from_str_radix(hex, 16).ok()
}
