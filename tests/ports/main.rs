//! The ported examples against transformers' answers, which the scripts in `tests/data/ports` wrote.
//!
//! They download 1.1 GB of weights: `cargo test --release --test ports -- --include-ignored`.

#[path = "../../examples/bert/model.rs"]
#[allow(dead_code)]
mod bert;
#[path = "../../examples/vit/pixels.rs"]
mod pixels;
mod speech;
#[path = "../../examples/t5/model.rs"]
mod t5;
#[path = "../../examples/vit/model.rs"]
mod vit;

use std::path::{Path, PathBuf};

use anyhow::Result;
use ggml_torch::checkpoint::{Checkpoint, save_pretrained};
use ggml_torch::model::{BeamSearch, EarlyStopping, GenerateOptions, Model, Session};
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
    let (ctx, folder) = (Context::cpu()?, ggml_torch_hub::resolve(model)?);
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

fn encoded<'a>(model: &'a Model, input: &Tensor) -> Result<Session<&'a Model>> {
    let mut session = Session::new(model).with_cache_dtype(DType::F32)?;
    session.encode(input)?;
    Ok(session)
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

    let built_in = ggml_torch::model::Embedder::open(&ctx, &folder)?.embed(&texts.sentences)?;
    assert_matches(
        "bert, built in",
        &ctx.tensor(&built_in.concat(), embeddings.sizes())?,
        embeddings,
    );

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
        let (mut session, tokens) = (encoded(&model, prompt)?, tokens.to_vec::<u32>()?);
        let options = GenerateOptions::new().tokenizer(&tokenizer).reply(true).max_tokens(32);
        assert_eq!(session.generate(&tokens[..1], &options)?.finish()?.text, *answer);

        session.reset();
        assert_matches(
            "t5, at once",
            &session.feed(&tokens)?.index(s![.., ..;97]),
            &logits.squeeze(0),
        );
        session.reset();
        let steps = tokens.iter().map(|&token| session.feed(&[token]));
        let steps = Tensor::cat(&steps.collect::<Result<Vec<_>, _>>()?, 0);
        assert_matches("t5, cached", &steps.index(s![.., ..;97]), &logits.squeeze(0));
    }
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn t5_finds_the_beams_of_transformers_from_one_file() -> Result<()> {
    #[derive(Debug, serde::Deserialize)]
    struct Search {
        prompt: String,
        penalty: f32,
        stopping: String,
        texts: Vec<String>,
        scores: Vec<f32>,
    }
    let Case { ctx, folder, checkpoint, .. } = case("google-t5/t5-small")?;
    let (model, file) =
        (t5::T5::from_pretrained(&ctx, &checkpoint)?, tempfile::NamedTempFile::new()?);
    let config: serde_json::Value = checkpoint.config()?;
    save_pretrained(&file, model.module(), &config, Some(&Tokenizer::open(folder)?))?;
    let model = t5::T5::from_pretrained(&ctx, &Checkpoint::open(&file)?)?;
    let (tokenizer, start) =
        (Tokenizer::open(&file)?, checkpoint.config::<t5::Config>()?.decoder_start_token_id);

    let searches: Vec<Search> =
        serde_json::from_slice(&std::fs::read(format!("{DATA}/t5-beams.json"))?)?;
    for search in searches {
        let stopping = match &*search.stopping {
            "False" => EarlyStopping::Heuristic,
            "True" => EarlyStopping::Always,
            _ => EarlyStopping::Never,
        };
        let beams = BeamSearch::new(search.texts.len()).length_penalty(search.penalty);
        let options = GenerateOptions::new().tokenizer(&tokenizer).reply(true).max_tokens(48);
        let ids = t5::tokenize(&tokenizer, &search.prompt)?;
        let found = encoded(&model, &ctx.tensor(&ids, (1, ids.len()))?)?
            .beam_search(&[start], &options.beams(beams.early_stopping(stopping)))?;
        assert_eq!(Vec::from_iter(found.iter().map(|text| &*text.text)), search.texts);
        let scores = Vec::from_iter(found.iter().flat_map(|text| text.score));
        let [found, wanted] = [scores, search.scores].map(|all| ctx.tensor(&all, all.len()));
        // With no length penalty a score is a sum over the tokens, and its error grows with it.
        let (found, wanted) = (found?, wanted?);
        let scale = wanted.abs().clamp_min(1.0);
        assert_matches("t5, beams' scores", &(found / &scale), &(wanted / &scale));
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
