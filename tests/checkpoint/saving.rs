//! Tensors and state dicts, to files and back.

use std::path::Path;

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf, save_safetensors};
use ggml_torch::nn::{Embedding, Linear, Module, StateDict};
use ggml_torch::{DType, Result};

use crate::support::*;

type Save = fn(&Path, &StateDict) -> Result<()>;
const FORMATS: [Save; 2] = [
    |path, state| save_gguf(path, &Metadata::new(), state),
    |path, state| save_safetensors(path, state),
];

fn read(path: impl AsRef<Path>) -> StateDict {
    Checkpoint::open(path).unwrap().state_dict(&CTX).unwrap()
}

#[test]
fn every_ggml_type_decodes_as_the_gguf_package_does() {
    let (state, mut seen) = (read(fixture("types.gguf")), Vec::new());
    for (key, expected) in state.iter() {
        let Some(name) = key.strip_suffix(".expected") else { continue };
        assert_eq!(state[name].dtype().to_string(), name);
        let [ours, theirs] = [&state[name], expected].map(|x| x.to_vec::<f32>().unwrap());
        let scale = theirs.iter().fold(0.0, |most, x| x.abs().max(most));
        assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 1e-6 * scale), "{name}");
        seen.push(name);
    }
    assert!(["q4_k", "iq1_s", "iq2_xxs", "iq4_xs", "mxfp4"].iter().all(|name| seen.contains(name)));
    for (key, plain) in state.iter().filter(|(key, _)| key.starts_with("plain.")) {
        assert_eq!(plain.to_vec::<i64>().unwrap(), [-3, 0, 100], "{key}");
    }
}

#[test]
fn every_pytorch_type_is_read() {
    let mut state = read(fixture("types.safetensors"));
    assert_eq!(state.remove("empty").unwrap().sizes(), [0, 3]);
    assert_eq!(state.remove("scalar").unwrap().item::<f32>().unwrap(), 2.5);
    assert_eq!(state.remove("bool").unwrap().to_vec::<bool>().unwrap(), [false, true, true]);
    assert_eq!(state.len(), 11);
    for (key, tensor) in state.iter() {
        assert_eq!(tensor.to_vec::<f32>().unwrap(), [0.0, 1.0, 100.0], "{key}");
    }
}

#[test]
fn any_tensor_comes_back_as_it_was() {
    let x = CTX.randn((3, 64));
    let state = StateDict::from_iter([
        ("view", x.t().narrow(0, 1, 5)),
        ("half", x.to(DType::F16)),
        ("brain", x.to(DType::BF16)),
        ("blocks", x.to(DType::Q8_0)),
        ("flags", x.gt(0.0).narrow(1, 0, 3)),
        ("integers", CTX.arange(5)),
        ("scalar", CTX.new_i32(7)),
        ("empty", CTX.zeros((0, 2))),
        ("rank 6", CTX.randn([1, 2, 1, 3, 1, 1])),
        ("repeated", CTX.ones((2, 2))),
    ]);
    for (save, blocks) in FORMATS.into_iter().zip([DType::Q8_0, DType::F32]) {
        let folder = scratch();
        let path = folder.path().join("state");
        save(&path, &state).unwrap();
        let loaded = read(&path);
        assert_eq!(loaded.len(), state.len());
        for (key, tensor) in state.iter() {
            let dtype = if key == "blocks" { blocks } else { tensor.dtype() };
            assert_eq!(
                (loaded[key].dtype(), loaded[key].sizes()),
                (dtype, tensor.sizes()),
                "{key}"
            );
            assert_eq!(loaded[key].to_vec::<f32>().unwrap(), tensor.to_vec::<f32>().unwrap());
        }
    }
}

#[test]
fn a_tied_weight_is_stored_once_and_comes_back_under_both_keys() {
    #[derive(Module)]
    struct Tied {
        table: Embedding,
        head: Linear,
    }
    let new = || Tied { table: Embedding::new(&CTX, 6, 4), head: Linear::new(&CTX, 4, 6) };
    let (mut saved, folder) = (new(), scratch());
    saved.head.weight = saved.table.weight.clone();
    for save in FORMATS {
        let (path, mut loaded) = (folder.path().join("tied"), new());
        save(&path, &saved.state_dict()).unwrap();
        assert_eq!(Checkpoint::open(&path).unwrap().tensors().len(), 2);
        loaded.load_state_dict(&read(&path)).unwrap();
        assert_eq!((&loaded.head.weight, loaded.parameters().len()), (&saved.table.weight, 3));
        saved.load_state_dict(&read(&path)).unwrap();
        assert_eq!(saved.parameters().len(), 2, "a tie is the module's, and not the file's");
    }
}

#[test]
fn a_long_name_reloads_and_saving_it_warns() {
    let (folder, name) = (scratch(), "n".repeat(64));
    let path = folder.path().join("long.gguf");
    let save =
        |name: &str| FORMATS[0](&path, &StateDict::from_iter([(name, CTX.ones(1))])).unwrap();
    assert_eq!(warnings(|| save(&name[1..])), "");
    assert!(warnings(|| save(&name)).contains("ggml's reader will refuse"));
    assert!(Gguf::open(&path).unwrap().tensor(&name).is_some());
}

#[test]
fn a_file_can_be_saved_over_itself_and_a_failed_save_changes_nothing() {
    for save in FORMATS {
        let (folder, x) = (scratch(), CTX.randn(32));
        let path = folder.path().join("state");
        save(&path, &StateDict::from_iter([("x", x.clone())])).unwrap();
        let mut mapped = read(&path);
        save(&path, &mapped).unwrap();

        mapped.insert("bad", (CTX.zeros(32) / 0.0).to(DType::Q8_0));
        assert!(save(&path, &mapped).is_err());
        assert_eq!((&read(&path)["x"], &mapped["x"]), (&x, &x));
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
        assert_refused(save(&folder.path().join("no/such"), &mapped), "no/such");
    }
}
