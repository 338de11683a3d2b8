use std::fs;

use serde_json::json;

use crate::mock_hub::{Fault, Hub, data};
use crate::{MODEL, assert_refused, json, succeed};

const SNAPSHOT: &str = "snapshots/0123abcd";

fn names(downloads: Vec<(String, usize)>) -> Vec<String> {
    downloads.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let hub = Hub::start();
    let ids = json(&mut hub.tokenize("some/model"));
    assert_eq!(ids, json(&mut hub.tokenize("text/chat")));
    assert_eq!(hub.downloads(), [("config.json".into(), 0), ("tokenizer.json".into(), 0)]);
    assert_eq!(json(hub.tokenize("some/model").env_remove("HF_TOKEN")), ids);
    assert!(hub.downloads().is_empty());
    // This is what `git hash-object` calls it.
    assert_eq!(
        fs::read(hub.cached("blobs/0967ef424bce6791893e9a57bb952f80fd536e93")).unwrap(),
        b"{}\n"
    );
}

#[test]
fn a_broken_download_of_a_gguf_file_goes_on_where_it_stopped() {
    let hub = Hub::start();
    let snapshot = hub.cached(SNAPSHOT);
    let whole = data(MODEL);
    fs::create_dir_all(&snapshot).unwrap();
    fs::write(snapshot.join("tiny-Q8_0.gguf.incomplete"), &whole[..1000]).unwrap();

    assert_eq!(json(&mut hub.tokenize("some/model:q8_0")), json(&mut hub.tokenize(MODEL)));
    assert_eq!(hub.downloads(), [("tiny-Q8_0.gguf".into(), 999)]);
    assert_eq!(fs::read(snapshot.join("tiny-Q8_0.gguf")).unwrap(), whole);
}

#[test]
fn processes_that_want_the_same_file_download_it_once() {
    let hub = Hub::start();
    let commands = [(); 4].map(|()| hub.tokenize("some/model:Q8_0"));
    std::thread::scope(|scope| {
        for mut command in commands {
            scope.spawn(move || succeed(&mut command));
        }
    });
    assert_eq!(hub.downloads(), [("tiny-Q8_0.gguf".into(), 0)]);
    assert_eq!(fs::read_dir(hub.cached(SNAPSHOT)).unwrap().count(), 1);
}

#[test]
fn what_cannot_be_found_is_explained() {
    let hub = Hub::start();
    assert_refused(hub.tokenize("some/model").env_remove("HF_TOKEN"), "HF_TOKEN");
    assert_refused(hub.tokenize("some/model").env("HF_HUB_OFFLINE", "1"), "not in the cache");
    assert_refused(&mut hub.tokenize("some/other"), "does not exist");
    assert_refused(&mut hub.tokenize("some/model:Q2_K"), "tiny-Q8_0.gguf");
    for mistyped in ["text/chta", "models/tiny.gguf"] {
        let words = if cfg!(windows) { "cannot find" } else { "No such file" };
        assert_refused(&mut hub.tokenize(mistyped), words);
    }
}

#[test]
fn a_download_that_goes_wrong_is_repeated_until_it_is_right() {
    use Fault::*;
    let faults = [Busy, Cut, CutWithoutLength, CutInChunk, SignInPage, FlippedBit];
    std::thread::scope(|scope| {
        for (fault, is_mirror) in faults.into_iter().flat_map(|f| [(f, false), (f, true)]) {
            scope.spawn(move || {
                let hub = Hub::start();
                hub.state().is_mirror = is_mirror;
                hub.state().faults.push_back(fault);
                succeed(&mut hub.tokenize("some/model:Q8_0"));
                assert_eq!(hub.downloads().len(), 2, "{fault:?}");
                assert!(
                    fs::read(hub.cached(SNAPSHOT).join("tiny-Q8_0.gguf")).unwrap() == data(MODEL)
                );
            });
        }
    });
}

