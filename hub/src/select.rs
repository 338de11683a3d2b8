//! Chooses, among a repository's files, the few that are needed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Failure, Result};

/// In the order of downloading: a vocabulary comes after its settings and weights come last, so
/// that an interrupted download never looks complete.
const SETTINGS: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// How sentence-transformers pools a model's states.
pub const EMBEDDING_SETTINGS: [&str; 4] = [
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "modules.json",
];
const NAMED_TEMPLATES: &str = "additional_chat_templates/";
const VOCABULARIES: [&[&str]; 2] = [&["tokenizer.json"], &["vocab.json", "merges.txt"]];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// What llama.cpp takes from a repository of several GGUF files.
const USUAL_VARIANT: &str = "Q4_K_M";

/// How much of a model a command reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Everything,
    Tokenizer,
}

#[derive(Debug)]
pub enum Selection {
    /// The files but for the [shards](Self::shards).
    Folder(Vec<String>),
    /// The parts of one GGUF file.
    Gguf(Vec<String>),
}

impl Selection {
    /// `variant` is the name or the type of a GGUF file. Without one, safetensors are preferred.
    pub fn new(names: &[&str], variant: Option<&str>, need: Need) -> Result<Self> {
        let mut names = names.to_vec();
        names.sort_unstable();
        let has = |name: &&str| names.contains(name);
        let has_config = has(&SETTINGS[0]);

        let vocabulary = VOCABULARIES.into_iter().find(|files| files.iter().all(has));
        let weights = [WEIGHTS, INDEX].into_iter().find(has).filter(|_| has_config);
        let is_enough = match need {
            Need::Tokenizer => has_config && vocabulary.is_some(),
            Need::Everything => weights.is_some(),
        };
        if is_enough && variant.is_none() {
            let is_template =
                |name: &&str| name.starts_with(NAMED_TEMPLATES) && name.ends_with(".jinja");
            let files = (SETTINGS.into_iter().filter(has))
                .chain(
                    EMBEDDING_SETTINGS.into_iter().filter(|n| has(n) && need == Need::Everything),
                )
                .chain(names.iter().copied().filter(is_template))
                .chain(vocabulary.into_iter().flatten().copied())
                .chain(weights.filter(|_| need == Need::Everything));
            return Ok(Self::Folder(files.map(str::to_owned).collect()));
        }

        let models = gguf_models(&names);
        if models.is_empty() {
            return Err(Failure(match (weights, variant) {
                (Some(_), Some(variant)) => format!(
                    "it has safetensors and no GGUF file: leave out :{variant}, and convert it if \
                     you want that type"
                ),
                (Some(_), None) => "it has no tokenizer.json".into(),
                (None, _) => "it has neither GGUF files nor config.json with safetensors".into(),
            }));
        }
        Ok(Self::Gguf(choose(&models, variant)?.iter().map(|&name| name.to_owned()).collect()))
    }

    /// The files that the index names, if there is one. It must be in `snapshot` by now.
    pub fn shards(&self, snapshot: &Path) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if !self.files().iter().any(|name| name == INDEX) {
            return Ok(BTreeSet::new());
        }
        let path = snapshot.join(INDEX);
        let json = std::fs::read_to_string(&path).map_err(Failure::io(&path))?;
        let index: Index = serde_json::from_str(json.trim_start_matches('\u{FEFF}'))
            .map_err(|error| Failure(format!("{INDEX} is damaged: {error}")))?;
        Ok(index.weight_map.into_values().collect())
    }

    pub fn files(&self) -> &[String] {
        let (Self::Folder(files) | Self::Gguf(files)) = self;
        files
    }

    pub fn has_tokenizer(&self) -> bool {
        let is_vocabulary = |name: &String| VOCABULARIES.iter().any(|files| files[0] == name);
        self.files().iter().any(is_vocabulary)
    }

    /// What to open, once the files are in `snapshot`.
    pub fn path_in(&self, snapshot: &Path) -> PathBuf {
        match self {
            Self::Folder(_) => snapshot.to_owned(),
            Self::Gguf(parts) => snapshot.join(&parts[0]),
        }
    }
}

