//! Passes on where ggml was installed. Cargo tells only a direct dependent.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let passed_on = [("DEP_LLAMA_GGML_CMAKE_DIR", "cmake"), ("DEP_LLAMA_BACKENDS_DIR", "plugins")];
    for (variable, key) in passed_on {
        if let Ok(folder) = std::env::var(variable) {
            println!("cargo::metadata={key}={folder}");
        }
    }
}
