//! Teaches a chat model of any weight type a few answers with LoRA, and saves the adapter.
//!
//! `cargo run --release --example finetune -- MODEL FOLDER [PAIRS.json]`
//!
//! `PAIRS.json` maps questions to answers. `FOLDER` gets PEFT's files and `adapter.gguf`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use ggml_torch::lora::{self, LoraConfig};
use ggml_torch::model::{CausalLm, Model};
use ggml_torch::nn::KvCache;
use ggml_torch::optim::{AdamW, Optimizer, Schedule};
use ggml_torch::text::{Chat, Tokenizer};
use ggml_torch::{Context, Gradients, Tensor};
use indicatif::{ProgressBar, ProgressStyle};

const STEPS: usize = 30;
/// The pairs that pass through the model together. More take more memory.
const BATCH: usize = 4;

/// A question and its answer as the model's chat template spells them.
struct Pair {
    question: String,
    answer: String,
    tokens: Vec<u32>,
    /// How many of the tokens come before the answer.
    prompt: usize,
}

impl Pair {
    fn new(tokenizer: &Tokenizer, question: &str, answer: &str) -> Result<Self> {
        let mut chat = Chat::new();
        let prompt = tokenizer.encode_chat(chat.push("user", question))?;
        chat.push("assistant", answer).set("add_generation_prompt", false)?;
        let tokens = tokenizer.encode_chat(&chat)?;
        ensure!(tokens.starts_with(&prompt), "the chat template spells {question:?} in two ways");
        Ok(Self { question: question.into(), answer: answer.into(), tokens, prompt: prompt.len() })
    }
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (base, folder, pairs) = match &args[..] {
        [base, folder] => (base, Path::new(folder), include_str!("pairs.json").to_owned()),
        [base, folder, pairs] => {
            let text = std::fs::read_to_string(pairs).context(format!("cannot read {pairs}"))?;
            (base, Path::new(folder), text)
        }
        _ => bail!("usage: finetune MODEL FOLDER [PAIRS.json]"),
    };
    let (ctx, tokenizer) = (Context::cpu()?, Tokenizer::open(base)?);
    let pairs: BTreeMap<String, String> =
        serde_json::from_str(pairs.trim_start_matches('\u{feff}'))
            .context("PAIRS.json must map questions to answers")?;
    ensure!(!pairs.is_empty(), "PAIRS.json holds no questions");
    let pairs =
        pairs.iter().map(|(question, answer)| Pair::new(&tokenizer, question, answer.trim()));
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    std::fs::create_dir_all(folder).context(format!("cannot make {}", folder.display()))?;

    ctx.manual_seed(0);
    let mut model = Model::open(&ctx, base)?;
    lora::add(&mut model, &LoraConfig::new(8, ["blk"]).alpha(16.0))?;
    train(&ctx, model.module_mut(), &pairs)?;
    lora::save_peft(&model, folder)?;
    lora::save_gguf(&model, folder.join("adapter.gguf"))?;

    let mut model = Model::open(&ctx, base)?;
    lora::load(&mut model, folder.join("adapter.gguf"))?;
    let mut learnt = 0;
    for Pair { question, answer, tokens, prompt } in &pairs {
        let reply =
            tokenizer.decode(&model.generate(&tokens[..*prompt], tokens.len() - prompt)?)?;
        println!("{question:?} -> {reply:?}");
        learnt += usize::from(reply == *answer);
    }
    ensure!(learnt == pairs.len(), "only {learnt} of {} answers were learnt", pairs.len());
    Ok(())
}

fn train(ctx: &Context, network: &mut dyn CausalLm, pairs: &[Pair]) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {msg}, {eta} left")?;
    let progress = ProgressBar::new(STEPS as u64).with_style(style);

    let (mut optimizer, schedule) = (AdamW::default(), Schedule::cosine(2e-3, STEPS).warmup(4));
    for step in 0..STEPS {
        let (mut grads, mut total) = (Gradients::new(), 0.0);
        for batch in pairs.chunks(BATCH) {
            let loss = loss(ctx, network, batch)? * batch.len() / pairs.len();
            grads.accumulate(loss.backward()?)?;
            total += loss.item::<f32>()?;
        }
        grads.clip_grad_norm_(1.0);
        optimizer.set_lr(schedule.lr(step));
        optimizer.step(network, &grads)?;

        if step % 10 == 0 || step + 1 == STEPS {
            progress.suspend(|| println!("step {}: loss {total:.4}", step + 1));
        }
        progress.set_message(format!("loss {total:.4}"));
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(())
}

/// The loss on the answers' tokens. Rows are padded at the end, which no earlier token sees.
fn loss(ctx: &Context, network: &dyn CausalLm, batch: &[Pair]) -> Result<Tensor> {
    let time = batch.iter().map(|pair| pair.tokens.len()).max().unwrap_or(0);
    let (mut tokens, mut places, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for pair in batch {
        let start = tokens.len();
        places.extend((pair.prompt..pair.tokens.len()).map(|at| (start + at - 1) as i64));
        targets.extend_from_slice(&pair.tokens[pair.prompt..]);
        tokens.extend_from_slice(&pair.tokens);
        tokens.resize(start + time, 0);
    }
    let tokens = ctx.tensor(&tokens, (batch.len(), time))?;
    let hidden =
        network.forward(&tokens, &ctx.arange(time).expand_as(&tokens), &mut KvCache::new());
    let hidden = hidden.flatten(0, 1).index_select(0, &ctx.tensor(&places, places.len())?);
    let logits = network.logits(&hidden.unsqueeze(0)).squeeze(0);
    Ok(logits.cross_entropy(&ctx.tensor(&targets, targets.len())?))
}
