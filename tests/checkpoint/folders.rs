//! Finding and reading the files of a Hugging Face folder.

use std::fs;

use ggml_torch::checkpoint::Checkpoint;
use serde_json::{Value, json};

use crate::support::{assert_refused, copy_of, fixture, scratch};

#[test]
fn a_folder_opens_by_itself_or_by_one_of_its_files() {
    for name in ["gpt2", "gpt2/config.json", "gpt2/model.safetensors"] {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        assert_eq!(checkpoint.folder().unwrap(), fixture("gpt2"));
        assert_eq!(checkpoint.architecture().unwrap(), "gpt2");
        assert_eq!(checkpoint.tensor("transformer.wte.weight").unwrap().sizes(), [48, 32]);
    }
}

#[test]
fn a_folder_with_one_gguf_file_is_that_file() {
    let folder = scratch();
    fs::copy(fixture("gpt2/model.gguf"), folder.path().join("a.gguf")).unwrap();
    fs::write(folder.path().join("._a.gguf"), "left by macOS").unwrap();
    assert!(Checkpoint::open(folder.path()).unwrap().gguf().is_some());
    fs::write(folder.path().join("b.GGUF"), "").unwrap();
    assert_refused(Checkpoint::open(folder.path()), r#"["a.gguf", "b.GGUF"]"#);
}

#[test]
fn config_json_may_be_as_python_and_windows_write_it() {
    let folder = copy_of("gpt2");
    let text =
        "\u{feff}{\r\n\"a\": [-Infinity, NaN],\r\n\"b\": \"\\\"NaN\\\\\", \"c\": Infinity}\r\n";
    fs::write(folder.path().join("config.json"), text).unwrap();
    let config: Value = Checkpoint::open(folder.path()).unwrap().config().unwrap();
    assert_eq!((&config["a"][1], &config["b"]), (&Value::Null, &json!("\"NaN\\")));
    assert_eq!(config["c"].as_f64().unwrap() as f32, f32::INFINITY);
}

#[test]
fn folders_without_readable_weights_say_why() {
    for (file, cause) in [
        ("pytorch_model.bin", "safetensors.torch.save_file"),
        ("adapter_config.json", "LoRA adapter"),
        ("README.md", "neither model.safetensors nor"),
    ] {
        let folder = scratch();
        fs::write(folder.path().join(file), "").unwrap();
        assert_refused(Checkpoint::open(folder.path()), cause);
    }
}

#[test]
fn damaged_files_say_why() {
    let whole = fs::read(fixture("gpt2/model.safetensors")).unwrap();
    let header = br#"{"w":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[0,1]}}"#;
    let float8 = [&(header.len() as u64).to_le_bytes()[..], header, &[0]].concat();
    let cases: [(_, &[u8], _); 8] = [
        ("model.safetensors", b"", "empty"),
        ("model.safetensors", &whole[..5], "truncated"),
        ("model.safetensors", &whole[..100], "truncated"),
        ("model.safetensors", &whole[..whole.len() - 1], "truncated"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("model.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", &float8, "\"w\" has the unsupported type F8_E5M2"),
        ("config.json", b"{\"a\": 1,\n}", "line 2"),
    ];
    for (file, content, cause) in cases {
        let folder = copy_of("gpt2");
        fs::write(folder.path().join(file), content).unwrap();
        assert_refused(Checkpoint::open(folder.path()), cause);
    }
}

#[test]
fn an_index_lists_the_shards() {
    let folder = scratch();
    fs::copy(fixture("gpt2/model.safetensors"), folder.path().join("a")).unwrap();
    fs::copy(fixture("gpt2/model.safetensors"), folder.path().join("twin")).unwrap();
    fs::copy(fixture("types.safetensors"), folder.path().join("b")).unwrap();
    let open = |second: &str| {
        let index = json!({"weight_map": {"transformer.wte.weight": "a", "bool": second}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        Checkpoint::open(folder.path())
    };
    assert_eq!(open("b").unwrap().tensors().len(), 28 + 14);
    assert_refused(open("absent.safetensors"), "absent.safetensors");
    assert_refused(open("twin"), "also in an earlier shard");
    assert_refused(open("../b"), "not a file of the folder");
}
