//! What `convert` writes, as llama.cpp reads it.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::sync::Once;

use ggml_torch::checkpoint::{Array, Gguf, Value};
use ggml_torch::model::{FileType, Model};
use ggml_torch::nn::StateDict;
use llama_cpp_sys_2::*;

use crate::support::*;

fn start(path: &Path) -> CString {
    extern "C" fn discard(_: ggml_log_level, _: *const c_char, _: *mut c_void) {}
    static START: Once = Once::new();
    // SAFETY: this runs once, before any other call of llama.cpp, and the callback does nothing.
    START.call_once(|| unsafe {
        CTX.backends();
        llama_log_set(Some(discard), std::ptr::null_mut());
        llama_backend_init();
    });
    CString::new(path.to_str().unwrap()).unwrap()
}

/// A row for each token.
fn their_logits(path: &Path, tokens: &[u32]) -> Vec<f32> {
    let (name, count) = (start(path), tokens.len());
    // SAFETY: each object is checked, used while it lives, and freed; the batch has `count` slots.
    unsafe {
        let mut settings = llama_model_default_params();
        settings.n_gpu_layers = 0;
        let model = llama_model_load_from_file(name.as_ptr(), settings);
        assert!(!model.is_null(), "llama.cpp refused {path:?}");
        let mut settings = llama_context_default_params();
        (settings.n_ctx, settings.n_threads, settings.n_threads_batch) = (32, 1, 1);
        (settings.type_k, settings.type_v) = (GGML_TYPE_F32, GGML_TYPE_F32);
        settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        let context = llama_init_from_model(model, settings);
        assert!(!context.is_null());

        let mut ids = Vec::from_iter(tokens.iter().map(|&id| id as i32));
        let (mut batch, mut all) =
            (llama_batch_get_one(ids.as_mut_ptr(), count as i32), vec![1; count]);
        batch.logits = all.as_mut_ptr();
        assert_eq!(llama_decode(context, batch), 0);
        let width = llama_vocab_n_tokens(llama_model_get_vocab(model)) as usize;
        let logits = std::slice::from_raw_parts(llama_get_logits(context), count * width).to_vec();
        llama_free(context);
        llama_model_free(model);
        logits
    }
}

/// The pooled embedding of a short text, in llama.cpp's own tokens.
pub fn their_embedding(path: &Path, text: &str) -> Vec<f32> {
    let (name, mut ids) = (start(path), [0; 64]);
    // SAFETY: each object is checked, used while it lives, and freed; `ids` has 64 slots.
    unsafe {
        let model = llama_model_load_from_file(name.as_ptr(), llama_model_default_params());
        assert!(!model.is_null(), "llama.cpp refused {path:?}");
        let mut settings = llama_context_default_params();
        (settings.embeddings, settings.n_threads, settings.n_threads_batch) = (true, 1, 1);
        let context = llama_init_from_model(model, settings);
        assert!(!context.is_null());

        let (vocab, length) = (llama_model_get_vocab(model), text.len() as i32);
        let count =
            llama_tokenize(vocab, text.as_ptr().cast(), length, ids.as_mut_ptr(), 64, true, true);
        assert_eq!(llama_encode(context, llama_batch_get_one(ids.as_mut_ptr(), count)), 0);
        let (pooled, width) = (llama_get_embeddings_seq(context, 0), llama_model_n_embd(model));
        assert!(!pooled.is_null());
        let embedding = std::slice::from_raw_parts(pooled, width as usize).to_vec();
        llama_free(context);
        llama_model_free(model);
        embedding
    }
}

fn their_conversion(source: &Path, target: &Path, file_type: u32) {
    let (source, target) = (start(source), start(target));
    // SAFETY: the names and the settings outlive the call.
    let status = unsafe {
        let mut settings = llama_model_quantize_default_params();
        (settings.ftype, settings.nthread) = (file_type as llama_ftype, 1);
        llama_model_quantize(source.as_ptr(), target.as_ptr(), &settings)
    };
    assert_eq!(status, 0);
}

