//! What a GGUF file says of the network and its tokenizer.

use ggml_torch::checkpoint::Metadata;

use crate::network::{CONTEXT, EPS, HEADS, HIDDEN, LAYERS, ROPE_BASE, WIDTH};

pub fn metadata() -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", "llama");
    let counts = [
        ("block_count", LAYERS),
        ("context_length", CONTEXT),
        ("embedding_length", WIDTH),
        ("feed_forward_length", HIDDEN),
        ("attention.head_count", HEADS),
    ];
    for (key, count) in counts {
        metadata.insert(format!("llama.{key}"), count as u32);
    }
    metadata.insert("llama.attention.layer_norm_rms_epsilon", EPS);
    metadata.insert("llama.rope.freq_base", ROPE_BASE);

    // A SentencePiece vocabulary whose only piece is the space, so all else falls back to bytes.
    let [normal, unknown, control, byte] = [1, 2, 3, 6];
    let named = [("<unk>", unknown), ("<s>", control), ("</s>", control), ("\u{2581}", normal)];
    let bytes = (0..=u8::MAX).map(|value| (format!("<0x{value:02X}>"), byte));
    let (tokens, kinds): (Vec<String>, Vec<i32>) =
        named.map(|(text, kind)| (text.to_owned(), kind)).into_iter().chain(bytes).unzip();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.ggml.add_space_prefix", false);
    metadata
}
