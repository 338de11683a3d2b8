//! `#[derive(Module)]` for ggml-torch.
