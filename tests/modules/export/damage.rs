//! Damaged archives give errors, and never a panic.

use std::io::Write;
use std::path::Path;

use ggml_torch::export::{Program, port};
use ggml_torch::{Context, Error};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use rawzip::{ZipArchive, ZipArchiveWriter};
use serde_json::{Value, json};

use super::{PROGRAMS, file, recorded};

type Entries = Vec<(String, Vec<u8>)>;

fn entries(name: &str) -> Entries {
    let zip = ZipArchive::from_slice(std::fs::read(file(name, "pt2")).unwrap()).unwrap();
    let each = zip.entries().map(Result::unwrap).map(|entry| {
        let name = String::from_utf8(entry.file_path().as_ref().to_vec()).unwrap();
        (name, zip.get_entry(entry.wayfinder()).unwrap().data().to_vec())
    });
    each.collect()
}

fn write(path: &Path, entries: &Entries) {
    let mut bytes = Vec::new();
    let mut zip = ZipArchiveWriter::new(&mut bytes);
    for (name, data) in entries {
        let (mut entry, config) = zip.new_file(name.as_str()).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(data).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    zip.finish().unwrap();
    std::fs::write(path, bytes).unwrap();
}

/// The archive with one of its JSON files changed.
fn changed(mut entries: Entries, end: &str, change: impl FnOnce(&mut Value)) -> Entries {
    let (_, data) = entries.iter_mut().find(|(name, _)| name.ends_with(end)).unwrap();
    let mut json = serde_json::from_slice(data).unwrap();
    change(&mut json);
    *data = serde_json::to_vec(&json).unwrap();
    entries
}

#[test]
fn each_kind_of_damage_is_named() {
    let (ctx, folder) = (Context::cpu().unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.pt2");
    let refused = |cause: &str| match Program::open(&ctx, &path) {
        Err(Error::Format { reason, .. }) => assert!(reason.contains(cause), "{cause}: {reason}"),
        other => panic!("{cause}: {other:?}"),
    };
    let whole = std::fs::read(file("classifier", "pt2")).unwrap();
    for len in (2..whole.len()).step_by(997) {
        std::fs::write(&path, &whole[..len]).unwrap();
        refused("truncated");
    }
    let mut flipped = whole.clone();
    flipped[whole.windows(11).position(|text| text == b"aten.conv2d").unwrap()] ^= 1;
    std::fs::write(&path, flipped).unwrap();
    refused("damaged");

    // The size in the central directory claims 2 GB of JSON.
    let name = b"classifier/models/model.json";
    let at = whole.windows(name.len()).rposition(|text| text == name).unwrap() - 26;
    std::fs::write(&path, [&whole[..at], &[0, 0, 0, 0x7f], &whole[at + 4..]].concat()).unwrap();
    refused("past the limit");

    for (pointer, value, cause) in [
        ("use_pickle", json!(true), "pickled"),
        ("tensor_meta/storage_offset/as_int", json!(1), "past the end"),
        ("tensor_meta/sizes/0/as_int", json!(1_i64 << 40), "past the end"),
        ("tensor_meta/dtype", json!(10), "unsupported type"),
        ("path_name", json!("../../elsewhere"), "lacks"),
    ] {
        let pointer = format!("/config/head.weight/{pointer}");
        let set = |json: &mut Value| *json.pointer_mut(&pointer).unwrap() = value;
        write(&path, &changed(entries("classifier"), "weights_config.json", set));
        refused(cause);
    }
    let later = |json: &mut Value| json["schema_version"]["major"] = json!(9);
    write(&path, &changed(entries("classifier"), "models/model.json", later));
    refused("schema version 9");
    write(&path, &vec![("archive/data.pkl".into(), vec![0x80, 2])]);
    refused("no exported program");
}

fn pointers(json: &Value, pointer: String, found: &mut Vec<String>) {
    let escaped = |key: &str| key.replace('~', "~0").replace('/', "~1");
    match json {
        Value::Array(items) => {
            items
                .iter()
                .enumerate()
                .for_each(|(at, x)| pointers(x, format!("{pointer}/{at}"), found));
        }
        Value::Object(fields) => {
            let read = fields.iter().filter(|(key, _)| !["device", "torch_fn"].contains(&&key[..]));
            read.for_each(|(key, x)| pointers(x, format!("{pointer}/{}", escaped(key)), found));
        }
        _ => {}
    }
    found.push(pointer);
}

/// Replaces a few values with extreme ones, or with others that stand under the same key.
fn mutate(json: &mut Value, rng: &mut Pcg64) {
    let mut all = Vec::new();
    pointers(json, String::new(), &mut all);
    let key = |pointer: &str| {
        pointer.rsplit('/').next().map(|key| key.trim_matches(char::is_numeric).to_owned())
    };
    let in_nodes =
        Vec::from_iter(all.iter().filter(|pointer| pointer.contains("/nodes/")).cloned());
    for _ in 0..rng.random_range(1..4) {
        let among = if rng.random() && !in_nodes.is_empty() { &in_nodes } else { &all };
        let target = among.choose(rng).unwrap();
        let mut others = (0..2000).map(|_| among.choose(rng).unwrap());
        let other =
            others.find(|other| key(other) == key(target)).and_then(|x| json.pointer(x)).cloned();
        match json.pointer_mut(target) {
            Some(value @ Value::Number(_)) if rng.random() => {
                *value = json!([0, -1, 3, -7, 1 << 40, i64::MAX, i64::MIN].choose(rng));
            }
            Some(Value::Array(items)) if rng.random() => items.truncate(items.len() / 2),
            Some(value) => *value = other.unwrap_or_default(),
            None => {}
        }
    }
}

fn fuzz(seeds: std::ops::Range<u64>) {
    let (ctx, mut outcomes) = (Context::cpu().unwrap(), [0; 2]);
    let programs = PROGRAMS.map(|name| (entries(name), recorded(&ctx, name, "in.")));
    for seed in seeds {
        let (mut rng, folder) = (Pcg64::seed_from_u64(seed), tempfile::tempdir().unwrap());
        let ((entries, inputs), path) =
            (programs.choose(&mut rng).unwrap(), folder.path().join("m.pt2"));
        let end = if rng.random_ratio(1, 6) { "weights_config.json" } else { "models/model.json" };
        write(&path, &changed(entries.clone(), end, |json| mutate(json, &mut rng)));
        if rng.random_ratio(1, 6) {
            let mut bytes = std::fs::read(&path).unwrap();
            let at = bytes.len() - rng.random_range(1..2000);
            bytes[at] = rng.random();
            std::fs::write(&path, bytes).unwrap();
        }
        println!("seed {seed}");
        let ran =
            Program::open(&ctx, &path).and_then(|program| ctx.eval(&program.forward(inputs)?));
        let ported = port(&path, folder.path().join("port"));
        assert!(ran.is_err() || ported.is_ok(), "{ported:?}");
        outcomes[usize::from(ran.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}

#[test]
fn changed_programs_run_or_are_refused() {
    fuzz(0..150);
}

#[test]
#[ignore = "takes minutes"]
fn many_changed_programs_run_or_are_refused() {
    fuzz(150..20_000);
}
