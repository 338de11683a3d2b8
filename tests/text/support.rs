//! Tokenizers and tiny models that the tests make.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use ggml_torch::Context;
use ggml_torch::checkpoint::{Checkpoint, save_safetensors};
use ggml_torch::model::{ConvertOptions, FileType, convert};
use ggml_torch::nn::StateDict;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

pub const ASCII: &[&str] = &[
    " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "3", "4567", "a", "he", "Hello", "THE", "'s",
    "'LL", "'", ".", ",", "!", "(", "/", "$", "=", "`", "_", "~",
];
pub const UNICODE: &[&str] = &["é", "Ü", "я", "歪", "の", "한", "ក", "ა", "½", "，", "“", "🦀"];

/// Seeded texts of up to 12 of the `parts`.
pub fn texts(parts: &[&str], count: usize) -> Vec<String> {
    let mut rng = Pcg64::seed_from_u64(1);
    let mut text =
        || (0..rng.random_range(0..12)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
    (0..count).map(|_| text()).collect()
}

/// A `tokenizer.json` in which any two neighbours can merge, so that every cut of a text shows.
#[derive(Clone)]
pub struct Spec(pub Value);

impl Spec {
    fn new(mut vocab: Vec<String>, alphabet: &BTreeSet<String>, byte_fallback: bool) -> Self {
        let pairs =
            alphabet.iter().flat_map(|left| alphabet.iter().map(move |right| [left, right]));
        // Vocabularies without a pre-tokenizer still keep line ends apart from the rest.
        let mut merges = Vec::from_iter(pairs.filter(|[a, b]| (*a == "\n") == (*b == "\n")));
        merges.shuffle(&mut Pcg64::seed_from_u64(2));
        vocab.extend(merges.iter().map(|[left, right]| format!("{left}{right}")));
        let vocab: Value = vocab.into_iter().zip(0..).collect();
        Self(json!({
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": byte_fallback},
        }))
    }

    /// Byte-level BPE that splits text with `pattern`.
    pub fn byte_level(pattern: &str) -> Self {
        let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..);
        let spell = |byte: u8| match (0..=255).filter(|b| !is_printable(b)).position(|b| b == byte)
        {
            Some(index) => char::from_u32(0x100 + index as u32).unwrap().to_string(),
            None => char::from(byte).to_string(),
        };
        let alphabet =
            [ASCII, UNICODE, &["\u{301}"]].concat().concat().bytes().map(spell).collect();
        Self::new((0..=255).map(spell).collect(), &alphabet, false)
            .with("decoder", to_bytes(false))
            .splits(&[pattern])
    }

    /// BPE that writes spaces and unknown characters as SentencePiece does.
    pub fn pieces(add_space: bool) -> Self {
        let known = ASCII.concat().replace(' ', "\u{2581}") + "é歪";
        let alphabet: BTreeSet<String> = known.chars().map(String::from).collect();
        let special = ["<unk>", "<s>", "</s>"];
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let vocab = special.map(String::from).into_iter().chain(bytes).chain(alphabet.clone());
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "\u{2581}")];
        let mut decoders = vec![
            replace("\u{2581}", " "),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        if add_space {
            normalizers.push(json!({"type": "Prepend", "prepend": "\u{2581}"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        Self::new(vocab.collect(), &alphabet, true)
            .with("normalizer", json!({"type": "Sequence", "normalizers": normalizers}))
            .with("decoder", json!({"type": "Sequence", "decoders": decoders}))
            .added(&special, true)
            .frame(&["<s>"], &[])
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.0[key] = value;
        self
    }

    pub fn splits(self, patterns: &[&str]) -> Self {
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps = Vec::from_iter(patterns.iter().map(split).chain([to_bytes(false)]));
        self.with("pre_tokenizer", json!({"type": "Sequence", "pretokenizers": steps}))
    }

    pub fn added(mut self, texts: &[&str], special: bool) -> Self {
        for text in texts {
            let next = self.size();
            let id = self.0["model"]["vocab"]
                .as_object_mut()
                .unwrap()
                .entry(*text)
                .or_insert(next.into());
            let token = json!({"id": id, "content": text, "special": special, "normalized": false,
                               "single_word": false, "lstrip": false, "rstrip": false});
            self.0["added_tokens"].as_array_mut().unwrap().push(token);
        }
        self
    }

    /// With these tokens around every text.
    pub fn frame(self, before: &[&str], after: &[&str]) -> Self {
        let piece = |text: &&str| json!({"SpecialToken": {"id": text, "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let single =
            Vec::from_iter(before.iter().map(piece).chain([text]).chain(after.iter().map(piece)));
        let entry = |&text: &&str| {
            (text.to_owned(), json!({"id": text, "ids": [self.id(text)], "tokens": [text]}))
        };
        let tokens: Value = before.iter().chain(after).map(entry).collect();
        let template = json!({"type": "TemplateProcessing", "single": single, "pair": single,
                              "special_tokens": tokens});
        self.with("post_processor", template)
    }

    pub fn id(&self, text: &str) -> u32 {
        self.0["model"]["vocab"][text].as_u64().unwrap() as u32
    }

    fn size(&self) -> usize {
        self.0["model"]["vocab"].as_object().unwrap().len()
    }

    /// A model of one layer with this tokenizer and `tokenizer_config`.
    pub fn folder(&self, tokenizer_config: &Value) -> TempDir {
        let config = json!({
            "model_type": "llama", "vocab_size": self.size() + 3, "hidden_size": 8,
            "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
            "max_position_embeddings": 64, "tie_word_embeddings": true,
        });
        let folder = folder_with(&[
            ("config.json", &config.to_string()),
            ("tokenizer.json", &self.0.to_string()),
            ("tokenizer_config.json", &tokenizer_config.to_string()),
        ]);
        let (ctx, mut state) = (Context::cpu().unwrap(), StateDict::new());
        state.insert("model.embed_tokens.weight", ctx.ones((self.size() + 3, 8)));
        for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            state.insert(format!("model.{norm}.weight"), ctx.ones(8));
        }
        let attention = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}"));
        for name in
            attention.into_iter().chain(["gate", "up", "down"].map(|name| format!("mlp.{name}")))
        {
            state.insert(format!("model.layers.0.{name}_proj.weight"), ctx.zeros((8, 8)));
        }
        save_safetensors(folder.path().join("model.safetensors"), &state).unwrap();
        folder
    }
}

pub fn to_bytes(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex})
}

pub fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

/// The GGUF file that `convert` makes of `folder`.
pub fn converted(folder: &TempDir) -> PathBuf {
    let path = folder.path().join("converted/model.gguf");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let (ctx, source) = (Context::cpu().unwrap(), Checkpoint::open(folder).unwrap());
    convert(&ctx, &source, &path, &ConvertOptions::new(FileType::F32)).unwrap();
    path
}

/// What `action` logs on this thread.
pub fn warnings(action: impl FnOnce()) -> String {
    thread_local!(static LOGGED: RefCell<String> = RefCell::default());
    struct Recorder;
    impl log::Log for Recorder {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            LOGGED.with_borrow_mut(|all| *all += &format!("{}\n", record.args()));
        }

        fn flush(&self) {}
    }
    // Only the first call sets it.
    log::set_logger(&Recorder).ok();
    log::set_max_level(log::LevelFilter::Warn);
    LOGGED.take();
    action();
    LOGGED.take()
}
