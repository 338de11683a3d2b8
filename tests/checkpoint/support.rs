//! Fixtures, and assertions that several topics need.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, Once};
use std::thread::{self, ThreadId};

use ggml_torch::checkpoint::{Checkpoint, Gguf, Metadata, save_gguf, save_safetensors};
use ggml_torch::model::{ConvertOptions, FileType, Model, Session, convert};
use ggml_torch::nn::StateDict;
use ggml_torch::{Backend, BackendScheduler, Context, DType};
use serde_json::Value;
use tempfile::TempDir;

/// A file or folder that a script in `tests/data/checkpoints` made.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/checkpoints").join(name)
}

pub fn scratch() -> TempDir {
    TempDir::new().unwrap()
}

/// A scratch copy of a fixture's `config.json` and `model.safetensors`.
pub fn copy_of(name: &str) -> TempDir {
    let folder = scratch();
    for file in ["config.json", "model.safetensors"] {
        fs::copy(fixture(name).join(file), folder.path().join(file)).unwrap();
    }
    folder
}

#[track_caller]
pub fn assert_refused<T>(result: ggml_torch::Result<T>, cause: &str) {
    let Err(error) = result else { panic!("accepted, instead of refused for {cause:?}") };
    assert!(error.to_string().contains(cause), "{cause:?} is not in: {error}");
}

/// On one thread, since the models are tiny and the tests run side by side.
pub static CTX: LazyLock<Context> =
    LazyLock::new(|| Context::new(BackendScheduler::new([Backend::cpu(1).unwrap()]).unwrap()));

/// The names of all the model folders.
pub fn models() -> Vec<String> {
    let entries = fs::read_dir(fixture("")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().join("expected.json").exists());
    let mut names: Vec<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(names.len() >= 43);
    names.sort();
    names
}

/// What transformers gives for the last few of some tokens.
#[derive(serde::Deserialize)]
pub struct Expected {
    pub tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

impl Expected {
    pub fn of(name: &str) -> Self {
        serde_json::from_slice(&fs::read(fixture(name).join("expected.json")).unwrap()).unwrap()
    }

    /// The largest difference from `logits`, which has a row for each token.
    pub fn error(&self, logits: &[f32]) -> f32 {
        assert_eq!(logits.len(), self.tokens.len() * self.logits[0].len());
        let pairs = self.logits.iter().flatten().rev().zip(logits.iter().rev());
        pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    }
}

pub fn logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let mut session = Session::new(model).with_cache_dtype(DType::F32).unwrap();
    session.feed(tokens).unwrap().to_vec().unwrap()
}

/// That the model at `path` gives the logits that transformers gave for the fixture `name`.
#[track_caller]
pub fn assert_matches(path: impl AsRef<Path>, name: &str, tolerance: f32) {
    let model = Model::open(&CTX, &path).unwrap_or_else(|error| panic!("{name}: {error}"));
    let expected = Expected::of(name);
    let error = expected.error(&logits(&model, &expected.tokens));
    assert!(error < tolerance, "{name} from {:?} is off by {error}", path.as_ref());
}

/// A copy of a fixture's folder, with its `config.json` and its weights changed.
pub fn edited_folder(name: &str, edit: impl FnOnce(&mut Value, &mut StateDict)) -> TempDir {
    let (original, folder) = (Checkpoint::open(fixture(name)).unwrap(), scratch());
    let (mut config, mut state) = (original.config().unwrap(), original.state_dict(&CTX).unwrap());
    edit(&mut config, &mut state);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    save_safetensors(folder.path().join("model.safetensors"), &state).unwrap();
    folder
}

/// A folder that holds a changed copy of a fixture's GGUF file.
pub fn edited_gguf(name: &str, edit: impl FnOnce(&mut Metadata, &mut StateDict)) -> TempDir {
    let (file, folder) = (Gguf::open(fixture(name).join("model.gguf")).unwrap(), scratch());
    let (mut metadata, mut state) = (file.metadata().clone(), file.state_dict(&CTX).unwrap());
    edit(&mut metadata, &mut state);
    save_gguf(folder.path().join("model.gguf"), &metadata, &state).unwrap();
    folder
}

/// Converts `source` to a file in `folder`.
pub fn converted(source: impl AsRef<Path>, file_type: FileType, folder: &TempDir) -> PathBuf {
    let path = folder.path().join(format!("{file_type}.gguf"));
    let source = Checkpoint::open(source).unwrap();
    convert(&CTX, &source, &path, &ConvertOptions::new(file_type)).unwrap();
    path
}

/// What `action` logs on this thread.
pub fn warnings(action: impl FnOnce()) -> String {
    struct Recorder(Mutex<Vec<(ThreadId, String)>>);
    impl log::Log for Recorder {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            self.0.lock().unwrap().push((thread::current().id(), format!("{}\n", record.args())));
        }

        fn flush(&self) {}
    }
    static RECORDER: Recorder = Recorder(Mutex::new(Vec::new()));
    static START: Once = Once::new();
    START.call_once(|| log::set_logger(&RECORDER).unwrap());
    log::set_max_level(log::LevelFilter::Warn);

    let take = || {
        let mut all = RECORDER.0.lock().unwrap();
        all.extract_if(.., |(id, _)| *id == thread::current().id()).map(|(_, line)| line).collect()
    };
    let _earlier: String = take();
    action();
    take()
}
