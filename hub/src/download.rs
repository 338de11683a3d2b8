//! Brings one file into the cache, once its size and its hash are right.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::{Request, Response};

use crate::cache::{Repository, create_parent};
use crate::error::{Failure, Result};
use crate::listing::{Entry, Expected};
use crate::remote::{Remote, Setback, described_by, with_retries};

/// Downloads `entry` unless the cache has its content, going on from where an attempt stopped.
pub fn download(remote: &Remote, cache: &Repository, commit: &str, entry: &Entry) -> Result<()> {
    let (name, mut expected) = (&*entry.name, entry.expected());
    if cache.reuse(commit, name, &expected)? {
        return Ok(());
    }
    if expected.hash.is_none() {
        expected.complete(remote.describe(commit, name)?);
    }

    let _lock = cache.lock(commit, name)?;
    // Another process may have fetched the file while this one waited for the lock.
    if cache.reuse(commit, name, &expected)? {
        return Ok(());
    }
    let path = cache.snapshot(commit).join(format!("{name}.incomplete"));
    let mut partial = Partial::open(&path, expected).map_err(Failure::io(&path))?;
    with_retries(|| partial.complete(remote.get(commit, name), name))?;
    drop(partial.file);
    cache.insert(&path, commit, name, partial.expected.hash.as_deref())
}

/// As much of a file as has come.
struct Partial {
    file: File,
    path: PathBuf,
    expected: Expected,
}

impl Partial {
    fn open(path: &Path, expected: Expected) -> io::Result<Self> {
        create_parent(path)?;
        // Windows does not truncate a file that was opened to append.
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        Ok(Self { file, path: path.to_owned(), expected })
    }

    fn complete(&mut self, mut request: Request, name: &str) -> Result<(), Setback> {
        // The last byte is fetched again, since a range that starts at the end is an error.
        let held = self.length()?.saturating_sub(1);
        if held > 0 {
            request = request.set("Range", &format!("bytes={held}-"));
        }
        let asked = request.url().to_owned();
        let response = match request.call() {
            Err(ureq::Error::Status(416, _)) => {
                return self.start_again(name, "is not the one begun");
            }
            response => response?,
        };
        let (start, size) = extent(&response, held);
        if start > held {
            return self.start_again(name, "came from the wrong byte");
        }
        let hash = described_by(&response).hash.filter(|_| response.get_url() == asked);
        self.expected.complete(Expected { size, hash });
        match (self.expected.size, size) {
            (Some(wanted), Some(size)) if size != wanted => {
                let reason = format!("what came for {name} has {size} bytes, and not {wanted}");
                return Err(Setback::Passing(reason, None));
            }
            (None, _) if self.expected.hash.is_none() => {
                return Err(Failure("the hub gives no size or hash to check it by".into()).into());
            }
            _ => {}
        }

        self.cut_to(start)?;
        self.receive(response, start, name)?;
        if !self.expected.matches(&self.path).map_err(Failure::io(&self.path))? {
            return self
                .start_again(name, "does not have the size and the hash that the hub gives");
        }
        Ok(self.file.sync_all().map_err(Failure::io(&self.path))?)
    }

    fn receive(&mut self, response: Response, start: u64, name: &str) -> Result<(), Setback> {
        let style = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = ProgressBar::new(self.expected.size.unwrap_or(0))
            .with_style(ProgressStyle::with_template(style).expect("the template is valid"))
            .with_message(name.escape_debug().to_string())
            .with_position(start);
        // One byte too many is enough to tell.
        let limit = self
            .expected
            .size
            .map_or(u64::MAX, |size| size.saturating_sub(start).saturating_add(1));
        let mut body = bar.wrap_read(response.into_reader().take(limit));
        let cut_off = |why: String| Setback::Passing(format!("{name} was cut off: {why}"), None);
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = body.read(&mut buffer).map_err(|why| cut_off(why.to_string()))? {
            self.file.write_all(&buffer[..count]).map_err(Failure::io(&self.path))?;
        }
        match (self.length()?, self.expected.size) {
            (held, Some(size)) if held < size => {
                Err(cut_off(format!("{held} of {size} bytes came")))
            }
            _ => Ok(()),
        }
    }

    fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Failure::io(&self.path))?.len())
    }

    /// Keeps the first `length` bytes, and writes after them.
    fn cut_to(&self, length: u64) -> Result<()> {
        let cut = self.file.set_len(length).and_then(|()| (&self.file).seek(SeekFrom::End(0)));
        cut.map(drop).map_err(Failure::io(&self.path))
    }

    fn start_again(&self, name: &str, flaw: &str) -> Result<(), Setback> {
        self.cut_to(0)?;
        Err(Setback::Passing(format!("{name} {flaw}"), None))
    }
}

/// Where the body starts in the file, and the size of the whole file if the answer tells.
fn extent(response: &Response, asked_start: u64) -> (u64, Option<u64>) {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let length = response.header("Content-Length").and_then(number);
    if response.status() != 206 {
        return (0, length);
    }
    let range = response.header("Content-Range").unwrap_or_default().trim_start_matches("bytes");
    let start = range.split('-').next().and_then(number).unwrap_or(asked_start);
    let size = range.split_once('/').and_then(|(_, size)| number(size));
    (start, size.or(length.map(|length| start.saturating_add(length))))
}
