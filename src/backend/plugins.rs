//! Backends that are loaded from shared libraries.

use std::ffi::CString;
use std::path::Path;

use ggml_torch_sys as sys;

use super::Backend;
use super::runtime::{last_message, registry};
use crate::{Error, Result};

impl Backend {
    /// Loads a ggml backend from a shared library, which adds its [devices](Self::devices).
    ///
    /// The library runs with all the rights of this process, and must be built from the same
    /// version of ggml. The one that `GGML_BACKEND_PATH` names is loaded without this call.
    pub fn load_plugin(path: impl AsRef<Path>) -> Result<()> {
        let _registry = registry()?;
        // SAFETY: the registry is locked.
        unsafe { load_file(path.as_ref()) }
    }

    /// Loads every plugin in `folder` that has one of ggml's own names, such as `libggml-cuda.so`,
    /// and passes over those that this machine cannot run.
    ///
    /// A build with `dynamic-backends` does this for the program's folder by itself.
    pub fn load_plugins(folder: impl AsRef<Path>) -> Result<()> {
        let _registry = registry()?;
        // SAFETY: the registry is locked.
        unsafe { load_folder(folder.as_ref()) }
    }
}

/// # Safety
/// Nothing else uses the registry.
pub(super) unsafe fn load_at_start() -> Result<(), String> {
    // SAFETY: the caller's promise.
    let load = || unsafe {
        // ggml's own search would also run what it finds in the working directory.
        if let Some(built_in) = option_env!("GGML_TORCH_PLUGIN_FOLDER").map(Path::new) {
            let program = std::env::current_exe().map_err(Error::io(Path::new("the program")))?;
            load_folder(program.parent().unwrap_or(built_in))?;
            if sys::ggml_backend_dev_by_type(sys::GGML_BACKEND_DEVICE_TYPE_CPU).is_null() {
                load_folder(built_in)?;
            }
        }
        let named = std::env::var_os("GGML_BACKEND_PATH").filter(|path| !path.is_empty());
        named.map_or(Ok(()), |path| load_file(path.as_ref()))
    };
    load().map_err(|error| error.to_string())
}

unsafe fn load_file(path: &Path) -> Result<()> {
    let name = c_path(path)?;
    // SAFETY: the caller has the registry.
    if unsafe { sys::ggml_backend_load(name.as_ptr()) }.is_null() {
        let reason = format!("cannot load the plugin {}: {}", path.display(), last_message());
        return Err(Error::Backend(reason));
    }
    Ok(())
}

unsafe fn load_folder(folder: &Path) -> Result<()> {
    folder.read_dir().map_err(Error::io(folder))?;
    let name = c_path(folder)?;
    // SAFETY: the caller has the registry.
    unsafe { sys::ggml_backend_load_all_from_path(name.as_ptr()) };
    Ok(())
}

/// The full path, since the system would look for a bare name in its library folders.
fn c_path(path: &Path) -> Result<CString> {
    let full = path.canonicalize().map_err(Error::io(path))?;
    let name = full.to_str().and_then(|name| CString::new(name).ok());
    name.ok_or_else(|| Error::format(path, "the path of a plugin must be UTF-8"))
}
