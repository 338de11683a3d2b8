//! A repository's folder in the cache that Python's `huggingface_hub` uses. Each content is stored
//! once in `blobs/`, `snapshots/COMMIT/` links to it by name, and `refs/main` holds the commit.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Failure, Result};
use crate::listing::{Expected, Listing, is_hex};

const REFERENCE: &str = "refs/main";
/// Our own addition: the hub's list of files, which tells what the snapshot lacks.
const LISTING: &str = "ggml-torch-listing.json";

pub struct Repository {
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// Waits until no other process is fetching a file, and keeps them out until the result is
    /// dropped. The lock is a file of its own, as on Windows it also stops all reading.
    pub fn lock(&self, commit: &str, name: &str) -> Result<fs::File> {
        let path = self.locks.join(commit).join(format!("{name}.lock"));
        let lock = || {
            create_parent(&path)?;
            let file = fs::File::options().write(true).create(true).truncate(false).open(&path)?;
            file.lock().map(|()| file)
        };
        lock().map_err(Failure::io(&path))
    }

    /// The commit that was fetched last.
    pub fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.root.join(REFERENCE)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hex(commit))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// It is absent if another program fetched `commit`.
    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let listing = Listing::parse(&fs::read(self.root.join(LISTING)).ok()?).ok()?;
        (listing.commit == commit).then_some(listing)
    }

    /// Makes `listing` the cached commit. Whatever is here already goes into its snapshot.
    pub fn adopt(&self, listing: &Listing) -> Result<()> {
        for file in &listing.files {
            self.reuse(&listing.commit, &file.name, &file.expected())?;
        }
        let json = serde_json::to_vec(listing).map_err(|error| Failure(error.to_string()))?;
        for (name, content) in [(LISTING, &json[..]), (REFERENCE, listing.commit.as_bytes())] {
            let path = self.root.join(name);
            replace(&path, content).map_err(Failure::io(&path))?;
        }
        Ok(())
    }

    /// Whether the snapshot has the file, or has been given it from what the cache holds.
    pub fn reuse(&self, commit: &str, name: &str, expected: &Expected) -> Result<bool> {
        let path = self.snapshot(commit).join(name);
        if expected.fits(&path) {
            return Ok(true);
        }
        let Some(hash) = &expected.hash else { return Ok(false) };
        let blob = self.root.join("blobs").join(hash);
        if !expected.fits(&blob) {
            // Where there are no links, a snapshot holds the file itself.
            let earlier = self.commit().map(|commit| self.snapshot(&commit).join(name));
            let is_same =
                |file: &PathBuf| !file.is_symlink() && expected.matches(file).unwrap_or(false);
            let keep =
                |file| create_parent(&blob).and_then(|()| fs::hard_link(file, &blob)).is_ok();
            if !earlier.filter(is_same).is_some_and(keep) {
                return Ok(false);
            }
        }
        link(&blob, &path, name).map(|()| true).map_err(Failure::io(&path))
    }

    /// Moves a file that has been checked into the cache.
    pub fn insert(
        &self,
        checked: &Path,
        commit: &str,
        name: &str,
        hash: Option<&str>,
    ) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        let Some(hash) = hash else {
            return fs::rename(checked, &path).map_err(Failure::io(&path));
        };
        let blob = self.root.join("blobs").join(hash);
        create_parent(&blob)
            .and_then(|()| fs::rename(checked, &blob))
            .map_err(Failure::io(&blob))?;
        link(&blob, &path, name).map_err(Failure::io(&path))
    }
}

/// The files in a snapshot, named as the hub names them.
pub fn files_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(files_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else if entry.path().exists() {
            names.push(name);
        }
    }
    names
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

/// Makes `path`, which is `name` in a snapshot, lead to `blob`. The link is relative, so that the
/// cache can be moved.
fn link(blob: &Path, path: &Path, name: &str) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    create_parent(path)?;
    if let Err(error) = fs::remove_file(path)
        && error.kind() != ErrorKind::NotFound
    {
        return Err(error);
    }
    let up: PathBuf = std::iter::repeat_n("..", Path::new(name).components().count() + 1).collect();
    match symlink(up.join("blobs").join(blob.file_name().unwrap_or_default()), path) {
        // Another process has made the same link.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        linked => linked.or_else(|_| fs::hard_link(blob, path)).or_else(|_| fs::rename(blob, path)),
    }
}

/// Writes a file such that no reader sees a part of it.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    create_parent(path)?;
    let create = |path: &Path| fs::File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), create)?;
    file.write_all(content)?;
    // On Windows, `persist` takes neither a long path nor one that a reader has open.
    let mut written = file.into_temp_path();
    fs::rename(&written, path)?;
    written.disable_cleanup(true);
    Ok(())
}
