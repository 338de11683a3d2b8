//! Tensors as they lie in a file, of either format.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use half::f16;

use crate::backend::Bytes;
use crate::{Context, DType, Error, Result, Tensor, fallible};

/// An open file that tensors are taken from.
pub(crate) struct Source {
    pub path: PathBuf,
    pub len: u64,
    state: Mutex<(File, Option<Bytes>)>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        // Asked before opening, because opening a named pipe waits for a writer.
        if !std::fs::metadata(path).map_err(Error::io(path))?.is_file() {
            return Err(Error::format(path, "not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        Ok(Arc::new(Self { path: path.to_owned(), len, state: Mutex::new((file, None)) }))
    }

    /// Calls `read` with the file positioned at `offset`.
    pub fn read_at<T>(&self, offset: u64, read: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        let file = &mut self.state.lock().unwrap_or_else(PoisonError::into_inner).0;
        file.seek(SeekFrom::Start(offset)).map_err(Error::io(&self.path))?;
        read(file)
    }

    /// Enough of the first bytes to tell the format.
    pub fn start(&self) -> Result<Vec<u8>> {
        self.read(0, self.len.min(32) as usize)
    }

    /// Copies a range, which the caller has checked against the file's length.
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = fallible::with_capacity(len)?;
        self.read_at(offset, |file| {
            file.take(len as u64).read_to_end(&mut bytes).map_err(Error::io(&self.path))
        })?;
        if bytes.len() == len { Ok(bytes) } else { Err(self.shrunk()) }
    }

    pub fn map(&self, offset: u64, len: usize) -> Result<Bytes> {
        let (file, map) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let map = match map {
            Some(map) => map,
            None => map.insert(Bytes::map(file).map_err(Error::io(&self.path))?),
        };
        let start = usize::try_from(offset).ok();
        start.and_then(|start| map.slice(start..start + len)).ok_or_else(|| self.shrunk())
    }

    fn shrunk(&self) -> Error {
        Error::format(&self.path, "the file was truncated after it was opened")
    }
}

/// How a file encodes elements. Types that a tensor cannot have are converted on loading.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Plain(DType),
    /// Any byte but zero is true.
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    F64,
    /// 8-bit floats with 4 bits of exponent and no infinity.
    Fp8,
}

impl Encoding {
    pub fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Bool => DType::Bool,
            Self::U8 | Self::I8 | Self::U16 | Self::I16 => DType::I32,
            Self::U32 => DType::I64,
            Self::F64 => DType::F32,
            Self::Fp8 => DType::F16,
        }
    }

    /// The bytes that a tensor takes, or why it cannot exist.
    pub fn byte_len(self, sizes: &[usize]) -> Result<usize, String> {
        let (block, bytes) = match self {
            Self::Plain(dtype) => (dtype.block_size(), dtype.type_size()),
            Self::Bool | Self::U8 | Self::I8 | Self::Fp8 => (1, 1),
            Self::U16 | Self::I16 => (1, 2),
            Self::U32 => (1, 4),
            Self::F64 => (1, 8),
        };
        if !sizes.last().unwrap_or(&1).is_multiple_of(block) {
            let dtype = self.dtype();
            return Err(format!("rows of {sizes:?} are not whole {dtype} blocks of {block}"));
        }
        // Strides multiply the sizes of an empty tensor too.
        let product = sizes.iter().try_fold(8_usize, |n, &size| n.checked_mul(size.max(1)));
        match product {
            Some(n) if n <= isize::MAX as usize => {
                Ok(sizes.iter().product::<usize>() / block * bytes)
            }
            _ => Err(format!("the shape {sizes:?} is too large")),
        }
    }

    fn decode(self, raw: Bytes) -> Result<Bytes> {
        fn each<const N: usize, const M: usize>(
            raw: &[u8],
            convert: impl Fn([u8; N]) -> [u8; M],
        ) -> Result<Bytes> {
            let mut out = fallible::with_capacity(raw.len() / N * M)?;
            out.extend(raw.as_chunks().0.iter().flat_map(|&element| convert(element)));
            Ok(out.into())
        }
        match self {
            Self::Plain(_) => Ok(raw),
            Self::Bool => each(&raw, |[x]| [u8::from(x != 0)]),
            Self::U8 => each(&raw, |[x]| i32::from(x).to_le_bytes()),
            Self::I8 => each(&raw, |x| i32::from(i8::from_le_bytes(x)).to_le_bytes()),
            Self::U16 => each(&raw, |x| i32::from(u16::from_le_bytes(x)).to_le_bytes()),
            Self::I16 => each(&raw, |x| i32::from(i16::from_le_bytes(x)).to_le_bytes()),
            Self::U32 => each(&raw, |x| i64::from(u32::from_le_bytes(x)).to_le_bytes()),
            Self::F64 => each(&raw, |x| (f64::from_le_bytes(x) as f32).to_le_bytes()),
            Self::Fp8 => {
                let table: [_; 256] = std::array::from_fn(|bits| widen_fp8(bits as u8));
                each(&raw, |[x]| table[usize::from(x)].to_le_bytes())
            }
        }
    }
}

