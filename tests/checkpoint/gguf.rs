//! The GGUF reader, on files put together byte by byte from the format's description.

use std::collections::HashMap;
use std::fs;

use ggml_torch::checkpoint::{Gguf, Metadata, Value};
use ggml_torch::{DType, Result};
use serde::Deserialize;

use crate::support::{assert_refused, fixture, scratch};

fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

fn key(name: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&string(name), &kind.to_le_bytes()[..], value].concat()
}

fn array(kind: u32, len: u64, values: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &len.to_le_bytes(), values].concat()
}

fn tensor(name: &str, dims: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let mut bytes = [&string(name), &(dims.len() as u32).to_le_bytes()[..]].concat();
    bytes.extend(dims.iter().flat_map(|size| size.to_le_bytes()));
    [&bytes, &kind.to_le_bytes()[..], &offset.to_le_bytes()].concat()
}

/// A file of version 3 with 256 bytes of data.
fn file(keys: &[Vec<u8>], tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [tensors.len(), keys.len()].map(|n| (n as u64).to_le_bytes()).concat();
    let mut bytes = [b"GGUF\x03\0\0\0".to_vec(), counts, keys.concat(), tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32) + 256, 0);
    bytes
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    let folder = scratch();
    fs::write(folder.path().join("file"), bytes).unwrap();
    Gguf::open(folder.path().join("file"))
}

#[test]
fn sizes_come_in_pytorchs_order_with_their_rank() {
    let tensors = [
        tensor("matrix", &[32, 2], 8, 0),
        tensor("column", &[1, 3], 0, 96),
        tensor("scalar", &[], 1, 128),
        tensor("empty", &[0, 5], 0, 160),
    ];
    let mut bytes = file(&[], &tensors);
    for version in [2, 3] {
        bytes[4] = version;
        let opened = open(&bytes).unwrap();
        let found: Vec<_> = opened.tensors().map(|t| (t.dtype(), t.sizes(), t.nbytes())).collect();
        let expected: [(_, &[usize], _); 4] = [
            (DType::Q8_0, &[2, 32], 68),
            (DType::F32, &[3, 1], 12),
            (DType::F16, &[], 2),
            (DType::F32, &[5, 0], 0),
        ];
        assert_eq!(found, expected);
    }
}

#[test]
fn strings_keep_their_nul_and_survive_a_cut_character() {
    let keys = [key("nul", 8, &string("a\0b")), key("cut", 8, &string(b"a\xe6\xad"))];
    let opened = open(&file(&keys, &[])).unwrap();
    assert_eq!(opened.metadata().require::<&str>("nul").unwrap(), "a\0b");
    assert_eq!(opened.metadata().require::<&str>("cut").unwrap(), "a\u{fffd}");
}

