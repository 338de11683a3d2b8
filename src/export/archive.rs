//! A `.pt2` file: a zip of JSON and raw weights. Its pickles are never read.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rawzip::{CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipSliceArchive};
use serde::de::DeserializeOwned;

use super::schema::{ExportedProgram, Payload, Payloads, SymInt, VERSION, Versioned};
use crate::backend::Bytes;
use crate::checkpoint::{Encoding, Source, StoredTensor, mistaken_download};
use crate::{Context, DType, Error, Result, Tensor};

const MAX_ENTRIES: usize = 1 << 20;
/// A node takes about 2 kB, mostly for its Python traceback.
const MAX_JSON_BYTES: u64 = 512 << 20;
/// Weights that are strided or of a narrow type are copied, and may take so much more than the
/// file.
const MAX_GROWTH: usize = 8;
const FREE_BYTES: usize = 256 << 20;

const RESAVE: &str =
    "Export the model with PyTorch 2.9 or later, and save it with torch.export.save";

/// How PyTorch's `ScalarType` of that number is stored.
pub fn encoding(scalar_type: u32) -> Option<Encoding> {
    Some(match scalar_type {
        1 => Encoding::U8,
        2 => Encoding::I8,
        3 => Encoding::I16,
        4 => Encoding::Plain(DType::I32),
        5 => Encoding::Plain(DType::I64),
        6 => Encoding::Plain(DType::F16),
        7 => Encoding::Plain(DType::F32),
        8 => Encoding::F64,
        12 => Encoding::Bool,
        13 => Encoding::Plain(DType::BF16),
        28 => Encoding::U16,
        29 => Encoding::Fp8,
        34 => Encoding::U32,
        _ => return None,
    })
}

/// Where a tensor's elements are. Tied weights have the same place.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    entry: String,
    scalar_type: u32,
    offset: usize,
    sizes: Vec<usize>,
    strides: Vec<usize>,
}

pub struct Archive {
    source: Arc<Source>,
    zip: ZipSliceArchive<Bytes>,
    /// By their paths below the archive's one folder.
    entries: HashMap<String, ZipArchiveEntryWayfinder>,
    name: String,
    /// By key, each with its folder.
    payloads: HashMap<String, (&'static str, Payload)>,
    loaded: HashMap<Place, (usize, Tensor)>,
    bytes_left: usize,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |why: String| Error::format(path, why);
        let source = Source::open(path)?;
        let start = source.start()?;
        if let Some(why) = mistaken_download(&start) {
            return Err(refuse(why.into()));
        }
        if !start.starts_with(b"PK") {
            return Err(refuse("not a .pt2 archive, which torch.export.save writes".into()));
        }
        let damaged = |error| refuse(format!("the archive is truncated or damaged: {error}"));
        let len = usize::try_from(source.len).unwrap_or(usize::MAX);
        let zip = ZipArchive::from_slice(source.map(0, len)?).map_err(damaged)?;

        let mut entries = HashMap::new();
        for (count, entry) in zip.entries().enumerate() {
            let entry = entry.map_err(damaged)?;
            if count == MAX_ENTRIES {
                return Err(refuse(format!("past the limit of {MAX_ENTRIES} entries")));
            }
            let name = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
            let Some((_, name)) = name.split_once('/') else { continue };
            let is_read = name.starts_with("models/") || name.starts_with("data/");
            if is_read && entry.compression_method() != CompressionMethod::STORE {
                let why = "the archive is compressed. Use the file that torch.export.save wrote";
                return Err(refuse(why.into()));
            }
            entries.insert(name.to_owned(), entry.wayfinder());
        }
        let program =
            |name: &String| Some(name.strip_prefix("models/")?.strip_suffix(".json")?.into());
        let mut programs: Vec<String> = entries.keys().filter_map(program).collect();
        programs.sort();
        let name = match &programs[..] {
            [name] => name.clone(),
            [] => return Err(refuse(format!("the archive holds no exported program. {RESAVE}"))),
            _ => return Err(refuse(format!("it holds several programs: {programs:?}"))),
        };
        let bytes_left = len.saturating_mul(MAX_GROWTH).saturating_add(FREE_BYTES);
        let (payloads, loaded) = Default::default();
        let mut archive = Self { source, zip, entries, name, payloads, loaded, bytes_left };
        archive.read_payloads()?;
        Ok(archive)
    }

    fn refuse(&self, why: impl Into<String>) -> Error {
        Error::format(&self.source.path, why)
    }

