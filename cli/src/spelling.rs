//! llama.cpp's spellings: flags of one dash and several letters, which clap would read as clusters,
//! and flags that change nothing here.

use std::ffi::OsString;

const LONG_FORMS: [(&str, &str); 22] = [
    ("-cram", "--cache-ram"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-dev", "--device"),
    ("-hf", "--hf-repo"),
    ("-hff", "--hf-file"),
    ("-hfr", "--hf-repo"),
    ("-jf", "--json-schema-file"),
    ("-md", "--model-draft"),
    ("-ngl", "--gpu-layers"),
    ("-np", "--parallel"),
    ("-npl", "--parallel"),
    ("-rea", "--reasoning"),
    ("-sp", "--special"),
    ("-st", "--single-turn"),
    ("-sys", "--system-prompt"),
    ("-sysf", "--system-prompt-file"),
    ("-ts", "--tensor-split"),
    ("-cnv", "--conversation"),
    ("-no-cnv", "--no-conversation"),
    ("-if", "--interactive-first"),
    ("-mli", "--multiline-input"),
];

/// We lack these, and each would pass for one of our short flags with its value attached.
const ABSENT: &str = "-cl -cmoe -cmoed -cpent -ctkd -ctvd -ctxcp -devd -dr -fitc -fitt -mg -mm -mmp \
    -mmu -mu -mv -ncmoe -ncmoed -ngld -nopo -oe -ot -otd -pg -pps -ptc -rpc -sm -sps -tbd -td -to";

/// What follows a flag.
#[derive(Clone, Copy)]
enum Value {
    None,
    Number,
    /// Perhaps `on`, `off` or their like.
    Switch,
}

/// These tune llama.cpp's speed or its logs, or ask for what we always do.
const HARMLESS: [(&str, Value); 3] = [
    (
        "--jinja --mmap --mlock --warmup --no-warmup --perf --no-perf --simple-io --swa-full \
         --display-prompt --no-display-prompt --log-disable --no-show-timings -cb --cont-batching \
         -kvu --kv-unified -kvo --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack -dio \
         --direct-io -ndio --no-direct-io --context-shift --no-context-shift --cache-prompt \
         --prompt-cache-all --metrics --embedding --embeddings --no-webui --no-ui --no-mmproj",
        Value::None,
    ),
    (
        "-b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http --cache-reuse --poll \
         --prio -dt --defrag-thold",
        Value::Number,
    ),
    ("-fa --flash-attn -fit --fit -co --color", Value::Switch),
];

/// These ask for what one subcommand is for.
const IMPLIED: [(&str, &str); 2] = [
    ("chat", "--conversation -i --interactive --interactive-first"),
    ("generate", "--no-conversation"),
];

/// `words` as clap should see them. The value of a text flag stays what it is.
pub fn long_forms(words: impl Iterator<Item = OsString>, cli: &clap::Command) -> Vec<OsString> {
    let (text_flags, mut words, mut spelled) = (text_flags(cli), words.peekable(), Vec::new());
    while let Some(word) = words.next() {
        let name = long_form(word.to_str().unwrap_or_default());
        let lists = |names: &str| names.split_whitespace().any(|each| each == name);
        let is_in = |command: &str| spelled.get(1).is_some_and(|word| word == command);
        if let Some((_, value)) = HARMLESS.iter().find(|(names, _)| lists(names)) {
            words.next_if(|next| value.is(next.to_str().unwrap_or_default()));
        } else if !IMPLIED.iter().any(|(command, names)| is_in(command) && lists(names)) {
            spelled.push(if word.to_str().is_some() { name.as_str().into() } else { word });
            match name.as_str() {
                "--" => spelled.extend(&mut words),
                _ if text_flags.contains(&name) => spelled.extend(words.next()),
                _ => {}
            }
        }
    }
    spelled
}

fn long_form(word: &str) -> String {
    match LONG_FORMS.iter().find(|(short, _)| word == *short) {
        Some((_, long)) => (*long).into(),
        // With two dashes it is refused by name.
        None if ABSENT.split_whitespace().any(|each| each == word) => format!("-{word}"),
        None if word.starts_with("-h") && word != "-h" => format!("-{word}"),
        None => word.into(),
    }
}

/// The flags whose values may look like flags.
fn text_flags(cli: &clap::Command) -> Vec<String> {
    let flags = cli.get_subcommands().flat_map(clap::Command::get_arguments);
    let mut names = Vec::new();
    for flag in flags.filter(|flag| flag.is_allow_hyphen_values_set()) {
        let long = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        names.extend(long.map(|name| format!("--{name}")));
        names.extend(flag.get_short().map(|letter| format!("-{letter}")));
    }
    names
}

impl Value {
    fn is(self, word: &str) -> bool {
        match self {
            Self::None => false,
            Self::Number => word.parse::<f64>().is_ok(),
            Self::Switch => ["on", "off", "auto", "true", "false", "1", "0"].contains(&word),
        }
    }
}
