//! Serves a model of your own: here, the transformer that `custom_transformer.rs` declares.
//!
//! `cargo run --release -p ggml-torch-serve --example own_model -- MODEL.gguf [ADDRESS]`

#[path = "../../examples/custom_transformer.rs"]
#[allow(dead_code)]
mod custom_transformer;

use ggml_torch::checkpoint::Gguf;
use ggml_torch::text::Tokenizer;
use ggml_torch_serve::Server;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let file = Gguf::open(args.next().ok_or("usage: own_model GGUF [ADDRESS]")?)?;
    let address = args.next().unwrap_or("127.0.0.1:8080".into());
    let model = custom_transformer::load(&file)?;

    let tokenizer = Tokenizer::from_metadata(file.metadata())?;
    let server = Server::new(model, &tokenizer).start(address)?;
    eprintln!("listening on http://{}", server.address());
    Ok(server.wait()?)
}
