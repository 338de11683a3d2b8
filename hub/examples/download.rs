//! Prints where a model is, after downloading it if need be.
//!
//! `cargo run -p ggml-torch-hub --example download -- openai/whisper-tiny`

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args_os().nth(1).ok_or("usage: download OWNER/NAME")?;
    println!("{}", ggml_torch_hub::resolve(model)?.display());
    Ok(())
}
