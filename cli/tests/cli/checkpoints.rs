//! `inspect`, `convert` and `tokenize`.

use std::fs;

use crate::{MODEL, assert_refused, command, json, succeed};

fn inspect(command: &mut std::process::Command) -> String {
    String::from_utf8(succeed(command).stdout).unwrap()
}

#[test]
fn inspect_shows_the_settings_and_tensors_of_any_checkpoint() {
    for (model, wanted) in [
        ("checkpoints/qwen2/model.gguf", ["qwen2.block_count = 2", "blk.1.attn_k.bias", "GGUF"]),
        ("checkpoints/gpt2", ["n_layer = 2", "transformer.wte.weight", "architecture: gpt2"]),
        ("checkpoints/types.safetensors", ["safetensors", "14 tensors", "[0, 3]"]),
    ] {
        let shown = inspect(command("inspect -m").arg(model));
        assert!(wanted.iter().all(|part| shown.contains(part)), "{shown}");
    }
}

#[test]
fn a_converted_model_tokenizes_and_generates_as_before() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.gguf");
    succeed(command(&format!("convert -m {MODEL} --type F16 -o")).arg(&out));
    assert!(inspect(command("inspect -m").arg(&out)).contains("f16: "));
    for words in ["tokenize -p 3333+777 -m", "generate -p Hi -n 3 --json -m"] {
        assert_eq!(json(command(words).arg(&out)), json(command(words).arg(MODEL)));
    }
    assert_refused(command(&format!("convert -m {MODEL} --type q3 -o")).arg(&out), "q4_k_m");
    assert_refused(command(&format!("convert -m {MODEL} -o")).arg(folder.path()), "regular file");
}

/// A limit on the size of files stands in for the disk: it fails the write, or kills the process.
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_or_a_killed_process_leaves_the_old_file_and_no_other() {
    for (signal, code) in [("trap '' XFSZ;", Some(1)), ("", None)] {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out.gguf");
        fs::write(&out, "old").unwrap();
        let script = format!("{signal} ulimit -c 0; ulimit -f 100; exec \"$@\"");
        let mut shell = std::process::Command::new("sh");
        shell.current_dir(crate::DATA).args(["-c", &script, "sh"]).args(crate::program());
        let done = shell.args(["convert", "-m", MODEL, "-o"]).arg(&out).output().unwrap();
        assert_eq!(done.status.code(), code, "{}", String::from_utf8_lossy(&done.stderr));
        assert_eq!(fs::read(&out).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn ids_need_no_tokenizer_that_can_be_read() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(format!("{}/checkpoints/qwen2/{name}", crate::DATA), folder.path().join(name))
            .unwrap();
    }
    fs::write(folder.path().join("tokenizer.model"), "").unwrap();
    let words = "generate --tokens 1,2 -n 3 --json -m";
    assert_eq!(
        json(command(words).arg(folder.path())),
        json(command(words).arg("checkpoints/qwen2"))
    );
    assert_refused(command("generate -p Hi -m").arg(folder.path()), "tokenizer.json");
}
