//! Streams a checkpoint into a file that appears whole or not at all.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::{Metadata, gguf, replace, safetensors};
use crate::{DType, Error, Result};

/// A tensor that is to be written.
pub(crate) struct Entry {
    pub name: String,
    pub dtype: DType,
    pub sizes: Vec<usize>,
    /// The other keys of a tied tensor.
    pub aliases: Vec<String>,
}

impl Entry {
    pub fn new(name: &str, dtype: DType, sizes: &[usize]) -> Self {
        Self { name: name.into(), dtype, sizes: sizes.into(), aliases: Vec::new() }
    }

    pub fn nbytes(&self) -> usize {
        self.dtype.bytes(self.sizes.iter().product())
    }
}

/// Takes the data of its entries in order. Dropping it before `finish` leaves nothing behind.
pub(crate) struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    /// Absent while the file has no name, in which case even a killed process leaves nothing.
    name: Option<TempPath>,
    /// The bytes that each tensor still needs, and the padding after it.
    pending: VecDeque<(usize, usize)>,
}

impl Writer {
    pub fn gguf(path: &Path, metadata: &Metadata, entries: &[Entry]) -> Result<Self> {
        let (header, alignment) = gguf::header(metadata, entries).map_err(unwritable(path))?;
        Self::new(path, &header, entries, alignment)
    }

    pub fn safetensors(path: &Path, entries: &[Entry]) -> Result<Self> {
        Self::new(path, &safetensors::header(entries).map_err(unwritable(path))?, entries, 1)
    }

    fn new(path: &Path, header: &[u8], entries: &[Entry], alignment: usize) -> Result<Self> {
        let mut names = HashSet::new();
        if let Some(twin) = entries.iter().find(|entry| !names.insert(&entry.name)) {
            return Err(unwritable(path)(format!("tensor {:?} appears twice", twin.name)));
        }
        let (file, name) = create_beside(path).map_err(Error::io(path))?;
        let lengths = entries.iter().map(Entry::nbytes).filter(|&len| len > 0);
        let pending = lengths.map(|len| (len, len.next_multiple_of(alignment) - len)).collect();
        let mut writer = Self { path: path.to_owned(), file: BufWriter::new(file), name, pending };
        writer.file.write_all(header).map_err(Error::io(path))?;
        Ok(writer)
    }

    /// Appends the whole or a piece of the current tensor.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (left, padding) = self.pending.front_mut().expect("an entry awaits data");
        *left = left.checked_sub(bytes.len()).expect("the data fits its entry");
        self.file.write_all(bytes).map_err(Error::io(&self.path))?;
        if *left == 0 {
            self.file.write_all(&vec![0; *padding]).map_err(Error::io(&self.path))?;
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Puts the file in place, once it is on the disk.
    pub fn finish(self) -> Result<()> {
        assert!(self.pending.is_empty(), "every entry has its data");
        let Self { path, file, name, .. } = self;
        let commit = || {
            let file = file.into_inner()?;
            file.sync_all()?;
            let name = name.map_or_else(|| unnamed::link(&file, folder_of(&path)), Ok)?;
            drop(file);
            replace(name, &path)
        };
        commit().map_err(Error::io(&path))
    }
}

fn unwritable(path: &Path) -> impl FnOnce(String) -> Error {
    move |why| Error::InvalidArgument(format!("cannot write {}: {why}", path.display()))
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A temporary file with the permissions of the file at `path`, or those of any new file.
fn create_beside(path: &Path) -> io::Result<(File, Option<TempPath>)> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    let (file, name) = match unnamed::create(folder_of(path)) {
        Some(file) => (file, None),
        None => {
            let named = Builder::new().make_in(folder_of(path), |name| File::create_new(name))?;
            let (file, name) = named.into_parts();
            (file, Some(name))
        }
    };
    if let Some(old) = old {
        // Some file systems have no permissions to set.
        let _ = file.set_permissions(old.permissions());
    }
    Ok((file, name))
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{Builder, File, Path, TempPath, io};

    fn descriptor(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?.into();
        Path::new(&descriptor(&file)).exists().then_some(file)
    }

    pub fn link(file: &File, folder: &Path) -> io::Result<TempPath> {
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, descriptor(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        Ok(Builder::new().make_in(folder, link)?.into_temp_path())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{File, Path, TempPath, io};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<TempPath> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
