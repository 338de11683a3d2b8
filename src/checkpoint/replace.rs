//! Giving a finished file its name, whatever has that name now.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use tempfile::{Builder, TempPath};

use super::output::folder_of;

/// Renames `new` to `path`, even if a model that is in use has mapped the file there.
pub(crate) fn replace(mut new: TempPath, path: &Path) -> io::Result<()> {
    // On Windows, `TempPath::persist` takes neither a long path nor one that is open.
    match fs::rename(&new, path) {
        Err(error) if cfg!(windows) && error.kind() == ErrorKind::PermissionDenied => {
            replace_in_two_steps(&new, path).map_err(|_| error)?;
        }
        outcome => outcome?,
    }
    new.disable_cleanup(true);
    Ok(())
}

/// Windows lets a mapped file be renamed, but not be replaced.
fn replace_in_two_steps(new: &Path, path: &Path) -> io::Result<()> {
    if !path.is_file() {
        return Err(ErrorKind::InvalidInput.into());
    }
    let mut names = Builder::new();
    let names = names.prefix(path.file_name().unwrap_or_default()).suffix(".old");
    let moved = names.disable_cleanup(true).make_in(folder_of(path), |to| fs::rename(path, to))?;
    let old = moved.path();
    if let Err(error) = fs::rename(new, path) {
        return fs::rename(old, path).and(Err(error));
    }
    if fs::remove_file(old).is_err() {
        log::warn!("the replaced file is still in use: delete {} later", old.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_steps_leave_one_file_which_is_the_old_one_if_they_fail() {
        let folder = tempfile::tempdir().unwrap();
        let [new, path] = ["new", "model.gguf"].map(|name| folder.path().join(name));
        let only_file = || {
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
            fs::read_to_string(&path).unwrap()
        };
        fs::write(&path, "old").unwrap();
        assert!(replace_in_two_steps(&new, &path).is_err());
        assert_eq!(only_file(), "old");
        fs::write(&new, "new").unwrap();
        replace_in_two_steps(&new, &path).unwrap();
        assert_eq!(only_file(), "new");
    }
}