#[test]
fn what_is_not_a_gguf_file_is_named() {
    let cases: [(&[u8], _); 9] = [
        (b"", "empty"),
        (b"GG", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"tjgg\x03\0\0\0", "older GGML"),
        (b"PK\x03\x04", "ZIP"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ];
    cases.into_iter().for_each(|(bytes, cause)| assert_refused(open(bytes), cause));
    assert_refused(Gguf::open(fixture("gpt2")), "not a regular file");
}

#[test]
fn damaged_metadata_is_refused() {
    let nested = (0..8).fold(array(0, 0, &[]), |inner, _| array(9, 1, &inner));
    let cases = [
        (vec![key("a", 8, &u64::MAX.to_le_bytes())], "truncated"),
        (vec![key("a", 9, &array(10, 1 << 61, &[]))], "truncated"),
        (vec![key("a", 9, &nested)], "limit of 8"),
        (vec![key("a", 13, &[])], "type 13 is unknown (in key \"a\")"),
        (vec![key("a", 0, &[1]), key("a", 0, &[1])], "\"a\" appears twice"),
        (vec![key(&"a".repeat(1 << 16), 0, &[1])], "limit of 65535"),
        (vec![key("a", 0, &[1]); (1 << 16) + 1], "limit of 65536"),
        (vec![key("general.alignment", 4, &[0; 4])], "general.alignment"),
        (vec![key("general.alignment", 8, &string("32"))], "general.alignment"),
    ];
    cases.into_iter().for_each(|(keys, cause)| assert_refused(open(&file(&keys, &[])), cause));
}

#[test]
fn damaged_tensor_tables_are_refused() {
    let cases = [
        (vec![tensor("w", &[65], 0, 0)], "truncated: tensor \"w\""),
        (vec![tensor("w", &[1], 0, u64::MAX - 31)], "truncated"),
        (vec![tensor("w", &[1 << 40, 0, 1 << 40], 0, 0)], "too large"),
        (vec![tensor("w", &[1; 17], 0, 0)], "limit of 16"),
        (vec![tensor("w", &[16, 2], 8, 0)], "whole q8_0 blocks"),
        (vec![tensor("w", &[32], 31, 0)], "retired"),
        (vec![tensor("w", &[32], 999, 0)], "999 is unknown (in tensor \"w\")"),
        (vec![tensor("w", &[1], 0, 4)], "multiple of 32"),
        (vec![tensor("w", &[1], 0, 0), tensor("w", &[1], 0, 32)], "twice"),
        (vec![tensor("w", &[9], 0, 0), tensor("x", &[1], 0, 32)], "overlap"),
    ];
    cases.into_iter().for_each(|(table, cause)| assert_refused(open(&file(&[], &table)), cause));
}

#[test]
fn any_part_of_a_split_file_opens_the_whole() {
    let folder = scratch();
    let path = |part: u8| folder.path().join(format!("m-0000{part}-of-00002.gguf"));
    let part = |index: u8, name: &str, total: u8| {
        let keys = [("split.no", index), ("split.count", 2), ("split.tensors.count", total)];
        file(&keys.map(|(name, n)| key(name, 2, &[n, 0])), &[tensor(name, &[1], 0, 0)])
    };
    fs::write(path(1), part(0, "a", 2)).unwrap();
    assert_refused(Gguf::open(path(1)), "m-00002-of-00002.gguf");
    assert_refused(open(&part(0, "a", 2)), "NAME-00001-of-00002.gguf");

    fs::write(path(2), part(1, "b", 2)).unwrap();
    for given in [1, 2] {
        let whole = Gguf::open(path(given)).unwrap();
        assert_eq!(whole.tensors().map(|t| t.name()).collect::<Vec<_>>(), ["a", "b"]);
    }

    fs::write(path(1), part(0, "a", 3)).unwrap();
    assert_refused(Gguf::open(path(1)), "2 tensors, not the declared 3");
    fs::write(path(2), part(1, "a", 2)).unwrap();
    assert_refused(Gguf::open(path(1)), "\"a\" is also in an earlier part");
    fs::write(path(2), part(0, "b", 2)).unwrap();
    assert_refused(Gguf::open(path(1)), "does not say part 2 of 2");
}

#[test]
fn numbers_convert_when_they_fit() {
    let mut metadata = Metadata::new();
    for seven in [Value::U8(7), Value::I16(7), Value::U64(7), vec![7_i32; 3].into()] {
        metadata.insert("n", seven);
        assert_eq!(metadata.require::<usize>("n").unwrap(), 7);
        assert_eq!(metadata.require::<f32>("n").unwrap(), 7.0);
    }
    assert_eq!(metadata.require::<Vec<u8>>("n").unwrap(), [7; 3]);
    for unfit in [Value::I8(-1), Value::U32(256), 1.5_f32.into(), "7".into(), vec![1, 2].into()] {
        metadata.insert("n", unfit);
        assert_refused(metadata.get::<u8>("n"), "\"n\"");
    }
}

#[test]
fn metadata_fills_a_users_struct() {
    #[derive(Deserialize)]
    struct Config<'a> {
        block_count: u8,
        attention_head_count_kv: usize,
        #[serde(rename = "rope.freq_base")]
        theta: f64,
        attention: Attention,
        general_architecture: &'a str,
        absent: Option<u32>,
        vocab_size: usize,
    }
    #[derive(Deserialize)]
    struct Attention {
        head_count: usize,
    }

    let file = Gguf::open(fixture("qwen2/model.gguf")).unwrap();
    let c: Config = file.config().unwrap();
    assert_eq!((c.block_count, c.attention_head_count_kv, c.attention.head_count), (2, 2, 4));
    assert_eq!((c.theta, c.general_architecture, c.absent, c.vocab_size), (1e6, "qwen2", None, 48));
    let all: HashMap<&str, serde_json::Value> = file.config().unwrap();
    assert_eq!(all["block_count"], 2);

    let mut metadata = file.metadata().clone();
    metadata.insert("qwen2.block_count", 300);
    assert_refused(metadata.config::<Config>(), "\"qwen2.block_count\": invalid value");
    metadata.remove("qwen2.block_count");
    assert_refused(metadata.config::<Config>(), "\"qwen2.block_count\" is missing");
}
