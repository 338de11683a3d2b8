//! Linker settings for the command.

use std::env;
use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("ENV") == "msvc" {
        // The main thread's stack is otherwise 1 MiB there.
        println!("cargo::rustc-link-arg-bins=/STACK:{}", 8 << 20);
    }
    // With `dynamic-backends`, ggml's libraries are found as its plugins are: beside the program,
    // or else where they were built.
    if let (Some(_), Some(package)) =
        (env::var_os("DEP_GGML_TORCH_PLUGINS"), env::var_os("DEP_GGML_TORCH_CMAKE"))
        && target("FAMILY") == "unix"
    {
        let beside = if target("VENDOR") == "apple" { "@executable_path" } else { "$ORIGIN" };
        for folder in [Path::new(beside)].into_iter().chain(Path::new(&package).parent()) {
            println!("cargo::rustc-link-arg-bins=-Wl,-rpath,{}", folder.display());
        }
    }
}
