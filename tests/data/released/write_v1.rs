//! Wrote `v1/`, as an example of commit af10bc3. Those files must never be written again.

#[path = "../../training/language.rs"]
mod language;

use ggml_torch::checkpoint::{Checkpoint, Metadata, save_gguf, save_safetensors};
use ggml_torch::model::{ConvertOptions, FileType, convert};
use ggml_torch::nn::StateDict;
use ggml_torch::optim::{AdamW, Optimizer};
use ggml_torch::{Context, DType, Result, lora};

fn main() -> Result<()> {
    let (ctx, path) = (Context::cpu()?, |name: &str| format!("tests/data/released/v1/{name}"));
    for name in ["gemma3-scaled", "gpt2-layer-scale", "qwen2-window-yarn"] {
        let folder = Checkpoint::open(format!("tests/data/checkpoints/{name}"))?;
        convert(&ctx, &folder, path(&format!("{name}.gguf")), &ConvertOptions::new(FileType::F32))?;
    }

    let numbers = ctx.arange(64).reshape((2, 32));
    let tied = numbers.to(DType::F16);
    let state = StateDict::from_iter([
        ("first", tied.clone()),
        ("tied", tied),
        ("mask", numbers.lt(5)),
        ("scalar", ctx.full((), 7)),
        ("deep", numbers.to(DType::F32).reshape((2, 2, 1, 16))),
    ]);
    save_safetensors(path("state.safetensors"), &state)?;
    save_gguf(path("state.gguf"), &Metadata::new(), &state)?;

    let (mut model, mut optimizer) = (language::llama(&ctx), AdamW::default());
    model.module_mut().requires_grad_(true);
    for step in 0..10 {
        let grads = language::loss(&model, step).backward()?;
        optimizer.step(model.module_mut(), &grads)?;
    }
    save_safetensors(path("trained.safetensors"), &model.module().state_dict())?;
    save_gguf(path("adamw.gguf"), &Metadata::new(), &optimizer.state_dict())?;

    let mut model = language::llama(&ctx);
    lora::load(&mut model, "tests/data/training/peft")?;
    lora::save_peft(&model, path("peft"))?;
    lora::save_gguf(&model, path("lora.gguf"))
}
