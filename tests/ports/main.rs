//! The ported examples against transformers' answers, which `tests/data/ports/make.py` wrote.
//!
//! They download 750 MB of weights: `cargo test --release --test ports -- --include-ignored`.

#[path = "../../examples/bert/model.rs"]
#[allow(dead_code)]
mod bert;
#[path = "../../examples/vit/pixels.rs"]
mod pixels;
#[path = "../../examples/support/mod.rs"]
mod support;
#[path = "../../examples/t5/model.rs"]
mod t5;
#[path = "../../examples/vit/model.rs"]
mod vit;

use std::path::{Path, PathBuf};

use anyhow::Result;
use ggml_torch::checkpoint::Checkpoint;
use ggml_torch::nn::{Forward, Module, StateDict};
use ggml_torch::text::Tokenizer;
use ggml_torch::{Context, DType, Tensor, s};

const DATA: &str = "tests/data/ports";

#[derive(serde::Deserialize)]
struct Texts {
    sentences: Vec<String>,
    prompts: Vec<String>,
    answers: Vec<String>,
}

struct Case {
    ctx: Context,
    folder: PathBuf,
    checkpoint: Checkpoint,
    expected: StateDict,
    texts: Texts,
}

fn case(model: &str) -> Result<Case> {
    let (ctx, folder) = (Context::cpu()?, support::folder(model)?);
    let expected = Checkpoint::open(format!("{DATA}/expected.safetensors"))?.state_dict(&ctx)?;
    let texts = serde_json::from_slice(&std::fs::read(format!("{DATA}/texts.json"))?)?;
    Ok(Case { ctx, checkpoint: Checkpoint::open(&folder)?, folder, expected, texts })
}

#[track_caller]
fn assert_matches(what: &str, actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.sizes(), expected.sizes(), "{what}");
    let error: f32 = (actual - expected).abs().amax(..).item().unwrap();
    println!("{what}: largest error {error:.1e}");
    assert!(error <= 1e-4, "{what}: largest error {error:e}");
}

#[test]
#[ignore = "downloads a model"]
fn bert_matches_transformers() -> Result<()> {
    let Case { ctx, folder, checkpoint, expected, texts } =
        case("sentence-transformers/all-MiniLM-L6-v2")?;
    let mut model = bert::Bert::from_pretrained(&ctx, &checkpoint)?;
    let (ids, mask) = (&expected["bert.ids"], &expected["bert.mask"]);
    assert_matches("bert, hidden", &model.forward(ids, mask), &expected["bert.hidden"]);
    let embeddings = &expected["bert.embeddings"];
    assert_matches("bert, padded", &model.embed(ids, mask), embeddings);

    let tokenizer = Tokenizer::open(folder)?;
    for (row, text) in texts.sentences.iter().enumerate() {
        let ids = tokenizer.encode(text, true)?;
        let ids = ctx.tensor(&ids, (1, ids.len()))?;
        let alone = model.embed(&ids, &ids.ones_like());
        assert_matches("bert, alone", &alone, &embeddings.narrow(0, row, 1));
    }

    model.to(DType::Q8_0)?;
    assert!(model.parameters().iter().all(|x| x.dim() == 1 || x.dtype() == DType::Q8_0));
    let cosines = (model.embed(ids, mask) * embeddings).sum(-1).to_vec::<f32>()?;
    println!("bert, q8_0: cosines {cosines:?}");
    // The empty text is two marker tokens, whose outliers suffer most when activations are rounded.
    assert!(cosines[0] > 0.999 && cosines[1] > 0.999 && cosines[2] > 0.997);
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn t5_matches_transformers() -> Result<()> {
    let Case { ctx, folder, checkpoint, expected, texts } = case("google/flan-t5-small")?;
    let (model, tokenizer) =
        (t5::T5::from_pretrained(&ctx, &checkpoint)?, Tokenizer::open(folder)?);
    for (at, (text, answer)) in texts.prompts.iter().zip(&texts.answers).enumerate() {
        let [prompt, tokens, logits] =
            ["prompt", "tokens", "logits"].map(|name| &expected[&format!("t5.{at}.{name}")]);
        let ids = t5::tokenize(&tokenizer, text)?;
        assert_eq!(ids, prompt.to_vec::<u32>()?);
        assert_eq!(tokenizer.decode(&model.generate(&ids, 32)?)?, *answer);

        let at_once = model.forward(tokens, &mut model.encode(prompt));
        assert_matches("t5, at once", &at_once.index(s![..., ..;97]), logits);
        let (mut cache, mut steps) = (model.encode(prompt), Vec::new());
        for token in tokens.split(1, 1) {
            steps.push(model.forward(&token, &mut cache));
            ctx.eval(&steps)?;
        }
        assert_matches("t5, cached", &Tensor::cat(&steps, 1).index(s![..., ..;97]), logits);
    }
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn vit_matches_transformers() -> Result<()> {
    let Case { ctx, folder, checkpoint, expected, .. } = case("google/vit-base-patch16-224")?;
    let model = vit::Vit::from_pretrained(&ctx, &checkpoint)?;
    let read = |file| pixels::read(&ctx, &Path::new(DATA).join(file), &folder, 224);
    let logits = model.forward(&Tensor::cat(&[read("square.png")?, read("wide.jpg")?], 0));
    assert_matches("vit", &logits.narrow(0, 0, 1), &expected["vit.square.png"]);

    // Decoding a JPEG and resizing it round differently from Pillow.
    let best = |logits: &Tensor| logits.topk(3, -1).1.to_vec::<u32>();
    assert_eq!(best(&logits.select(0, 1))?, best(&expected["vit.wide.jpg"])?);
    Ok(())
}
