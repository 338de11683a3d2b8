use ggml_torch::nn::{
    Activation, Embedding, Forward, LayerNorm, Linear, Module, ModuleDict, Sequential,
};
use ggml_torch::{Context, Tensor};

use crate::{context, keys, panic_message, values};

#[derive(Module)]
struct Everything {
    scale: Tensor,
    #[module(buffer)]
    running: Vec<Tensor>,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    #[module(flatten)]
    inner: Wrapper<Linear>,
    #[module(skip)]
    _cache: (Tensor, std::time::Duration),
    r#type: Box<Embedding>,
    absent: Option<Linear>,
    grid: [Vec<Option<Tensor>>; 2],
    choice: Choice,
    heads: usize,
}

#[derive(Module)]
struct Wrapper<M>(M);

#[derive(Module)]
enum Choice {
    Nothing,
    Pair(Tensor, Tensor),
    Named { gate: Tensor },
}

fn everything(ctx: &Context) -> Everything {
    let tensor = || ctx.randn(2);
    Everything {
        scale: tensor(),
        running: vec![tensor()],
        norm: LayerNorm::new(ctx, 2).bias(false),
        inner: Wrapper(Linear::new(ctx, 2, 3)),
        _cache: (tensor(), Default::default()),
        r#type: Box::new(Embedding::new(ctx, 4, 2)),
        absent: None,
        grid: [vec![None, Some(tensor())], vec![Some(tensor())]],
        choice: Choice::Pair(tensor(), tensor()),
        heads: 4,
    }
}

#[test]
fn fields_and_attributes_give_the_keys() {
    let ctx = context();
    let mut model = everything(&ctx);
    let expected = "scale running.0 LayerNorm.weight weight bias type.weight grid.0.1 grid.1.0 \
                    choice.0 choice.1";
    assert_eq!(keys(&model.state_dict()).join(" "), expected);
    assert_eq!((model.parameters().len(), model.buffers().len()), (9, 1));
    assert_eq!(model.named_buffers()[0].0, "running.0");
    assert!(model.named_parameters().iter().all(|(key, _)| key != "running.0"));

    let other = everything(&ctx).state_dict();
    model.load_state_dict(&other).unwrap();
    for (key, tensor) in model.state_dict() {
        assert_eq!(values(&tensor), values(&other[&key]), "{key}");
    }

    assert!(Choice::Nothing.state_dict().is_empty());
    assert_eq!(keys(&Choice::Named { gate: ctx.ones(1) }.state_dict()), ["gate"]);
}

#[test]
fn fields_whose_keys_collide_are_refused() {
    #[derive(Module)]
    struct Twice(#[module(flatten)] Linear, #[module(rename = "bias")] Tensor);

    let ctx = context();
    let module = Twice(Linear::new(&ctx, 1, 1), ctx.ones(1));
    assert!(panic_message(|| module.state_dict()).contains("the key \"bias\""));
}

#[test]
fn modules_are_assembled_at_run_time() {
    let ctx = context();
    let mut dict = ModuleDict::new();
    dict.register_parameter("scale", ctx.ones(2));
    dict.register_buffer("steps", ctx.zeros(()));
    dict.register_module("proj", Linear::new(&ctx, 2, 2).bias(false));
    assert_eq!(keys(&dict.state_dict()), ["scale", "steps", "proj.weight"]);
    assert_eq!((dict.parameters().len(), dict.buffers().len()), (2, 1));

    let mut state = dict.state_dict();
    state.insert("proj.weight", ctx.full((2, 2), 3.0));
    dict.load_state_dict(&state).unwrap();
    let proj = dict.module::<Linear>("proj").unwrap();
    assert_eq!(values(&proj.forward(dict.tensor("scale").unwrap())), [6.0, 6.0]);
    assert!(dict.module::<Embedding>("proj").is_none() && dict.tensor("proj").is_none());
    assert!(panic_message(|| dict.register_buffer("a.b", ctx.ones(1))).contains("\"a.b\""));
}

#[test]
fn the_tree_folds_equal_layers() {
    #[derive(Module)]
    struct Net {
        layers: Vec<Linear>,
        head: Sequential,
        heads: usize,
    }

    let ctx = context();
    let net = Net {
        layers: (0..3).map(|_| Linear::new(&ctx, 4, 4)).collect(),
        head: Sequential::new().append(Activation::Relu).append(LayerNorm::new(&ctx, 4)),
        heads: 2,
    };
    let expected = "\
Net(
  heads=2
  (layers): ModuleList(
    (0-2): 3 x Linear(weight=[4, 4], bias=[4])
  )
  (head): Sequential(
    (0): Relu()
    (1): LayerNorm(weight=[4], bias=[4], eps=1e-5)
  )
)";
    assert_eq!(net.tree(), expected);
}

#[test]
fn a_huge_model_costs_nothing_to_declare() {
    let ctx = context();
    let model = Wrapper(Vec::from_iter((0..70).map(|_| Linear::new(&ctx, 1 << 15, 1 << 15))));
    let count: usize = model.parameters().iter().map(Tensor::numel).sum();
    assert_eq!(count, 70 * ((1 << 30) + (1 << 15)));
    assert!(model.summary().contains("75,164,221,440"));
}
