use ggml_torch::nn::{Activation, Forward, Linear, Module, Sequential};
use ggml_torch::{AttentionOptions, DType, Error, Tensor};

use crate::{context, values};

#[test]
fn the_summary_counts_ties_once() {
    #[derive(Module)]
    struct Net {
        table: Tensor,
        head: Linear,
        #[module(buffer)]
        ids: Tensor,
    }

    let ctx = context();
    let mut head = Linear::new(&ctx, 64, 100);
    head.to(DType::Q8_0).unwrap();
    let expected = "\
key          shape      dtype  parameters  bytes
table        [100, 64]  q8_0        6,400  6,800
head.weight  [100, 64]  q8_0                      tied to table
head.bias    [100]      f32           100    400
ids          [3]        i64                   24  buffer
total                               6,500  7,224";
    assert_eq!(Net { table: head.weight.clone(), head, ids: ctx.arange(3) }.summary(), expected);
}

#[test]
fn a_pending_graph_prints_as_text_and_dot() {
    let ctx = context();
    let (x, weight) = (ctx.tensor(&[1.0; 6], (2, 3)).unwrap(), ctx.randn((4, 3)) * 0.5);
    let (y, line) = (x.linear(&weight, None).narrow(1, 0, 2).relu(), line!());
    let graph = y.graph().names([("a\"];\\\n&lt;", weight)]);
    let at = format!("{}:{line}", file!());
    let text = graph.to_string();
    let lines: Vec<&str> = text.lines().collect();
    assert_eq!(lines[..2], ["%0 = stored f32 [2, 3]", r#"%1 = "a\"];\\\n&lt;" f32 [4, 3]"#]);
    assert_eq!(lines[2], format!("%2 = matmul(%0, %1) f32 [2, 4] at {at}:24"));
    assert_eq!(lines[3..], [format!("%3 = relu(%2 as [2, 2]) f32 [2, 2] at {at}:62")]);

    let dot = graph.to_dot();
    assert!(dot.contains(r#"label="\"a\\\"];\\\\\\n&amp;lt;\"\nf32 [4, 3]"];"#), "{dot}");
    assert!(dot.contains("n2 -> n3 [label=\"[2, 2]\"];"));
    assert_eq!(dot.matches("->").count(), 3);

    assert!(y.graph().to_string().contains("randn"));
    y.eval().unwrap();
    assert_eq!(y.graph().to_string(), "%0 = stored f32 [2, 2]");

    // Otherwise so long a chain is evaluated on the way, to bound its memory.
    ctx.set_detect_anomaly(true);
    let long = (0..100_000).fold(x, |x, _| x.neg());
    assert_eq!(long.graph().to_string().lines().count(), 100_001);
}

fn anomaly(tensor: Tensor) -> String {
    match tensor.eval() {
        Err(Error::Anomaly(message)) => message,
        other => panic!("{other:?}"),
    }
}

#[test]
fn anomaly_detection_names_the_first_op_and_the_users_line() {
    #[derive(Module)]
    struct Logarithm;

    const LINE: u32 = line!() + 3;
    impl Forward for Logarithm {
        fn forward(&self, x: &Tensor) -> Tensor {
            x.log()
        }
    }

    let ctx = context();
    let x = ctx.tensor(&[1.0, 0.0, -1.0], 3).unwrap();
    assert!(values(&x.log().sum(..))[0].is_nan());
    ctx.set_detect_anomaly(true);

    let net = Sequential::new().append(Logarithm).append(Activation::Tanh);
    let at = |line| format!("at {}:{line}:", file!());
    let message = anomaly(net.forward(&x).sum(..));
    assert!(message.starts_with(&format!("log f32 [3] gave NaN {}", at(LINE))), "{message}");
    assert!(anomaly(net.forward(&x.abs())).starts_with("log f32 [3] gave infinity"));
    assert!(anomaly((&x * 1e6).to(DType::F16).sum(..)).starts_with("copy f16 [3] gave infinity"));

    let mut layer = Linear::new(&ctx, 3, 1);
    layer.weight = ctx.tensor(&[0.0, f32::NAN, 0.0], (1, 3)).unwrap();
    let (y, line) = (Sequential::new().append(layer).forward(&x), line!());
    let message = anomaly(y);
    assert!(message.starts_with(&format!("matmul f32 [1, 1] gave NaN {}", at(line))), "{message}");
    assert!(message.contains("NaN was already in its input, stored f32 [1, 3]"), "{message}");
}

#[test]
fn anomaly_detection_blames_a_gradient_on_its_op() {
    let ctx = context();
    ctx.set_detect_anomaly(true);
    let x = ctx.tensor(&[0.0, 1.0], 2).unwrap().requires_grad_(true);
    let (root, line) = ((&x * 2.0).sqrt(), line!());
    let message = anomaly(root.sum(..).backward().unwrap()[&x].clone());
    assert!(message.contains(&format!("gave infinity at {}:{line}:", file!())), "{message}");
    assert!(message.ends_with("(backward)"), "{message}");
}

#[test]
fn anomaly_detection_overlooks_what_an_op_discards() {
    let ctx = context();
    ctx.set_detect_anomaly(true);
    let x = ctx.tensor(&[-200.0, 200.0], 2).unwrap();
    assert_eq!(values(&x.elu(1.0)), [-1.0, 200.0]);
    assert_eq!(values(&x.softplus()), [0.0, 200.0]);
    assert!(anomaly(x.exp().argmax(0)).starts_with("exp"));
}

#[test]
fn anomaly_detection_lets_masks_through() {
    let ctx = context();
    let (x, mask) = (ctx.randn((1, 2, 3, 4)), ctx.arange(3).lt(2));
    let run = || {
        let scores = x.matmul(&x.transpose(-1, -2)).diag_mask_inf(0) * 0.5;
        let fused = x.flash_attention(&x, &x, &AttentionOptions::new().mask(&mask));
        values(&(scores.masked_fill(&mask.eq(false), f32::NEG_INFINITY).softmax(-1).matmul(&fused)))
    };
    let plain = run();
    ctx.set_detect_anomaly(true);
    approx::assert_abs_diff_eq!(run()[..], plain[..], epsilon = 1e-5);
    let all_hidden = x.masked_fill(&x.eq(&x), f32::NEG_INFINITY).softmax(-1);
    assert!(anomaly(all_hidden).contains("infinity was already in its input, where"));
}
