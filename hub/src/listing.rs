//! What the hub says of a repository's files, and the check of a file against it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// One commit of a repository, with the names that the hub's API uses.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<Entry>,
}

impl Listing {
    /// The commit and the names become paths, so none may lead out of the cache.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let mut listing: Self = serde_json::from_slice(json).map_err(|error| error.to_string())?;
        if !is_hex(&listing.commit) {
            return Err(format!("{:?} is not a commit", listing.commit));
        }
        listing.files.retain(|file| stays_inside(&file.name));
        Ok(listing)
    }

    pub fn names(&self) -> Vec<&str> {
        self.files.iter().map(|file| &*file.name).collect()
    }

    pub fn file(&self, name: &str) -> Option<&Entry> {
        self.files.iter().find(|file| file.name == name)
    }
}

/// A file. Mirrors give its name alone.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    #[serde(rename = "rfilename")]
    pub name: String,
    size: Option<u64>,
    #[serde(rename = "blobId")]
    blob_id: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Serialize, Deserialize)]
struct LargeFile {
    #[serde(alias = "oid")]
    sha256: Option<String>,
    size: Option<u64>,
}

impl Entry {
    pub fn expected(&self) -> Expected {
        match &self.lfs {
            // The blob of a large file is that of its pointer.
            Some(lfs) => Expected::new(lfs.size.or(self.size), lfs.sha256.as_deref()),
            None => Expected::new(self.size, self.blob_id.as_deref()),
        }
    }
}

/// What is known of a file's content.
#[derive(Clone, Default)]
pub struct Expected {
    pub size: Option<u64>,
    /// The SHA-256 of a large file, or Git's SHA-1 of a small one. It names the file's blob.
    pub hash: Option<String>,
}

impl Expected {
    /// `tag` is a hash or an ETag. One of another kind is ignored.
    pub fn new(size: Option<u64>, tag: Option<&str>) -> Self {
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_lowercase());
        let is_hash =
            |hash: &String| [SHA1_DIGITS, SHA256_DIGITS].contains(&hash.len()) && is_hex(hash);
        Self { size, hash: hash.filter(is_hash) }
    }

    /// Takes from `other` what is not known yet.
    pub fn complete(&mut self, other: Self) {
        self.size = self.size.or(other.size);
        self.hash = self.hash.take().or(other.hash);
    }

    /// Whether there is a file at `path`, of the right size.
    pub fn fits(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| self.size.is_none_or(|size| size == file.len()))
    }

    /// Whether the file at `path` has the right size and hash.
    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        match &self.hash {
            Some(hash) if self.fits(path) => Ok(digest(path, hash.len())? == *hash),
            _ => Ok(self.fits(path)),
        }
    }
}

fn digest(path: &Path, digits: usize) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut context = Context::new(&SHA256);
    if digits == SHA1_DIGITS {
        context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
