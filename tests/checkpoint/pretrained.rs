//! A module with its config and tokenizer, as one file.

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf, save_pretrained};
use ggml_torch::model::{FileType, Model};
use ggml_torch::nn::{Embedding, Linear, Module};
use ggml_torch::text::{Chat, Tokenizer};
use ggml_torch::{DType, Tensor};
use serde_json::{Value, json};

use crate::support::*;

#[derive(Module)]
struct Odd {
    table: Embedding,
    head: Linear,
    #[module(rename = "a.name.that.is.far.longer.than.the.sixty.three.bytes.which.ggml.takes.0")]
    deep: Tensor,
    #[module(
        buffer,
        rename = "a.name.that.is.far.longer.than.the.sixty.three.bytes.which.ggml.takes.1"
    )]
    mask: Tensor,
    #[module(rename = "ggml_torch.tensor.2")]
    deep_again: Tensor,
    #[module(buffer)]
    counts: Vec<Tensor>,
}

fn odd() -> Odd {
    let (mut table, mut head) = (Embedding::new(&CTX, 5, 32), Linear::new(&CTX, 32, 5));
    table.weight = table.weight.to(DType::Q8_0);
    head.weight = table.weight.clone();
    let deep = CTX.randn((2, 1, 3, 2, 2, 4));
    let mask = CTX.randn((2, 1, 2, 3, 3)).gt(0.0);
    let large = CTX.tensor(&[i64::MAX, -1], 2).unwrap();
    let counts =
        vec![large, CTX.new_i32(7), CTX.zeros((2, 0, 1, 1, 3)), CTX.randn(3).to(DType::BF16)];
    Odd { table, head, deep_again: deep.clone(), deep, mask, counts }
}

#[test]
fn any_module_and_config_reopen_whole() {
    let config = json!({
        "sizes": [1, -2, 0.1, null, "four", [true, {}]],
        "nested": { "none": null, "a.b": { "é\n": u64::MAX }, "empty": [] },
    });
    let (folder, saved) = (scratch(), odd());
    let path = folder.path().join("odd.gguf");
    assert_eq!(warnings(|| save_pretrained(&path, &saved, &config, None).unwrap()), "");
    assert_eq!(crate::llama_cpp::tensors_that_ggml_reads(&path), Some(8));

    let file = Checkpoint::open(&path).unwrap();
    assert_eq!((file.config::<Value>().unwrap(), file.architecture().unwrap()), (config, "Odd"));
    assert_refused(Tokenizer::open(&path), "no tokenizer");
    let (state, mut loaded) = (file.state_dict(&CTX).unwrap(), odd());
    assert_eq!(state.len(), saved.state_dict().len());
    for (key, tensor) in saved.state_dict().iter() {
        assert_eq!((state[key].dtype(), &state[key]), (tensor.dtype(), tensor), "{key}");
    }
    loaded.load_state_dict(&state).unwrap();
    assert_eq!(loaded.parameters().len(), 3);
    // The file that is being read can be replaced.
    save_pretrained(&path, &loaded, &(), None).unwrap();
    assert_eq!(Checkpoint::open(&path).unwrap().state_dict(&CTX).unwrap().len(), state.len());
}

#[test]
fn any_tokenizer_reopens_whole() {
    let unigram = scratch();
    let added = |id: u32, content: &str, special: bool| {
        json!({ "id": id, "content": content, "special": special, "lstrip": true, "rstrip": false,
            "single_word": false, "normalized": false })
    };
    let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" });
    let pieces =
        ["<unk>", "▁", "▁he", "llo", "h", "e", "l", "o", "t", "r"].map(|p| json!([p, -1.5]));
    let json = json!({
        "added_tokens": [added(0, "<unk>", true), added(10, "<sep>", true), added(11, "ther", false)],
        "normalizer": { "type": "Lowercase" }, "pre_tokenizer": spaces, "decoder": spaces,
        "model": { "type": "Unigram", "unk_id": 0, "vocab": pieces },
    });
    std::fs::write(unigram.path().join("tokenizer.json"), json.to_string()).unwrap();

    let data = fixture("..");
    let others = ["text/chat", "text/chat/vocab.gguf", "text/sentencepiece", "embedding/bert"];
    let others =
        others.into_iter().chain(["text/sentencepiece/vocab.gguf", "embedding/bert/model.gguf"]);
    for source in others.map(|name| data.join(name)).chain([unigram.path().to_owned()]) {
        let (saved, folder) = (Tokenizer::open(&source).unwrap(), scratch());
        save_pretrained(folder.path().join("one.gguf"), &odd(), &(), Some(&saved)).unwrap();
        let [saved, loaded] = [saved, Tokenizer::open(folder.path()).unwrap()].map(|tokenizer| {
            let ids =
                tokenizer.encode("Hello there <sep> <|im_end|></s>[SEP] 東京  é", true).unwrap();
            let chat = tokenizer.encode_chat(Chat::new().push("user", "Hi <|im_end|>")).ok();
            (tokenizer.decode(&ids).unwrap(), ids, chat, tokenizer.end_tokens().to_vec())
        });
        assert_eq!(loaded, saved, "{source:?}");
    }
}

#[test]
fn every_built_in_model_reopens_and_converts() {
    for name in models() {
        let (source, folder) = (Checkpoint::open(fixture(&name)).unwrap(), scratch());
        let (model, path) = (Model::open(&CTX, fixture(&name)).unwrap(), folder.path().join("one"));
        save_pretrained(&path, model.module(), &source.config::<Value>().unwrap(), None).unwrap();
        assert_matches(&path, &name, 1e-4);
        assert_eq!(Model::open(&CTX, &path).unwrap().end_tokens(), model.end_tokens(), "{name}");
        assert_matches(converted(&path, FileType::F32, &folder), &name, 1e-4);
    }
}

#[test]
fn what_would_not_reopen_is_refused() {
    let folder = scratch();
    let path = folder.path().join("odd.gguf");
    assert_refused(save_pretrained(&path, &odd(), &[1.0, f32::INFINITY], None), "[1]");
    assert!(!path.exists());

    let tokenizer = Tokenizer::open(fixture("../text/chat")).unwrap();
    save_pretrained(&path, &odd(), &json!({ "width": "wide" }), Some(&tokenizer)).unwrap();
    let file = Gguf::open(&path).unwrap();
    assert_refused(file.config::<std::collections::HashMap<String, usize>>(), "width");
    let edited = |edit: &dyn Fn(&mut Metadata)| {
        let (mut metadata, other) = (file.metadata().clone(), folder.path().join("other.gguf"));
        edit(&mut metadata);
        save_gguf(&other, &metadata, &file.state_dict(&CTX).unwrap()).unwrap();
        Tokenizer::open(other)
    };
    edited(&|_| ()).unwrap();
    let version = "ggml_torch.pretrained.version";
    assert_refused(edited(&|keys| drop(keys.insert(version, 2_u32))), "version 2");
    assert_refused(
        edited(&|keys| drop(keys.insert("tokenizer.huggingface.json", "{}"))),
        "checksum",
    );

    // The true sizes of the tensor of six dimensions, with one of them changed.
    let mut bytes = std::fs::read(&path).unwrap();
    let sizes = [2_u64, 1, 3, 2, 2, 4].map(u64::to_le_bytes).concat();
    let at = bytes.windows(sizes.len()).position(|window| window == sizes).unwrap();
    bytes[at] = 9;
    std::fs::write(folder.path().join("damaged.gguf"), bytes).unwrap();
    assert_refused(Gguf::open(folder.path().join("damaged.gguf")), "damaged");
}