fn widen_fp8(bits: u8) -> f16 {
    // Moved into an F16's fields, the bits stand for 2^-8 of their value.
    let magnitude = f16::from_bits(u16::from(bits & 0x7f) << 7) * f16::from_f32(256.0);
    match bits {
        0x7f | 0xff => f16::NAN,
        0x80.. => -magnitude,
        _ => magnitude,
    }
}

/// A tensor in a file, whose values have not been read.
#[derive(Clone)]
pub struct StoredTensor {
    name: String,
    encoding: Encoding,
    sizes: Vec<usize>,
    source: Arc<Source>,
    offset: u64,
    len: usize,
    pub(super) mmap: bool,
    /// The other keys of a tied tensor.
    pub(super) aliases: Vec<String>,
}

impl StoredTensor {
    /// Checks that the tensor lies inside the file.
    pub(crate) fn new(
        source: &Arc<Source>,
        name: String,
        encoding: Encoding,
        sizes: Vec<usize>,
        offset: u64,
    ) -> Result<Self> {
        let refuse = |why| Error::format(&source.path, format!("tensor {name:?}: {why}"));
        let len = encoding.byte_len(&sizes).map_err(refuse)?;
        let end = offset.saturating_add(len as u64);
        if len > 0 && end > source.len {
            let size = source.len;
            let why = format!("truncated: tensor {name:?} ends at byte {end} of a file of {size}");
            return Err(Error::format(&source.path, why));
        }
        Ok(Self {
            name,
            encoding,
            sizes,
            source: source.clone(),
            offset,
            len,
            mmap: true,
            aliases: Vec::new(),
        })
    }

    /// The name, as the file spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type that it loads as: narrow integers are widened, F64 becomes F32, and FP8 F16.
    pub fn dtype(&self) -> DType {
        self.encoding.dtype()
    }

    /// The sizes in PyTorch's order, outermost first.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The bytes that it takes in the file.
    pub fn nbytes(&self) -> usize {
        self.len
    }

    pub(super) fn path(&self) -> &Path {
        &self.source.path
    }

    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// The values, which stay in the mapped file unless the checkpoint was told otherwise.
    pub fn load(&self, ctx: &Context) -> Result<Tensor> {
        ctx.tensor_from_bytes(self.dtype(), &self.sizes, self.bytes(self.mmap)?)
    }

    pub(crate) fn is_fp8(&self) -> bool {
        self.encoding == Encoding::Fp8
    }

    /// Whether [`load`](Self::load) gives the file's own memory.
    pub(crate) fn is_mapped(&self) -> bool {
        self.mmap && matches!(self.encoding, Encoding::Plain(_))
    }

    /// The bytes as they are in the file.
    pub(crate) fn raw(&self) -> Result<Vec<u8>> {
        self.source.read(self.offset, self.len)
    }

    /// Whether the two are stored alike, byte for byte.
    pub(crate) fn has_values_of(&self, other: &Self) -> Result<bool> {
        const PIECE: usize = 1 << 20;
        let mut same = (self.encoding, &self.sizes) == (other.encoding, &other.sizes);
        for at in (0..self.len).step_by(PIECE) {
            let piece = |of: &Self| of.source.read(of.offset + at as u64, PIECE.min(of.len - at));
            same = same && piece(self)? == piece(other)?;
        }
        Ok(same)
    }

    /// Takes the mapped pages out of this process's memory, until they are read again.
    pub(crate) fn release(&self) {
        if let Some(Ok(bytes)) = self.mmap.then(|| self.source.map(self.offset, self.len)) {
            bytes.release();
        }
    }

    fn bytes(&self, mmap: bool) -> Result<Bytes> {
        self.encoding.decode(match self.len {
            0 => Vec::new().into(),
            len if mmap => self.source.map(self.offset, len)?,
            len => self.source.read(self.offset, len)?.into(),
        })
    }
}

impl fmt::Debug for StoredTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?}", self.name, self.dtype(), self.sizes)
    }
}

/// Follows the name of a `.pt` or `.bin` file. Loading a pickle can run code, so PyTorch must.
pub(super) const PICKLE_ADVICE: &str = "is a PyTorch pickle, which is not read. Convert it in Python: \
    state = torch.load(FILE, 'cpu', weights_only=True); safetensors.torch.save_file(\
    {k: v.contiguous().clone() for k, v in state.items()}, 'model.safetensors')";

/// Names what a download that went wrong leaves in place of a model, from its first bytes.
pub(crate) fn mistaken_download(start: &[u8]) -> Option<&'static str> {
    match start {
        [] => Some("the file is empty"),
        _ if start.starts_with(b"version https://git-lfs") => {
            Some("this is a Git LFS pointer, not the file itself: run `git lfs pull`")
        }
        _ => None,
    }
}
