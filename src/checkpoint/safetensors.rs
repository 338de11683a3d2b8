//! The header of a safetensors file.

use std::collections::HashMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata as Header, TensorInfo};

use super::stored::{Encoding, Source, mistaken_download};
use super::{Entry, StoredTensor};
use crate::{DType, Error, Result};

/// The limit of the format's own reader.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const ENCODINGS: [(Dtype, Encoding); 13] = [
    (Dtype::F32, Encoding::Plain(DType::F32)),
    (Dtype::F16, Encoding::Plain(DType::F16)),
    (Dtype::BF16, Encoding::Plain(DType::BF16)),
    (Dtype::I32, Encoding::Plain(DType::I32)),
    (Dtype::I64, Encoding::Plain(DType::I64)),
    (Dtype::BOOL, Encoding::Bool),
    (Dtype::U8, Encoding::U8),
    (Dtype::I8, Encoding::I8),
    (Dtype::U16, Encoding::U16),
    (Dtype::I16, Encoding::I16),
    (Dtype::U32, Encoding::U32),
    (Dtype::F64, Encoding::F64),
    (Dtype::F8_E4M3, Encoding::Fp8),
];

/// Whether a file that starts so is a safetensors file: a length, then a JSON object.
pub(super) fn is_start(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub(super) fn read(path: &Path) -> Result<Vec<StoredTensor>> {
    let refuse = |why: &str| Err(Error::format(path, why));
    let source = Source::open(path)?;
    let start = source.start()?;
    if let Some(why) = mistaken_download(&start) {
        return refuse(why);
    }
    let length = match start.first_chunk() {
        Some(length) if is_start(&start) => u64::from_le_bytes(*length),
        _ if start.len() > 8 => return refuse("not a safetensors file"),
        _ => u64::MAX,
    };
    if length > source.len.saturating_sub(8) {
        return refuse("truncated: the file ends inside its header");
    }
    if length > MAX_HEADER_BYTES {
        return refuse(&format!("the header is past the limit of {MAX_HEADER_BYTES} bytes"));
    }

    let header: Header = serde_json::from_slice(&source.read(8, length as usize)?)
        .map_err(|error| Error::format(path, format!("damaged header: {error}")))?;
    let mut tensors: Vec<_> = header.tensors().into_iter().collect();
    tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    // The `safetensors` package notes each dropped key of a tied tensor so, too.
    let mut aliases = HashMap::<&str, Vec<String>>::new();
    for (alias, name) in header.metadata().iter().flatten().filter(|(key, _)| *key != "format") {
        aliases.entry(name).or_default().push(alias.clone());
    }
    let stored = |(name, info): (String, &TensorInfo)| {
        let Some(&(_, encoding)) = ENCODINGS.iter().find(|(dtype, _)| *dtype == info.dtype) else {
            let why = format!("tensor {name:?} has the unsupported type {:?}", info.dtype);
            return Err(Error::format(path, why));
        };
        let offset = (8 + length).saturating_add(info.data_offsets.0 as u64);
        let mut tensor = StoredTensor::new(&source, name, encoding, info.shape.clone(), offset)?;
        tensor.aliases = aliases.remove(tensor.name()).unwrap_or_default();
        tensor.aliases.sort();
        Ok(tensor)
    };
    tensors.into_iter().map(stored).collect()
}

/// Everything that comes before the data of `entries`, none of which is quantized.
pub(super) fn header(entries: &[Entry]) -> Result<Vec<u8>, String> {
    if entries.iter().any(|entry| entry.name == "__metadata__") {
        return Err("safetensors reserves the name \"__metadata__\"".into());
    }
    let mut end = 0;
    let info = |entry: &Entry| {
        let known = ENCODINGS.iter().find(|(_, encoding)| encoding.dtype() == entry.dtype);
        let &(dtype, _) = known.expect("the caller dequantizes");
        let data_offsets = (end, end + entry.nbytes());
        end = data_offsets.1;
        (entry.name.clone(), TensorInfo { dtype, shape: entry.sizes.clone(), data_offsets })
    };
    let mut notes = HashMap::new();
    for Entry { name, aliases, .. } in entries {
        notes.extend(aliases.iter().map(|alias| (alias.clone(), name.clone())));
    }
    // transformers refuses a file that does not name a framework.
    notes.insert("format".to_owned(), "pt".to_owned());
    let header = Header::new(Some(notes), entries.iter().map(info).collect());
    let mut json =
        serde_json::to_vec(&header.map_err(|e| e.to_string())?).map_err(|e| e.to_string())?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER_BYTES {
        return Err(format!("the header is past the limit of {MAX_HEADER_BYTES} bytes"));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
