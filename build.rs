//! Records which ggml, and which of its backends, this build links, and how it is optimised.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=GGML_TORCH_OPT_LEVEL={}", env::var("OPT_LEVEL")?);
    let package = Path::new(&env::var("DEP_GGML_TORCH_CMAKE")?).join("ggml");
    let version = setting(&package.join("ggml-config-version.cmake"), "PACKAGE_VERSION")?;
    let targets = setting(&package.join("ggml-config.cmake"), "GGML_AVAILABLE_BACKENDS")?;
    // Plugins for the CPU come in variants, such as `ggml-cpu-haswell`.
    let mut backends: Vec<_> =
        targets.split(';').filter_map(|name| name.split('-').nth(1)).collect();
    backends.dedup();
    let mut backends = backends.join(", ");
    if let Ok(folder) = env::var("DEP_GGML_TORCH_PLUGINS") {
        println!("cargo::rustc-env=GGML_TORCH_PLUGIN_FOLDER={folder}");
        backends.push_str(", as plugins");
    }
    println!("cargo::rustc-env=GGML_TORCH_ENGINE=ggml {version}; backends: {backends}");
    Ok(())
}

/// The value of a `set(NAME "value")` line.
fn setting(file: &Path, name: &str) -> Result<String, Box<dyn Error>> {
    let (text, start) = (fs::read_to_string(file)?, format!("set({name} \""));
    let value = text.lines().find_map(|line| line.trim().strip_prefix(&start)?.strip_suffix("\")"));
    Ok(value.ok_or_else(|| format!("{} does not set {name}", file.display()))?.to_owned())
}