#[test]
fn llama_cpp_gives_the_logits_of_transformers_or_convert_says_why_not() {
    let mut warned = Vec::new();
    // llama.cpp takes Phi-3's long factors whenever the capacity is large, and it is at least 256.
    for name in models().into_iter().filter(|name| name != "phi3-short") {
        let (folder, expected) = (scratch(), Expected::of(&name));
        if warnings(|| drop(converted(fixture(&name), FileType::F32, &folder)))
            .contains("llama.cpp")
        {
            warned.push(name);
            continue;
        }
        let logits = their_logits(&folder.path().join("f32.gguf"), &expected.tokens);
        // ggml takes GELU from a table of F16 values.
        let tolerance = if name.starts_with('g') { 1e-2 } else { 1e-4 };
        assert!(expected.error(&logits) < tolerance, "{name}: {}", expected.error(&logits));
    }
    warned.sort();
    let beyond_llama_cpp = "gpt2-layer-scale mamba2-limited mistral-window phi3-window \
        qwen2-window-yarn qwen3-moe-mixed qwen3-next-mixed";
    assert_eq!(warned.join(" "), beyond_llama_cpp);
}

#[test]
fn a_file_in_other_spellings_is_converted_to_those_of_llama_cpp() {
    let odd = edited_gguf("qwen2", |metadata, _| {
        metadata.insert("general.alignment", 24_u32);
        metadata.insert("qwen2.block_count", 2_u64);
        metadata.insert("qwen2.attention.head_count_kv", vec![2_i64, 2]);
        metadata.insert("qwen2.rope.freq_base", 1e6_f64);
        metadata.insert("x.nested", Value::Array(Array::Array(vec![Array::U8(vec![1])])));
    });
    let (folder, expected) = (scratch(), Expected::of("qwen2"));
    let logits = their_logits(&converted(&odd, FileType::F32, &folder), &expected.tokens);
    assert!(expected.error(&logits) < 1e-4);
}

/// The fixture with a width of 256, so that some of its rows are whole blocks of every type.
fn widened(name: &str) -> tempfile::TempDir {
    edited_gguf(name, |metadata, state| {
        let architecture = metadata.require::<String>("general.architecture").unwrap();
        let lengths = ["embedding", "feed_forward", "attention.key", "attention.value"];
        for key in lengths.map(|key| format!("{architecture}.{key}_length")) {
            if let Some(length) = metadata.get::<u32>(&key).unwrap() {
                metadata.insert(key, length * 8);
            }
        }
        CTX.manual_seed(0);
        let wide = state.iter().map(|(key, tensor)| {
            let mut sizes = Vec::from_iter(tensor.sizes().iter().map(|size| size * 8));
            let counts = ["token_embd", "position_embd", "output.", "gate_inp", "_exps"];
            if counts.iter().any(|name| key.contains(name)) && !key.contains("attn") {
                sizes[0] /= 8;
            }
            (key, CTX.randn(sizes) * 0.05 + if key.ends_with("norm.weight") { 1.0 } else { 0.0 })
        });
        *state = StateDict::from_iter(wide);
    })
}

#[test]
fn every_type_has_the_tensors_that_llama_quantize_writes_and_both_run_it_alike() {
    use FileType::*;
    let all = [F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K_M, Q5_K_M, Q6_K];
    for (name, types) in [("qwen2", &all[..]), ("gpt2", &[Q4_K_M]), ("mixtral", &[Q4_K_M, Q5_K_M])]
    {
        let (source, folder) = (widened(name), scratch());
        for &file_type in types {
            let (path, other) =
                (converted(&source, file_type, &folder), folder.path().join("other"));
            let ours = Gguf::open(&path).unwrap();
            let id = ours.metadata().require("general.file_type").unwrap();
            their_conversion(&source.path().join("model.gguf"), &other, id);
            let theirs = Gguf::open(&other).unwrap().state_dict(&CTX).unwrap();
            for (key, tensor) in ours.state_dict(&CTX).unwrap().iter() {
                assert_eq!(tensor.dtype(), theirs[key].dtype(), "{name} {file_type} {key}");
                assert!(*tensor == theirs[key], "{name} {file_type} {key}");
            }

            // Each rounds activations to 8 bits in its own way.
            let (a, b) =
                (logits(&Model::open(&CTX, &path).unwrap(), &[1, 2]), their_logits(&path, &[1, 2]));
            let error = a.iter().zip(&b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
            assert!(error.unwrap() < 0.1, "{name} {file_type}: {error:?}");
        }
    }
}

/// How many tensors ggml's own reader finds, or `None` if it refuses the file.
pub fn tensors_that_ggml_reads(path: &Path) -> Option<i64> {
    let name = start(path);
    // SAFETY: the header is checked, read while it lives, and freed.
    unsafe {
        let params = gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() };
        let header = std::ptr::NonNull::new(gguf_init_from_file(name.as_ptr(), params))?.as_ptr();
        let count = gguf_get_n_tensors(header);
        gguf_free(header);
        Some(count)
    }
}
