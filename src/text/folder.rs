//! Reads the tokenizer files of a Hugging Face folder.

use std::path::Path;

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer as Pipeline};

use super::conventions::{Conventions, ROLES};
use crate::{Error, Result, checkpoint};

/// The ids that the folder declares to end a generation.
pub(super) fn end_tokens(folder: &Path) -> Result<Vec<u32>> {
    for name in ["generation_config.json", "config.json"] {
        let config = read_json(&folder.join(name))?;
        let ids = match &config["eos_token_id"] {
            Value::Null => continue,
            Value::Array(ids) => ids,
            id => std::slice::from_ref(id),
        };
        return Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect());
    }
    Ok(Vec::new())
}

pub(super) fn conventions(folder: &Path, pipeline: &Pipeline) -> Result<Conventions> {
    let config = read_json(&folder.join("tokenizer_config.json"))?;
    let older = read_json(&folder.join("special_tokens_map.json"))?;
    let model = read_json(&folder.join("config.json"))?;
    let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(str::to_owned);
    let role = |&(role, _): &(&'static str, _)| {
        let by_id = || pipeline.id_to_token(model[format!("{role}_id")].as_u64()?.try_into().ok()?);
        let declared = config.get(role).or(older.get(role));
        Some((role, declared.map_or_else(by_id, text)?))
    };
    Ok(Conventions {
        roles: ROLES.iter().filter_map(role).collect(),
        add_bos: config["add_bos_token"].as_bool(),
        end_tokens: end_tokens(folder)?,
        chat_template: chat_template(folder, &config)?,
    })
}

fn chat_template(folder: &Path, config: &Value) -> Result<Option<String>> {
    let own_file = folder.join("chat_template.jinja");
    if own_file.exists() {
        return read_text(&own_file).map(Some);
    }
    let processor = read_json(&folder.join("chat_template.json"))?;
    let template = match &config["chat_template"] {
        Value::Null => Some(&processor["chat_template"]),
        Value::Array(all) => all.iter().find(|t| t["name"] == "default").map(|t| &t["template"]),
        template => Some(template),
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}

pub(super) fn has_vocabulary(folder: &Path) -> bool {
    ["tokenizer.json", "vocab.json"].iter().any(|name| folder.join(name).exists())
}

pub(super) fn pipeline(folder: &Path) -> Result<Pipeline> {
    let [json, vocab, merges, model] =
        ["tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model"]
            .map(|name| folder.join(name));
    let config = read_json(&folder.join("tokenizer_config.json"))?;
    let mut pipeline = if json.exists() {
        pipeline_from_json(&json)?
    } else if vocab.exists() && merges.exists() && is_gpt2(folder, &config)? {
        gpt2_pipeline(&vocab, &merges)?
    } else if let Some(other) = [model, vocab].iter().find(|path| path.exists()) {
        return Err(Error::Unsupported(format!(
            "{} cannot be read without a tokenizer.json, which transformers writes with \
             AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
            other.display()
        )));
    } else {
        return Err(Error::NoTokenizer);
    };

    // Fine-tunes often list their new markers here alone.
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut listed: Vec<(u32, AddedToken)> = listed
        .filter_map(|(id, token)| {
            Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?))
        })
        .collect();
    listed.sort_by_key(|(id, _)| *id);
    let known = pipeline.get_added_vocabulary().get_added_tokens_decoder();
    listed.retain(|(id, _)| !known.contains_key(id));
    pipeline.add_tokens(listed.into_iter().map(|(_, token)| token)).map_err(damaged(folder))?;
    Ok(pipeline)
}

pub(super) fn pipeline_from_json(path: &Path) -> Result<Pipeline> {
    // The general reader is slower, but explains a file that is not JSON at all.
    let explain =
        |reason| checkpoint::read_json(path).err().unwrap_or_else(|| damaged(path)(reason));
    let mut pipeline: Pipeline = read_text(path)?.parse().map_err(explain)?;
    // These are left over from training, and transformers applies them only on request.
    pipeline.with_padding(None).with_truncation(None).map_err(damaged(path))?;
    Ok(pipeline)
}

/// `vocab.json` and `merges.txt` do not say how to split text: the tokenizer's class does.
fn is_gpt2(folder: &Path, config: &Value) -> Result<bool> {
    Ok(match config["tokenizer_class"].as_str() {
        Some(class) => class.starts_with("GPT2Tokenizer"),
        None => read_json(&folder.join("config.json"))?["model_type"] == "gpt2",
    })
}

fn gpt2_pipeline(vocab: &Path, merges: &Path) -> Result<Pipeline> {
    let model = BPE::from_file(&vocab.to_string_lossy(), &merges.to_string_lossy());
    let mut pipeline = Pipeline::new(model.build().map_err(damaged(vocab))?);
    let bytes = ByteLevel::default().add_prefix_space(false);
    pipeline.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    let end = Some("<|endoftext|>").filter(|end| pipeline.token_to_id(end).is_some());
    pipeline.add_tokens(end.map(|end| AddedToken::from(end, true))).map_err(damaged(vocab))?;
    Ok(pipeline)
}

fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    Ok(text.trim_start_matches('\u{FEFF}').to_owned())
}

/// `Null` where the file is absent.
fn read_json(path: &Path) -> Result<Value> {
    if path.exists() { checkpoint::read_json(path) } else { Ok(Value::Null) }
}

fn damaged(path: &Path) -> impl FnOnce(tokenizers::Error) -> Error {
    move |reason| Error::format(path, reason.to_string())
}
