//! The files of a port.

use std::fs;
use std::path::Path;

use super::file::{ModelFile, model_file};
use super::names::{Taken, snake_case};
use super::wrap::wrap;
use crate::checkpoint::save_safetensors;
use crate::export::graph::Graph;
use crate::export::program::build_layers;
use crate::export::translate;
use crate::nn::{Module, StateDict, join};
use crate::{Context, Error, Result};

const ENTRIES: [&str; 4] = ["model.safetensors", "rustfmt.toml", "src", "Cargo.toml"];

/// Writes the program in a `.pt2` file as a Cargo project in `folder`.
///
/// `src/model.rs` has a struct for each of PyTorch's classes, `model.safetensors` their weights,
/// and `src/main.rs` runs them on a file of inputs. It is an error if `folder` has any of these
/// already.
///
/// ```
/// let folder = tempfile::tempdir().unwrap();
/// ggml_torch::export::port("tests/data/export/classifier.pt2", &folder)?;
/// let source = std::fs::read_to_string(folder.path().join("src/model.rs")).unwrap();
/// assert!(source.contains("head: Linear::new(ctx, 32, 5)"));
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn port(program: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<()> {
    let (program, folder) = (program.as_ref(), folder.as_ref());
    if let Some(entry) =
        ENTRIES.iter().map(|x| folder.join(x)).find(|x| x.symlink_metadata().is_ok())
    {
        let why = format!("{} exists, and a port replaces nothing", entry.display());
        return Err(Error::InvalidArgument(why));
    }
    let ctx = Context::cpu()?;
    let mut graph = translate::read(&ctx, program)?;
    let model = model_file(&mut graph).map_err(|why| Error::format(program, why))?;
    let weights = weights(&ctx, &graph, &model).map_err(translate::damaged_in(program))?;

    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let draft = tempfile::tempdir_in(folder).map_err(Error::io(folder))?;
    fs::create_dir(draft.path().join("src")).map_err(Error::io(folder))?;
    save_safetensors(draft.path().join("model.safetensors"), &weights)?;
    for (name, text) in [
        ("Cargo.toml", &manifest(&model.name)[..]),
        ("rustfmt.toml", "use_small_heuristics = \"Max\"\n"),
        ("src/main.rs", &main_file(&graph, &model)),
        ("src/model.rs", &model.text),
    ] {
        fs::write(draft.path().join(name), text).map_err(Error::io(&folder.join(name)))?;
    }
    ENTRIES.iter().try_for_each(|entry| {
        fs::rename(draft.path().join(entry), folder.join(entry)).map_err(Error::io(folder))
    })
}

fn weights(ctx: &Context, graph: &Graph, model: &ModelFile) -> Result<StateDict> {
    let own = model.weights.iter().map(|&at| &graph.weights[at]);
    let mut state = StateDict::from_iter(own.map(|weight| (&weight.key, weight.tensor.clone())));
    let layers = build_layers(ctx, graph)?;
    for &at in &model.layers {
        let tensors = layers[at].state_dict().into_iter();
        state.extend(tensors.map(|(key, tensor)| (join(&graph.layers[at].path, &key), tensor)));
    }
    Ok(state)
}

fn manifest(name: &str) -> String {
    // A library that was built from a checkout may be newer than any in the registry.
    let checkout = Some(env!("CARGO_MANIFEST_DIR")).filter(|path| Path::new(path).is_dir());
    let path = checkout.map(|path| format!(", path = {}", serde_json::Value::from(path)));
    format!(
        r#"[package]
name = "{}-port"
version = "0.1.0"
edition = "2024"

[dependencies]
anyhow = "1"
ggml-torch = {{ version = "{}"{} }}

# Its kernels are unusably slow without optimisation.
[profile.dev.package.ggml-torch]
opt-level = 3

[workspace]
"#,
        snake_case(name).trim_end_matches('_').replace('_', "-"),
        env!("CARGO_PKG_VERSION"),
        path.unwrap_or_default(),
    )
}

fn main_file(graph: &Graph, model: &ModelFile) -> String {
    let argument = |&param: &usize| match graph.inputs.each.get(param) {
        Some(input) => format!("input({:?})?", input.name),
        None => "&ctx".into(),
    };
    let call =
        format!("model.forward({})", Vec::from_iter(model.params.iter().map(argument)).join(", "));
    let mut taken = Taken::default();
    let names = Vec::from_iter(graph.outputs.iter().map(|output| {
        let name = model.wanted_names.get(output).filter(|name| *name != "output_file");
        taken.unique(name.map_or("output", |name| name), "_")
    }));
    let run = match names.len() {
        1 => wrap("let outputs = ", &format!("[{call}]"), ";", 1),
        _ => {
            let names = names.join(", ");
            wrap(&format!("let ({names}) = "), &call, ";", 1)
                + &wrap("let outputs = ", &format!("[{names}]"), ";", 1)
        }
    };
    let has_inputs = model.params.iter().any(|&param| param < graph.inputs.each.len());
    let read_inputs = r#"    let inputs = Checkpoint::open(input_file)?.state_dict(&ctx)?;
    let input = |name| inputs.get(name).with_context(|| format!("the input {name:?} is missing"));
"#;
    format!(
        r#"//! Runs the model on the tensors in IN, and writes its results to OUT as "0", "1" and so on.

mod model;

use anyhow::{{{with_context}Result, bail}};
use ggml_torch::Context;
use ggml_torch::checkpoint::{{Checkpoint, save_safetensors}};
use ggml_torch::nn::{traits};
use model::{name};

fn main() -> Result<()> {{
    let [_, weights, {input_file}, output_file] = &Vec::from_iter(std::env::args_os())[..] else {{
        bail!("the arguments are three safetensors files: WEIGHTS IN OUT");
    }};
    let ctx = Context::cpu()?;
    let mut model = {constructor};
    model.load_state_dict(&Checkpoint::open(weights)?.state_dict(&ctx)?)?;
    model.eval();

{read_inputs}{run}    outputs[0].context().eval(&outputs)?;
    let numbered = outputs.iter().enumerate().map(|(at, x)| (at.to_string(), x.deep_clone()));
    Ok(save_safetensors(output_file, &numbered.collect())?)
}}
"#,
        with_context = if has_inputs { "Context as _, " } else { "" },
        input_file = if has_inputs { "input_file" } else { "_" },
        read_inputs = if has_inputs { read_inputs } else { "" },
        traits = if model.is_trait { "{Forward, Module}" } else { "Module" },
        name = model.name,
        constructor = model.constructor,
    )
}
