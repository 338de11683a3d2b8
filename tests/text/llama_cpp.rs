//! llama.cpp's own tokenizer, as the oracle for GGUF files.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::sync::Once;

use ggml_torch::checkpoint::{Gguf, Metadata, save_gguf};
use ggml_torch::nn::StateDict;
use ggml_torch::text::Tokenizer;
use llama_cpp_sys_2::*;
use serde_json::json;

use crate::support::{ASCII, LLAMA3, Spec, UNICODE, converted, texts};

pub struct Vocabulary(*mut llama_model);

impl Vocabulary {
    pub fn open(path: &Path) -> Self {
        extern "C" fn discard(_: ggml_log_level, _: *const c_char, _: *mut c_void) {}
        static START: Once = Once::new();
        // SAFETY: this runs once, before any other call of llama.cpp, and the callback does nothing.
        START.call_once(|| unsafe {
            ggml_torch::Context::cpu().unwrap().backends();
            llama_log_set(Some(discard), std::ptr::null_mut());
        });
        let name = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the name outlives the call.
        let model = unsafe {
            let mut settings = llama_model_default_params();
            settings.vocab_only = true;
            llama_model_load_from_file(name.as_ptr(), settings)
        };
        assert!(!model.is_null(), "llama.cpp refused {path:?}");
        Self(model)
    }

    /// llama.cpp's reading of `metadata`, and ours.
    pub fn and_ours(metadata: &Metadata) -> (Self, Tokenizer) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("vocab.gguf");
        save_gguf(&path, metadata, &StateDict::new()).unwrap();
        (Self::open(&path), Tokenizer::open(&path).unwrap())
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = vec![0; text.len() + 8];
        // SAFETY: the model lives, and both lengths are those of their buffers.
        let count = unsafe {
            let (vocab, length) = (llama_model_get_vocab(self.0), text.len() as i32);
            llama_tokenize(
                vocab,
                text.as_ptr().cast(),
                length,
                ids.as_mut_ptr(),
                length + 8,
                true,
                true,
            )
        };
        ids[..count as usize].iter().map(|&id| id as u32).collect()
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        // SAFETY: the model lives, and each id is in its vocabulary.
        unsafe {
            let vocab = llama_model_get_vocab(self.0);
            let ids = (0..llama_vocab_n_tokens(vocab)).filter(|&id| llama_vocab_is_eog(vocab, id));
            ids.map(|id| id as u32).collect()
        }
    }
}

impl Drop for Vocabulary {
    fn drop(&mut self) {
        // SAFETY: the model was loaded, and is not used again.
        unsafe { llama_model_free(self.0) }
    }
}

pub fn metadata_of(spec: &Spec) -> Metadata {
    let folder = spec.folder(&json!({"bos_token": "<s>", "eos_token": "<s>"}));
    Gguf::open(converted(&folder)).unwrap().metadata().clone()
}

#[test]
fn every_pre_tokenizer_gives_the_ids_of_llama_cpp() {
    // llama.cpp's patterns for these know only ASCII's letter cases.
    let cased = "tekken gpt-4o llama4 kanana2 talkie minimax-m2";
    let others = "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling olmo mpt \
        smollm starcoder refact codeshell exaone minerva-7b mellum2 command-r llama-bpe llama3 \
        llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 glm4 glm5 dbrx smaug-bpe chatglm-bpe qwen2 \
        deepseek-r1-qwen kormo f2llmv2 stablelm2 megrez hunyuan solar-open grok-2 qwen35 deepseek-v3 \
        hunyuan-dense joyai-llm hy_v4 deepseek-coder deepseek-llm bailingmoe bailingmoe2 llada-moe \
        seed-coder bloom poro-chat gpt3-finnish viking chameleon falcon default";
    let mut metadata = metadata_of(&Spec::byte_level(LLAMA3).added(&["<s>"], true));
    metadata.remove("tokenizer.ggml.add_bos_token");
    for (names, parts) in [(cased, ASCII.to_vec()), (others, [ASCII, UNICODE].concat())] {
        for name in names.split_whitespace() {
            metadata.insert("tokenizer.ggml.pre", name);
            let (theirs, ours) = Vocabulary::and_ours(&metadata);
            let decomposed = (name == "qwen35").then(|| "he\u{301}a \u{301}".to_owned());
            for text in texts(&parts, 150).into_iter().chain(decomposed) {
                assert_eq!(
                    ours.encode(&text, true).unwrap(),
                    theirs.encode(&text),
                    "{name}: {text:?}"
                );
            }
        }
    }
}

#[test]
fn pieces_with_merges_and_the_keys_around_a_text_are_read_as_in_llama_cpp() {
    let with_merges = metadata_of(&Spec::pieces(false).added(&["<turn|>"], true));
    assert_eq!(with_merges.require::<&str>("tokenizer.ggml.model").unwrap(), "gemma4");
    for mut metadata in [with_merges, metadata_of(&Spec::pieces(true))] {
        metadata.insert("tokenizer.ggml.add_bos_token", false);
        metadata.insert("tokenizer.ggml.add_eos_token", true);
        let (theirs, ours) = Vocabulary::and_ours(&metadata);
        for text in texts(&[ASCII, UNICODE, &["<turn|>", "</s>"]].concat(), 300) {
            assert_eq!(ours.encode(&text, true).unwrap(), theirs.encode(&text), "{text:?}");
        }
    }
}

#[test]
fn the_chat_markers_of_phi_3_swallow_spaces_as_in_llama_cpp() {
    let markers = ["<|endoftext|>", "<|user|>", "<|end|>"];
    let mut metadata = metadata_of(&Spec::pieces(true).added(&markers, true));
    metadata.remove("tokenizer.ggml_torch.overrides").unwrap();
    metadata.insert("general.name", "Phi3");
    let (theirs, ours) = Vocabulary::and_ours(&metadata);
    for text in texts(&[&[" ", "\n", "a", "</s>"], &markers[..]].concat(), 100) {
        assert_eq!(ours.encode(&text, true).unwrap(), theirs.encode(&text), "{text:?}");
    }
}
