//! What a checkpoint says about the use of its vocabulary.

use std::collections::BTreeMap;

/// The roles that a token can have: the name in transformers and in templates, and the GGUF key.
pub(super) const ROLES: [(&str, &str); 4] = [
    (BOS, "tokenizer.ggml.bos_token_id"),
    (EOS, "tokenizer.ggml.eos_token_id"),
    (UNKNOWN, "tokenizer.ggml.unknown_token_id"),
    ("pad_token", "tokenizer.ggml.padding_token_id"),
];
pub(super) const BOS: &str = "bos_token";
pub(super) const EOS: &str = "eos_token";
pub(super) const UNKNOWN: &str = "unk_token";

/// The names of the chat templates that transformers chooses by itself.
pub(super) const DEFAULT_TEMPLATE: &str = "default";
pub(super) const TOOL_TEMPLATE: &str = "tool_use";

#[derive(Clone, Debug, Default)]
pub(super) struct Conventions {
    /// The text of the token that has each of the [`ROLES`].
    pub roles: BTreeMap<&'static str, String>,
    /// Whether a text starts with the BOS token. `None` leaves it to the post-processor.
    pub add_bos: Option<bool>,
    /// Whether a text ends with the EOS token, whatever the post-processor does.
    pub add_eos: bool,
    /// Ids that the checkpoint declares to end a generation.
    pub end_tokens: Vec<u32>,
    /// The source of each chat template, by name.
    pub chat_templates: BTreeMap<String, String>,
}
