//! Encodes the header of a GGUF file, version 3.

use super::{
    ALIAS_PREFIX, BOOL_TENSORS_KEY, GGML_MAX_RANK, GGML_NAME_BYTES, MAGIC, MAX_ELEMENTS, MAX_KEYS,
    MAX_NAME_BYTES, MAX_NESTING, MAX_RANK, MAX_STRING_BYTES, MAX_TENSORS, VERSION_KEY, stand_ins,
};
use crate::DType;
use crate::checkpoint::{Array, Entry, Metadata, Value};

/// Everything that comes before the data of `entries`, and the alignment of that data.
///
/// What our reader would refuse is refused here.
pub fn header(metadata: &Metadata, entries: &[Entry]) -> Result<(Vec<u8>, usize), String> {
    let alignment = super::alignment(metadata)? as usize;
    let bools = entries.iter().filter(|entry| entry.dtype == DType::Bool);
    let bools: Vec<_> = bools.map(|entry| entry.name.clone()).collect();
    let mut own = Metadata::new();
    if !bools.is_empty() {
        own.insert(BOOL_TENSORS_KEY, bools);
    }
    for Entry { name, aliases, .. } in entries {
        for alias in aliases {
            own.insert(format!("{ALIAS_PREFIX}{alias}"), name.as_str());
        }
    }
    // A reader must know to undo stand-ins, so only a file with our version has them.
    let has_version = metadata.value(VERSION_KEY).is_some();
    let labels =
        Vec::from_iter(entries.iter().enumerate().map(|(index, entry)| match has_version {
            true => stand_ins::replace(entry, index, &mut own),
            false => (entry.name.clone(), entry.sizes.clone()),
        }));
    // These describe the file that the metadata was taken from.
    let stale = [BOOL_TENSORS_KEY, ALIAS_PREFIX, stand_ins::PREFIX, "split."];
    let kept = metadata.iter().filter(|(key, _)| !stale.iter().any(|old| key.starts_with(old)));
    let keys: Vec<_> = kept.chain(own.iter()).collect();

    let mut out = Encoder { bytes: MAGIC.to_vec(), elements: 0 };
    out.u32(3);
    out.count("tensors", entries.len(), MAX_TENSORS)?;
    out.count("metadata keys", keys.len(), MAX_KEYS)?;
    for (key, value) in keys {
        out.string(key, MAX_NAME_BYTES)?;
        out.value(value).map_err(|why| format!("{why} (in key {key:?})"))?;
    }
    let mut offset = 0;
    for (entry, (name, sizes)) in entries.iter().zip(&labels) {
        if name.len() >= GGML_NAME_BYTES {
            log::warn!(
                "ggml's reader will refuse this file: the name {name:?} has 64 bytes or more"
            );
        }
        if sizes.len() > GGML_MAX_RANK {
            log::warn!("ggml's reader will refuse this file: {name:?} has more than 4 dimensions");
        }
        if sizes.len() > MAX_RANK {
            return Err(format!("{name:?} is past the limit of {MAX_RANK} dimensions"));
        }
        out.string(name, MAX_NAME_BYTES)?;
        out.u32(sizes.len() as u32);
        sizes.iter().rev().for_each(|&size| out.u64(size));
        out.u32(entry.dtype.ggml_id());
        out.u64(offset);
        offset += entry.nbytes().next_multiple_of(alignment);
    }
    out.bytes.resize(out.bytes.len().next_multiple_of(alignment), 0);
    Ok((out.bytes, alignment))
}

struct Encoder {
    bytes: Vec<u8>,
    elements: usize,
}

impl Encoder {
    fn value(&mut self, value: &Value) -> Result<(), String> {
        let mut put = |kind, bytes: &[u8]| {
            self.u32(kind);
            self.bytes.extend_from_slice(bytes);
            Ok(())
        };
        match value {
            Value::U8(x) => put(0, &x.to_le_bytes()),
            Value::I8(x) => put(1, &x.to_le_bytes()),
            Value::U16(x) => put(2, &x.to_le_bytes()),
            Value::I16(x) => put(3, &x.to_le_bytes()),
            Value::U32(x) => put(4, &x.to_le_bytes()),
            Value::I32(x) => put(5, &x.to_le_bytes()),
            Value::F32(x) => put(6, &x.to_le_bytes()),
            Value::Bool(x) => put(7, &[u8::from(*x)]),
            Value::String(text) => put(8, &[]).and_then(|()| self.string(text, MAX_STRING_BYTES)),
            Value::Array(array) => put(9, &[]).and_then(|()| self.array(array, 1)),
            Value::U64(x) => put(10, &x.to_le_bytes()),
            Value::I64(x) => put(11, &x.to_le_bytes()),
            Value::F64(x) => put(12, &x.to_le_bytes()),
        }
    }

    fn array(&mut self, array: &Array, depth: usize) -> Result<(), String> {
        self.elements += array.len();
        if depth > MAX_NESTING || self.elements > MAX_ELEMENTS {
            return Err(format!(
                "arrays are past the limits of {MAX_NESTING} levels and {MAX_ELEMENTS} elements"
            ));
        }
        match array {
            Array::U8(values) => self.numbers(0, values, u8::to_le_bytes),
            Array::I8(values) => self.numbers(1, values, i8::to_le_bytes),
            Array::U16(values) => self.numbers(2, values, u16::to_le_bytes),
            Array::I16(values) => self.numbers(3, values, i16::to_le_bytes),
            Array::U32(values) => self.numbers(4, values, u32::to_le_bytes),
            Array::I32(values) => self.numbers(5, values, i32::to_le_bytes),
            Array::F32(values) => self.numbers(6, values, f32::to_le_bytes),
            Array::Bool(values) => self.numbers(7, values, |x| [u8::from(x)]),
            Array::String(texts) => {
                self.array_start(8, texts.len());
                texts.iter().try_for_each(|text| self.string(text, MAX_STRING_BYTES))?;
            }
            Array::Array(arrays) => {
                self.array_start(9, arrays.len());
                arrays.iter().try_for_each(|inner| self.array(inner, depth + 1))?;
            }
            Array::U64(values) => self.numbers(10, values, u64::to_le_bytes),
            Array::I64(values) => self.numbers(11, values, i64::to_le_bytes),
            Array::F64(values) => self.numbers(12, values, f64::to_le_bytes),
        }
        Ok(())
    }

    fn numbers<T: Copy, const N: usize>(&mut self, kind: u32, values: &[T], to: fn(T) -> [u8; N]) {
        self.array_start(kind, values.len());
        self.bytes.extend(values.iter().copied().flat_map(to));
    }

    fn array_start(&mut self, kind: u32, len: usize) {
        self.u32(kind);
        self.u64(len);
    }

    fn string(&mut self, text: &str, limit: usize) -> Result<(), String> {
        self.count("bytes in a string", text.len(), limit)?;
        self.bytes.extend_from_slice(text.as_bytes());
        Ok(())
    }

    fn count(&mut self, things: &str, n: usize, limit: usize) -> Result<(), String> {
        self.u64(n);
        if n > limit { Err(format!("{n} {things} are past the limit of {limit}")) } else { Ok(()) }
    }

    fn u32(&mut self, x: u32) {
        self.bytes.extend(x.to_le_bytes());
    }

    fn u64(&mut self, x: usize) {
        self.bytes.extend((x as u64).to_le_bytes());
    }
}