#[test]
fn a_file_that_is_never_right_stays_out_of_the_cache() {
    let hub = Hub::start();
    hub.state().faults.extend([Fault::Busy; 4].into_iter().chain([Fault::FlippedBit]));
    assert_refused(&mut hub.tokenize("some/model:Q8_0"), "hash");
    assert!(!hub.cached("blobs").exists() && !hub.cached(SNAPSHOT).join("tiny-Q8_0.gguf").exists());
    succeed(&mut hub.tokenize("some/model:Q8_0"));
}

#[test]
fn a_new_commit_downloads_only_what_has_changed() {
    for (is_mirror, has_blobs) in [(false, true), (true, true), (false, false)] {
        let hub = Hub::start();
        hub.state().is_mirror = is_mirror;
        succeed(&mut hub.tokenize("some/model"));
        if !has_blobs {
            let file = hub.cached(SNAPSHOT).join("tokenizer.json");
            fs::rename(file.canonicalize().unwrap(), file).unwrap();
        }
        hub.downloads();
        hub.state().commit = "4567";
        hub.state().files.insert("config.json", b"{ }".into());
        succeed(&mut hub.tokenize("some/model:Q8_0"));
        succeed(&mut hub.tokenize("some/model"));
        assert_eq!(names(hub.downloads()), ["tiny-Q8_0.gguf", "config.json"]);
    }
}

#[test]
fn the_default_file_is_the_repositorys_whatever_is_cached() {
    for was_listed in [true, false] {
        let hub = Hub::start();
        hub.state().files.remove("config.json");
        hub.state().files.insert("my tiny-Q4_K_M.gguf", data("text/chat/vocab.gguf"));
        succeed(&mut hub.tokenize("some/model:Q8_0"));
        if was_listed {
            assert_refused(hub.tokenize("some/model").env("HF_HUB_OFFLINE", "1"), "tiny-Q8_0.gguf");
        } else {
            fs::remove_file(hub.cached("ggml-torch-listing.json")).unwrap();
        }
        assert_eq!(json(&mut hub.tokenize("some/model")), json(&mut hub.tokenize("text/chat")));
        assert_eq!(names(hub.downloads()), ["tiny-Q8_0.gguf", "my tiny-Q4_K_M.gguf"]);
    }
}

#[test]
fn the_index_names_the_shards_and_named_templates_come_too() {
    let hub = Hub::start();
    let index =
        |shard| json!({"weight_map": {"model.norm.weight": shard}}).to_string().into_bytes();
    hub.state().files = [
        ("config.json", data("checkpoints/llama3-tied/config.json")),
        ("additional_chat_templates/tool_use.jinja", b"{{ tools }}".into()),
        ("model.safetensors.index.json", index("../weights.safetensors")),
        ("../weights.safetensors", b"outside".into()),
        ("weights.safetensors", data("checkpoints/llama3-tied/model.safetensors")),
        ("model-00001-of-00001.safetensors", b"left over".into()),
    ]
    .into();
    let logits = || hub.command("logits --tokens 1 -m some/model");
    assert_refused(&mut logits(), "which it does not have");
    assert_refused(&mut hub.tokenize("some/model:Q8_0"), "it has safetensors and no GGUF file");
    assert!(names(hub.downloads()).contains(&"additional_chat_templates/tool_use.jinja".into()));

    hub.state().files.insert("model.safetensors.index.json", index("weights.safetensors"));
    succeed(&mut logits());
    assert_eq!(names(hub.downloads()), ["model.safetensors.index.json", "weights.safetensors"]);
}

#[test]
fn the_environment_is_read_as_python_reads_it() {
    let hub = Hub::start();
    for on in ["1", "ON", "yes", "True"] {
        assert_refused(hub.tokenize("some/model").env("HF_HUB_OFFLINE", on), "not in the cache");
    }
    for off in ["0", "False", "no", "off", ""] {
        let caches = tempfile::tempdir().unwrap();
        let mut command = hub.tokenize("some/model");
        succeed(
            command
                .env_remove("HF_HOME")
                .env("XDG_CACHE_HOME", caches.path())
                .env("HF_HUB_OFFLINE", off),
        );
        assert!(caches.path().join("huggingface/hub/models--some--model/refs/main").exists());
    }
}
