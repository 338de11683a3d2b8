//! Reads the tokenizer files of a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Tokenizer as Pipeline};

use super::conventions::{Conventions, DEFAULT_TEMPLATE, EOS, ROLES};
use crate::{Error, Result, checkpoint};

/// The ids that the folder declares to end a generation.
pub(super) fn end_tokens(folder: &Path) -> Result<Vec<u32>> {
    for name in ["generation_config.json", "config.json"] {
        let path = folder.join(name);
        if let Some(ids) = end_tokens_of(&read_json(&path)?) {
            return ids.map_err(|why| Error::format(&path, why));
        }
    }
    Ok(Vec::new())
}

/// Those that `config` declares, if it has the key.
pub(super) fn end_tokens_of(config: &Value) -> Option<Result<Vec<u32>, String>> {
    let ids = match text_setting(config, "eos_token_id") {
        Value::Null => return None,
        Value::Array(ids) => ids,
        id => std::slice::from_ref(id),
    };
    let id = |value: &Value| match value.as_f64() {
        Some(id) if id == f64::from(id as u32) => Ok(id as u32),
        _ => Err(format!("eos_token_id has {value}, which is no id")),
    };
    // Some configs spell "none" as -1.
    Some(ids.iter().filter(|id| !id.is_null() && **id != -1).map(id).collect())
}

/// A multimodal model keeps its language model's settings apart.
fn text_setting<'a>(config: &'a Value, key: &str) -> &'a Value {
    if config[key].is_null() { &config["text_config"][key] } else { &config[key] }
}

pub(super) fn conventions(folder: &Path, pipeline: &Pipeline) -> Result<Conventions> {
    let config = read_json(&folder.join("tokenizer_config.json"))?;
    let older = read_json(&folder.join("special_tokens_map.json"))?;
    let model = read_json(&folder.join("config.json"))?;
    let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(str::to_owned);
    let role = |&(role, _): &(&'static str, _)| {
        let id = text_setting(&model, &format!("{role}_id")).as_u64();
        let by_id = || pipeline.id_to_token(id?.try_into().ok()?);
        let declared = config.get(role).or(older.get(role));
        Some((role, declared.map_or_else(by_id, text)?))
    };
    Ok(Conventions {
        roles: ROLES.iter().filter_map(role).collect(),
        add_bos: config["add_bos_token"].as_bool(),
        add_eos: false,
        end_tokens: end_tokens(folder)?,
        chat_templates: chat_templates(folder, &config)?,
    })
}

/// A misspelled end token would never end a generation.
pub(super) fn check_eos(folder: &Path, pipeline: &Pipeline, said: &Conventions) -> Result<()> {
    let is_unknown = |text: &&String| !text.is_empty() && pipeline.token_to_id(text).is_none();
    match said.roles.get(EOS).filter(is_unknown) {
        Some(text) => Err(Error::format(
            folder,
            format!("the tokenizer's {EOS} is {text:?}, which is not in its vocabulary"),
        )),
        None => Ok(()),
    }
}

/// Files of their own take the place of all the templates in a config, as in transformers.
fn chat_templates(folder: &Path, config: &Value) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    let default = folder.join("chat_template.jinja");
    if default.exists() {
        templates.insert(DEFAULT_TEMPLATE.to_owned(), read_text(&default)?);
    }
    let others = folder.join("additional_chat_templates");
    if others.is_dir() {
        for entry in others.read_dir().map_err(Error::io(&others))? {
            let path = entry.map_err(Error::io(&others))?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if let Some(name) = name.strip_suffix(".jinja").filter(|name| !name.starts_with('.')) {
                templates.insert(name.to_owned(), read_text(&path)?);
            }
        }
    }
    if !templates.is_empty() {
        return Ok(templates);
    }

    let processor = read_json(&folder.join("chat_template.json"))?;
    let holder = if config["chat_template"].is_null() { &processor } else { config };
    let listed: Vec<(Option<&str>, &Value)> = match &holder["chat_template"] {
        Value::Array(all) => all.iter().map(|t| (t["name"].as_str(), &t["template"])).collect(),
        Value::Object(all) => all.iter().map(|(name, t)| (Some(name.as_str()), t)).collect(),
        template => vec![(Some(DEFAULT_TEMPLATE), template)],
    };
    let owned = |(name, source): (Option<&str>, &Value)| {
        Some((name?.to_owned(), source.as_str()?.to_owned()))
    };
    Ok(listed.into_iter().filter_map(owned).collect())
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
    } else if vocab.exists() && merges.exists() && class(folder, &config)?.starts_with("gpt2") {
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

    // Fine-tunes often list their new markers, or make one special, here alone.
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut listed: Vec<(u32, AddedToken)> = listed
        .filter_map(|(id, token)| {
            Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?))
        })
        .collect();
    listed.sort_by_key(|(id, _)| *id);
    let known = pipeline.get_added_vocabulary().get_added_tokens_decoder();
    listed.retain(|(id, token)| {
        known.get(id).is_none_or(|old| old.content == token.content && old != token)
    });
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

/// `vocab.json` and `merges.txt` do not say how to split text: the tokenizer's class does. Where
/// none is given, it is named after the model's type. The name is in lower case.
fn class(folder: &Path, config: &Value) -> Result<String> {
    let model = read_json(&folder.join("config.json"))?;
    let name = config["tokenizer_class"].as_str().or(model["model_type"].as_str());
    Ok(name.unwrap_or_default().to_lowercase())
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
