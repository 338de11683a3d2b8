//! The built-in models on a second device, against transformers.

use std::path::{Path, PathBuf};

use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::model::{LoadOptions, Model, Placement, Session};
use ggml_torch::{Backend, Context, DType};

use crate::mock_gpu::MockGpu;
use crate::support::{assert_close, context, second_device, values, worker};

fn fixtures() -> Vec<PathBuf> {
    let folders = Path::new("tests/data/checkpoints").read_dir().unwrap();
    let folders: Vec<_> = folders
        .map(|entry| entry.unwrap().path())
        .filter(|x| x.join("config.json").exists())
        .collect();
    assert!(folders.len() > 10);
    folders
}

fn load(ctx: &Context, path: &Path, placement: Placement) -> ggml_torch::Result<Model> {
    Model::from_checkpoint(ctx, &Checkpoint::open(path)?, &LoadOptions::new().placement(placement))
}

#[test]
fn every_architecture_gives_transformers_logits_on_a_device() {
    #[derive(serde::Deserialize)]
    struct Expected {
        tokens: Vec<u32>,
        logits: Vec<Vec<f64>>,
    }
    let ctx = context(&[&second_device()]);
    for folder in fixtures() {
        let text = std::fs::read_to_string(folder.join("expected.json")).unwrap();
        let Expected { tokens, logits } = serde_json::from_str(&text).unwrap();
        let expected = logits.concat();
        for (layers, dtype, tolerance) in [(99, DType::F32, 2e-4), (2, DType::F16, 2e-2)] {
            let model = load(&ctx, &folder, Placement::new().gpu_layers(layers)).unwrap();
            let mut session = Session::new(&model).with_cache_dtype(dtype).unwrap();
            let all = values(&session.feed(&tokens).unwrap());
            let what = || format!("{} with {layers} layers", folder.display());
            assert_close(&all[all.len() - expected.len()..], &expected, tolerance, what);
        }
    }
}

#[test]
fn a_decoding_step_leaves_only_the_embedding_and_its_inputs_to_the_cpu() {
    // The mock takes only the sizes that GPUs have kernels for.
    [second_device(), MockGpu::start().device].into_iter().for_each(assert_one_visit_to_the_cpu);
}

fn assert_one_visit_to_the_cpu(device: Backend) {
    let (ctx, mut faults) = (context(&[&device]), Vec::new());
    for folder in fixtures() {
        let model = load(&ctx, &folder, Placement::new()).unwrap();
        let mut session = Session::new(&model);
        for tokens in [&[1, 2][..], &[3], &[4]] {
            values(&session.feed(tokens).unwrap());
        }
        let graph = ctx.scheduler().last_graph().unwrap();
        let weights = model.module().state_dict();
        let most = 10 * weights.keys().filter(|key| key.ends_with("token_embd.weight")).count();
        // Each of its two layers has a scale made of the positions, before the device starts.
        let most = most + if folder.ends_with("ministral3") { 2 * 4 } else { 0 };
        if !matches!(&graph.splits[..], [cpu, rest] if cpu.ops <= most && rest.backend == device) {
            faults.push(format!("{}: {graph}", folder.display()));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn layers_go_by_share_unless_a_resolver_names_them() {
    let (first, second) = (second_device(), worker());
    let ctx = context(&[&first, &second]);
    let path = Path::new("tests/data/checkpoints/llama3-tied/model.gguf");
    let homes = |placement| {
        let state = load(&ctx, path, placement).unwrap().module().state_dict();
        ["token_embd", "blk.0.attn_q", "blk.1.ffn_down", "output"].map(|key| {
            let home = ctx.scheduler().tensor_backend(state.get(&format!("{key}.weight")).unwrap());
            ctx.backends().iter().position(|backend| Some(backend) == home.as_ref()).unwrap()
        })
    };
    assert_eq!(homes(Placement::new().tensor_split(&[1.0, 2.0])), [2, 0, 1, 1]);
    assert_eq!(homes(Placement::new().tensor_split(&[0.0, 1.0]).gpu_layers(1)), [2, 2, 2, 1]);
    assert_eq!(homes(Placement::new().gpu_layers(0)), [2, 2, 2, 2]);
    let cpu = ctx.backends()[2].clone();
    let resolver = move |key: &str| key.contains("ffn").then(|| cpu.clone());
    assert_eq!(homes(Placement::new().tensor_split(&[1.0]).by_name(resolver)), [2, 0, 2, 0]);
    for shares in [&[1.0, 1.0, 1.0][..], &[0.0], &[-1.0, 2.0], &[f32::NAN], &[]] {
        assert!(load(&ctx, path, Placement::new().tensor_split(shares)).is_err());
    }
}