/// The parts of each GGUF model.
fn gguf_models<'a>(names: &[&'a str]) -> Vec<Vec<&'a str>> {
    let is_model = |name: &&&str| {
        let name = name.to_lowercase();
        name.ends_with(".gguf") && !name.contains("mmproj")
    };
    names.iter().filter(is_model).filter_map(|name| all_parts(name, names)).collect()
}

fn choose<'a>(models: &'a [Vec<&str>], variant: Option<&str>) -> Result<&'a [&'a str]> {
    if let (None, [only]) = (variant, models) {
        return Ok(only);
    }

    let wanted = variant.unwrap_or(USUAL_VARIANT).to_lowercase();
    let matches = |parts: &&Vec<&str>| {
        let name = parts[0].to_lowercase();
        // F16 must not match BF16, nor Q4_K match Q4_K_M.
        let words = format!("-{}-", name.replace(['.', '/'], "-"));
        name == wanted || words.contains(&format!("-{}-", wanted.replace(['.', '/'], "-")))
    };
    match models.iter().filter(matches).min_by_key(|parts| parts[0].len()) {
        Some(parts) => Ok(parts),
        None => {
            let choices: Vec<&str> = models.iter().map(|parts| parts[0]).collect();
            Err(Failure(format!(
                "choose one of its files with OWNER/NAME:FILE: {}",
                choices.join(", ")
            )))
        }
    }
}

/// The parts of the file that starts with `first`, if `names` has them all. A file that is not
/// named like `x-00001-of-00003.y` is its only part, and a later part starts no file.
fn all_parts<'a>(first: &'a str, names: &[&'a str]) -> Option<Vec<&'a str>> {
    let numbered = first.rsplit_once("-of-").and_then(|(head, tail)| {
        let (stem, number) = head.rsplit_once('-')?;
        let count: usize = tail.split('.').next()?.parse().ok()?;
        Some((stem, number.parse::<usize>().ok()?, count, tail))
    });
    let Some((stem, number, count, tail)) = numbered else { return Some(vec![first]) };
    let is_part = |name: &&str| {
        let number = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(tail));
        number.is_some_and(|n| n.trim_end_matches("-of-").parse::<isize>().is_ok())
    };
    let parts: Vec<&str> = names.iter().copied().filter(is_part).collect();
    (number <= 1 && parts.first() == Some(&first) && parts.len() >= count).then_some(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(names: &str, variant: Option<&str>, need: Need) -> Result<String> {
        let names: Vec<&str> = names.split_whitespace().collect();
        Ok(Selection::new(&names, variant, need)?.files().join(" "))
    }

    #[test]
    fn a_folder_needs_its_settings_one_vocabulary_and_one_set_of_weights() {
        let names = "README.md config.json consolidated.safetensors merges.txt vocab.json \
            model-00002-of-00002.safetensors model-00001-of-00002.safetensors onnx/model.onnx \
            model.safetensors.index.json pytorch_model.bin tokenizer.json x.gguf";
        assert_eq!(select(names, None, Need::Tokenizer).unwrap(), "config.json tokenizer.json");
        assert_eq!(
            select(names, None, Need::Everything).unwrap(),
            "config.json tokenizer.json model.safetensors.index.json"
        );
    }

    #[test]
    fn a_gguf_file_is_chosen_by_type_or_name() {
        let names = "m-BF16.gguf m.f16.gguf m-Q4_K_M.gguf mmproj-F16.gguf \
            Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
        let chosen = |variant| select(names, variant, Need::Everything);
        assert_eq!(chosen(None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(chosen(Some("F16")).unwrap(), "m.f16.gguf");
        assert_eq!(chosen(Some("m-BF16.gguf")).unwrap(), "m-BF16.gguf");
        assert_eq!(chosen(Some("q8_0")).unwrap().split(' ').count(), 2);
        for absent in ["Q4_K", "Q2_K"] {
            assert!(chosen(Some(absent)).unwrap_err().to_string().contains("m-BF16.gguf, "));
        }
    }
}