    fn read_payloads(&mut self) -> Result<()> {
        if self.entries.contains_key("byteorder") && self.bytes("byteorder")? != b"little" {
            return Err(self.refuse("it was saved on a big-endian machine"));
        }
        for folder in ["weights", "constants"] {
            let entry = format!("data/{folder}/{}_{folder}_config.json", self.name);
            if !self.entries.contains_key(&entry) {
                return Err(self.refuse(format!("its {folder} are pickled or missing. {RESAVE}")));
            }
            let Payloads { config } = self.parse(&entry, &self.bytes(&entry)?)?;
            self.payloads.extend(config.into_iter().map(|(key, payload)| (key, (folder, payload))));
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<rawzip::ZipSliceEntry<'_>> {
        let entry =
            self.entries.get(name).ok_or_else(|| self.refuse(format!("it lacks {name:?}")))?;
        self.zip.get_entry(*entry).map_err(|error| self.refuse(format!("{name:?}: {error}")))
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        if self.entries.get(name).is_some_and(|x| x.compressed_size_hint() > MAX_JSON_BYTES) {
            return Err(
                self.refuse(format!("{name:?} is past the limit of {MAX_JSON_BYTES} bytes"))
            );
        }
        let entry = self.entry(name)?;
        let mut bytes = crate::fallible::with_capacity(entry.data().len())?;
        let read = entry.verifying_reader(entry.data()).read_to_end(&mut bytes);
        read.map_err(|error| self.refuse(format!("{name:?} is damaged: {error}")))?;
        Ok(bytes)
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|error| self.refuse(format!("{name:?}: {error}")))
    }

    pub fn program(&self) -> Result<ExportedProgram> {
        let name = format!("models/{}.json", self.name);
        let json = self.bytes(&name)?;
        let program = self.parse::<ExportedProgram>(&name, &json);
        let version = match &program {
            Ok(program) => program.schema_version.major,
            Err(_) => self.parse::<Versioned>(&name, &json)?.schema_version.major,
        };
        if version != VERSION {
            return Err(self.refuse(format!("it has schema version {version}, and not {VERSION}")));
        }
        program
    }

    /// The weight or constant of that key, after a number that it shares with those tied to it.
    pub fn tensor(&mut self, ctx: &Context, key: &str) -> Result<(usize, Tensor)> {
        let place = self.place(key).map_err(|why| self.refuse(format!("{key:?} {why}")))?;
        if !self.loaded.contains_key(&place) {
            let tensor = self.load(ctx, key, &place)?;
            self.loaded.insert(place.clone(), (self.loaded.len(), tensor));
        }
        Ok(self.loaded[&place].clone())
    }

    fn place(&self, key: &str) -> Result<Place, &'static str> {
        let (folder, payload) = self.payloads.get(key).ok_or("is not in the archive")?;
        let meta = payload.tensor_meta.as_ref().filter(|_| !payload.use_pickle);
        let meta = meta.ok_or("is pickled, as a subclass of Tensor is. Export plain tensors")?;
        let count = |size: &SymInt| usize::try_from(size.example()?).ok();
        let counts = |sizes: &[SymInt]| sizes.iter().map(count).collect::<Option<Vec<_>>>();
        let place = || {
            Some(Place {
                entry: format!("data/{folder}/{}", payload.path_name),
                scalar_type: meta.dtype,
                offset: count(&meta.storage_offset)?,
                sizes: counts(&meta.sizes)?,
                strides: counts(&meta.strides).filter(|x| x.len() == meta.sizes.len())?,
            })
        };
        place().ok_or("has impossible sizes or strides")
    }

    fn load(&mut self, ctx: &Context, key: &str, place: &Place) -> Result<Tensor> {
        let path = self.source.path.clone();
        let refuse = |why: &str| Error::format(&path, format!("{key:?} {why}"));
        let encoding =
            encoding(place.scalar_type).ok_or_else(|| refuse("has an unsupported type"))?;
        let bytes = encoding.byte_len(&place.sizes).map_err(|why| refuse(&why))?;
        if bytes == 0 {
            return Ok(ctx.tensor::<f32>(&[], &place.sizes)?.to(encoding.dtype()));
        }
        let numel: usize = place.sizes.iter().product();
        let dims = || place.sizes.iter().copied().zip(place.strides.iter().copied());
        let span = dims().fold(1_usize, |span, (size, stride)| {
            span.saturating_add(stride.saturating_mul(size - 1))
        });
        let (start, end) = self.entry(&place.entry)?.compressed_data_range();
        let [first, last] = [place.offset, place.offset.saturating_add(span)]
            .map(|at| start.saturating_add(at.saturating_mul(bytes / numel) as u64));
        if last > end {
            return Err(refuse(match start == end {
                true => "has no values, as if the model had been on the meta device",
                false => "reaches past the end of its data",
            }));
        }

        let mut dense = 1;
        let is_dense = dims().rev().all(|(size, stride)| {
            dense *= size;
            size == 1 || stride == dense / size
        });
        if !is_dense || !matches!(encoding, Encoding::Plain(_)) || !first.is_multiple_of(8) {
            let copied = numel.max(span).saturating_mul(encoding.dtype().type_size());
            let left = self.bytes_left.checked_sub(copied);
            self.bytes_left = left.ok_or_else(|| refuse("is far larger than its data"))?;
        }
        let stored = |sizes| StoredTensor::new(&self.source, key.into(), encoding, sizes, first);
        if is_dense {
            return stored(place.sizes.clone())?.load(ctx);
        }
        let positions = dims().fold(ctx.full((), 0), |outer, (size, stride)| {
            outer.unsqueeze(-1) + ctx.arange(size) * stride
        });
        let gathered = stored(vec![span])?.load(ctx)?.index_select(0, &positions.reshape(-1));
        let tensor = gathered.to(encoding.dtype()).reshape(&place.sizes);
        tensor.eval().map(|()| tensor)
    }
}
