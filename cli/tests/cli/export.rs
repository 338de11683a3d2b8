//! `run` and `port`.

use ggml_torch::Context;
use ggml_torch::checkpoint::{Checkpoint, save_safetensors};
use ggml_torch::nn::StateDict;

use crate::{DATA, assert_refused, command, succeed};

#[test]
fn run_writes_each_output_and_compares_it() {
    let (ctx, folder) = (Context::cpu().unwrap(), tempfile::tempdir().unwrap());
    let read = |path| Checkpoint::open(path).unwrap().state_dict(&ctx).unwrap();
    let recorded = read(format!("{DATA}/export/habits.safetensors").into());
    let [inputs, expected] = ["in.", "out."].map(|prefix| {
        let part =
            recorded.iter().filter_map(|(key, x)| Some((key.strip_prefix(prefix)?, x.clone())));
        let path = folder.path().join(prefix).with_extension("safetensors");
        save_safetensors(&path, &StateDict::from_iter(part)).unwrap();
        path
    });
    let written = folder.path().join("written.safetensors");
    let run = |model: &str| {
        let mut run = command(&format!("run -m export/{model} -i"));
        run.arg(&inputs).arg("-o").arg(&written).arg("--compare").arg(&expected);
        run
    };
    assert_refused(&mut run("decoder.pt2"), "has no input \"Input\"");
    assert_refused(&mut run("habits.safetensors"), "not a .pt2 archive");
    assert!(!written.exists());

    let report = String::from_utf8(succeed(&mut run("habits.pt2")).stdout).unwrap();
    assert!(
        report.starts_with("0 [7, 4]: off by up to") && report.lines().count() == 4,
        "{report}"
    );
    // Two of the outputs are one tensor, and each must be stored.
    assert_eq!(Checkpoint::open(&written).unwrap().tensors().count(), 4);
    let error = (&read(written)["1"] - &recorded["out.1"]).abs().amax(..);
    assert!(error.item::<f32>().unwrap() < 1e-5);
}

#[test]
fn port_replaces_nothing_and_leaves_nothing_after_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("a port");
    assert_refused(command("port -m export/unsupported.pt2 -o").arg(&project), "aten.lgamma");
    assert!(!project.exists());

    succeed(command("port -m export/decoder.pt2 -o").arg(&project));
    assert_eq!(project.read_dir().unwrap().count(), 4);
    std::fs::write(project.join("src/model.rs"), "edited").unwrap();
    assert_refused(command("port -m export/decoder.pt2 -o").arg(&project), "exists");
    assert_eq!(std::fs::read(project.join("src/model.rs")).unwrap(), b"edited");
}
