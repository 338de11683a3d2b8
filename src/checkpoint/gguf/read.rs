//! Parses the header of one GGUF file. Every declared size is checked before it is used.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{
    ALIAS_PREFIX, BOOL_TENSORS_KEY, Gguf, MAGIC, MAX_ELEMENTS, MAX_KEYS, MAX_NAME_BYTES,
    MAX_NESTING, MAX_RANK, MAX_STRING_BYTES, MAX_TENSORS, VERSION, VERSION_KEY, stand_ins,
};
use crate::checkpoint::stored::{Encoding, Source, mistaken_download};
use crate::checkpoint::{Array, Metadata, StoredTensor, Value, safetensors};
use crate::{DType, Error, Result};

pub(super) fn file(path: &Path) -> Result<Gguf> {
    let source = Source::open(path)?;
    let start = source.start()?;
    check_magic(&start).map_err(|why| Error::format(path, why))?;
    source.read_at(MAGIC.len() as u64, |file| {
        let input = BufReader::with_capacity(1 << 16, file);
        let left = source.len - MAGIC.len() as u64;
        Reader { source: &source, input, left, elements_left: MAX_ELEMENTS }.header()
    })
}

fn check_magic(start: &[u8]) -> Result<(), &'static str> {
    if let Some(why) = mistaken_download(start) {
        return Err(why);
    }
    Err(match start {
        _ if start.starts_with(MAGIC) => return Ok(()),
        _ if MAGIC.starts_with(start) => "truncated: the file ends inside its header",
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => {
            "not a GGUF file: this is the older GGML format"
        }
        [b'P', b'K', 3, 4, ..] => "not a GGUF file: this is a ZIP archive or a PyTorch pickle",
        _ if safetensors::is_start(start) => "not a GGUF file: this is a safetensors file",
        _ if start.trim_ascii_start().starts_with(b"<") => "not a GGUF file: this is a web page",
        _ => "not a GGUF file: it does not start with \"GGUF\"",
    })
}

struct Reader<'a> {
    source: &'a Arc<Source>,
    input: BufReader<&'a File>,
    /// The bytes of the file that are still unread.
    left: u64,
    elements_left: usize,
}

