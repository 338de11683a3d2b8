//! The tokens that end a generation by their spelling, as llama.cpp knows them. Many checkpoints
//! declare only one of those that they use.

/// These end a turn or a text, and are control tokens whatever a checkpoint calls them.
const TURN_ENDS: [&str; 21] = [
    "<|eot_id|>",
    "<|im_end|>",
    MESSAGE_END,
    "<end_of_turn>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<\u{FF5C}end\u{2581}of\u{2581}sentence\u{FF5C}>",
    "<end_of_utterance>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
];

/// These end an infill: padding, and the start of the next repository or file.
const INFILL_ENDS: [&str; 11] = [
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];

/// An end only as a control token: many vocabularies have it as the HTML tag.
const SEQUENCE_END: &str = "</s>";

pub(super) const MESSAGE_END: &str = "<|end|>";

pub(super) fn ends_a_turn(text: &str) -> bool {
    TURN_ENDS.contains(&text)
}

/// Whether an entry that is spelled `text` may be an end marker.
pub(super) fn is_candidate(text: &str, is_control: bool) -> bool {
    text.starts_with(['<', '[', '_'])
        && (ends_a_turn(text) || INFILL_ENDS.contains(&text) || is_control && text == SEQUENCE_END)
}

/// The [candidates](is_candidate) of one vocabulary, with their ids.
pub(super) struct EndMarkers<'a>(Vec<(&'a str, u32)>);

impl<'a> EndMarkers<'a> {
    /// Each entry is a spelling, an id, and whether it is a control token.
    pub fn among(entries: impl Iterator<Item = (&'a str, u32, bool)>) -> Self {
        let found = entries.filter(|&(text, _, is_control)| is_candidate(text, is_control));
        Self(found.map(|(text, id, _)| (text, id)).collect())
    }

    fn id(&self, text: &str) -> Option<u32> {
        self.0.iter().find(|marker| marker.0 == text).map(|marker| marker.1)
    }

    /// `<|end|>`, in the Harmony format and its like, where it parts the messages of one turn.
    pub fn message_separator(&self) -> Option<u32> {
        let has = |texts: [&str; 2]| texts.iter().any(|text| self.id(text).is_some());
        let is_harmony = has(["<|call|>", "<|calls|>"]) && has(["<|return|>", "<|flush|>"]);
        self.id(MESSAGE_END).filter(|_| is_harmony)
    }

    /// `declared` and then the markers, each once.
    pub fn after(&self, declared: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let spellings = TURN_ENDS.iter().chain(&INFILL_ENDS).chain(&[SEQUENCE_END]);
        let separator = self.message_separator();
        let markers =
            spellings.filter_map(|text| self.id(text)).filter(|&id| Some(id) != separator);
        let unique: indexmap::IndexSet<u32> = declared.into_iter().chain(markers).collect();
        unique.into_iter().collect()
    }
}
