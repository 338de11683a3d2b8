//! llama.cpp's flags of one dash and several letters, which clap would read as clusters.

use std::ffi::OsString;

const LONG_FORMS: [(&str, &str); 4] = [
    ("-ngl", "--gpu-layers"),
    ("-ts", "--tensor-split"),
    ("-dev", "--device"),
    ("-sp", "--special"),
];

/// `words` with those flags in their long forms, except where one is the value of a text flag.
pub fn long_forms(words: impl Iterator<Item = OsString>, cli: &clap::Command) -> Vec<OsString> {
    let flags = cli.get_subcommands().flat_map(clap::Command::get_arguments);
    let mut text_flags = Vec::new();
    for flag in flags.filter(|flag| flag.is_allow_hyphen_values_set()) {
        let long = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        text_flags.extend(long.map(|name| OsString::from(format!("--{name}"))));
        text_flags.extend(flag.get_short().map(|letter| format!("-{letter}").into()));
    }
    let mut is_text = false;
    let spell = |word: OsString| {
        if std::mem::take(&mut is_text) {
            return word;
        }
        is_text = text_flags.contains(&word);
        LONG_FORMS.iter().find(|(short, _)| word == *short).map_or(word, |(_, long)| long.into())
    };
    words.map(spell).collect()
}