impl Reader<'_> {
    fn header(&mut self) -> Result<Gguf> {
        match self.u32()? {
            2 | 3 => {}
            version if (1..=3).contains(&version.swap_bytes()) => {
                return Err(self.refuse("big-endian GGUF files are not supported"));
            }
            version => {
                let why = format!("GGUF version {version} is not supported, only 2 and 3");
                return Err(self.refuse(why));
            }
        }
        let tensor_count = self.count("tensors", MAX_TENSORS, 24)?;
        let key_count = self.count("metadata keys", MAX_KEYS, 13)?;

        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            let key = self.string(MAX_NAME_BYTES)?;
            let value = self.value().map_err(|error| within("key", &key, error))?;
            if metadata.insert(key.clone(), value).is_some() {
                return Err(self.refuse(format!("the key {key:?} appears twice")));
            }
        }
        if let Some(version) = metadata.value(VERSION_KEY)
            && metadata.get(VERSION_KEY).ok() != Some(Some(VERSION))
        {
            return Err(self.refuse(format!(
                "the module was saved in version {version} of the format, and this release reads \
                 version {VERSION}"
            )));
        }
        let tensors = self.tensors(tensor_count, &metadata)?;
        Ok(Gguf { path: self.source.path.clone(), metadata, tensors })
    }

    fn tensors(
        &mut self,
        count: usize,
        metadata: &Metadata,
    ) -> Result<IndexMap<String, StoredTensor>> {
        let alignment = super::alignment(metadata).map_err(|why| self.refuse(why))?;
        let bools: HashSet<&str> =
            metadata.get(BOOL_TENSORS_KEY).ok().flatten().unwrap_or_default();
        let mut table = Vec::new();
        for _ in 0..count {
            let name = self.string(MAX_NAME_BYTES)?;
            let entry = self.tensor().map_err(|error| within("tensor", &name, error))?;
            table.push((name, entry));
        }
        let data = (self.source.len - self.left).next_multiple_of(alignment);
        let mut tensors = IndexMap::with_capacity(count);
        for (name, (sizes, encoding, offset)) in table {
            if !offset.is_multiple_of(alignment) {
                let why = format!("tensor {name:?} does not start at a multiple of {alignment}");
                return Err(self.refuse(why));
            }
            let restored = stand_ins::restore(name, sizes, metadata);
            let (name, sizes) = restored.map_err(|why| self.refuse(why))?;
            let is_bool = encoding == Encoding::I8 && bools.contains(name.as_str());
            let encoding = if is_bool { Encoding::Bool } else { encoding };
            let offset = data.saturating_add(offset);
            let tensor = StoredTensor::new(self.source, name.clone(), encoding, sizes, offset)?;
            if let Some(twin) = tensors.insert(name, tensor) {
                return Err(self.refuse(format!("tensor {:?} appears twice", twin.name())));
            }
        }

        for (key, value) in metadata.iter() {
            if let (Some(alias), Value::String(name)) = (key.strip_prefix(ALIAS_PREFIX), value)
                && let Some(tensor) = tensors.get_mut(name)
            {
                tensor.aliases.push(alias.to_owned());
            }
        }

        // Overlapping tensors would let a small file stand for any amount of memory.
        let mut by_offset: Vec<_> = tensors.values().filter(|t| t.nbytes() > 0).collect();
        by_offset.sort_by_key(|tensor| tensor.offset());
        match by_offset.windows(2).find(|t| t[0].offset() + t[0].nbytes() as u64 > t[1].offset()) {
            Some(t) => {
                Err(self.refuse(format!("tensors {:?} and {:?} overlap", t[0].name(), t[1].name())))
            }
            None => Ok(tensors),
        }
    }

    fn tensor(&mut self) -> Result<(Vec<usize>, Encoding, u64)> {
        let rank = self.u32()? as usize;
        if rank > MAX_RANK {
            return Err(self.refuse(format!("{rank} dimensions are past the limit of {MAX_RANK}")));
        }
        let mut sizes = self.numbers(rank, |size| {
            usize::try_from(u64::from_le_bytes(size)).unwrap_or(usize::MAX)
        })?;
        sizes.reverse();
        let encoding = match self.u32()? {
            24 => Encoding::I8,
            25 => Encoding::I16,
            28 => Encoding::F64,
            id => Encoding::Plain(DType::from_ggml_id(id).ok_or_else(|| {
                self.refuse(match id {
                    4 | 5 | 31..=33 | 36..=38 => format!("ggml has retired its type {id}"),
                    9 | 15 => "ggml cannot compute with weights of type q8_1 or q8_k".into(),
                    _ => format!("the ggml type {id} is unknown"),
                })
            })?),
        };
        Ok((sizes, encoding, self.u64()?))
    }

    fn value(&mut self) -> Result<Value> {
        Ok(match self.u32()? {
            0 => Value::U8(u8::from_le_bytes(self.bytes()?)),
            1 => Value::I8(i8::from_le_bytes(self.bytes()?)),
            2 => Value::U16(u16::from_le_bytes(self.bytes()?)),
            3 => Value::I16(i16::from_le_bytes(self.bytes()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.bytes()?)),
            6 => Value::F32(f32::from_le_bytes(self.bytes()?)),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string(MAX_STRING_BYTES)?),
            9 => Value::Array(self.array(1)?),
            10 => Value::U64(self.u64()?),
            11 => Value::I64(i64::from_le_bytes(self.bytes()?)),
            12 => Value::F64(f64::from_le_bytes(self.bytes()?)),
            kind => return Err(self.refuse(format!("the value type {kind} is unknown"))),
        })
    }

    fn array(&mut self, depth: usize) -> Result<Array> {
        if depth > MAX_NESTING {
            return Err(self.refuse(format!("arrays nest past the limit of {MAX_NESTING}")));
        }
        let kind = self.u32()?;
        let n = self.count("array elements", MAX_ELEMENTS, 1)?;
        self.elements_left = self.elements_left.checked_sub(n).ok_or_else(|| {
            self.refuse(format!("the arrays are past the limit of {MAX_ELEMENTS} elements in all"))
        })?;
        Ok(match kind {
            0 => Array::U8(self.numbers(n, u8::from_le_bytes)?),
            1 => Array::I8(self.numbers(n, i8::from_le_bytes)?),
            2 => Array::U16(self.numbers(n, u16::from_le_bytes)?),
            3 => Array::I16(self.numbers(n, i16::from_le_bytes)?),
            4 => Array::U32(self.numbers(n, u32::from_le_bytes)?),
            5 => Array::I32(self.numbers(n, i32::from_le_bytes)?),
            6 => Array::F32(self.numbers(n, f32::from_le_bytes)?),
            7 => Array::Bool(self.numbers(n, |[byte]| byte != 0)?),
            8 => Array::String(self.repeat(n, |reader| reader.string(MAX_STRING_BYTES))?),
            9 => Array::Array(self.repeat(n, |reader| reader.array(depth + 1))?),
            10 => Array::U64(self.numbers(n, u64::from_le_bytes)?),
            11 => Array::I64(self.numbers(n, i64::from_le_bytes)?),
            12 => Array::F64(self.numbers(n, f64::from_le_bytes)?),
            _ => return Err(self.refuse(format!("the value type {kind} is unknown"))),
        })
    }

    /// Memory grows with what has been read, not with what was declared.
    fn repeat<T>(&mut self, n: usize, read: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..n).map(|_| read(self)).collect()
    }

    fn numbers<const N: usize, T>(&mut self, n: usize, from: fn([u8; N]) -> T) -> Result<Vec<T>> {
        self.repeat(n, |reader| reader.bytes().map(from))
    }

    fn string(&mut self, limit: usize) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes in a string", limit, 1)?];
        self.fill(&mut bytes)?;
        // Old converters cut tokens and descriptions in the middle of a character.
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Reads a number of things, each of which takes at least `least_bytes` of the file.
    fn count(&mut self, things: &str, limit: usize, least_bytes: u64) -> Result<usize> {
        match self.u64()? {
            n if n.saturating_mul(least_bytes) > self.left => Err(self.refuse(format!(
                "truncated or damaged: {n} {things} are declared, but only {} bytes follow",
                self.left
            ))),
            n if n > limit as u64 => {
                Err(self.refuse(format!("{n} {things} are past the limit of {limit}")))
            }
            n => Ok(n as usize),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        let left = self.left.checked_sub(bytes.len() as u64);
        self.left =
            left.ok_or_else(|| self.refuse("truncated: the file ends inside its header"))?;
        self.input.read_exact(bytes).map_err(Error::io(&self.source.path))
    }

    fn refuse(&self, why: impl Into<String>) -> Error {
        Error::format(&self.source.path, why)
    }
}

/// Says in which key or tensor a fault lies.
fn within(kind: &str, name: &str, error: Error) -> Error {
    match error {
        Error::Format { path, reason } => {
            Error::Format { path, reason: format!("{reason} (in {kind} {name:?})") }
        }
        other => other,
    }
}
