use ggml_torch::DType::{BF16, F16, F32, IQ4_NL, MXFP4, Q2_K, Q4_0, Q4_1, Q4_K, Q5_K, Q6_K, Q8_0};
use ggml_torch::Kernels;

use crate::context;

/// ggml repacks some of these, where the rows are a multiple of 8.
#[test]
fn every_choice_of_kernels_multiplies_every_type_within_rounding() {
    for (round, kernels) in [Kernels::Auto, Kernels::Avx2, Kernels::Ggml].into_iter().enumerate() {
        let ctx = context(kernels, 1 + round % 2);
        for dtype in [F16, BF16, Q8_0, Q4_0, Q4_1, Q2_K, Q4_K, Q5_K, Q6_K, IQ4_NL, MXFP4] {
            for rows in [24, 13] {
                let weights = [(); 2].map(|()| ctx.randn((rows, 256)).to(dtype));
                ctx.eval(&weights).unwrap();
                for tokens in [1, 7, 33] {
                    let x = ctx.randn((tokens, 256));
                    x.eval().unwrap();
                    // The second product finds the first one's plan.
                    let products = weights.each_ref().map(|w| x.linear(w, None).to_vec::<f32>());
                    for (got, weight) in products.into_iter().zip(&weights) {
                        let got = ctx.tensor(&got.unwrap(), (tokens, rows)).unwrap();
                        let exact = (x.unsqueeze(1) * weight.to(F32)).sum(-1);
                        let error = (got - exact).pow(2).mean(..).sqrt().item::<f32>().unwrap();
                        // The sums are about 16.
                        assert!(error < 0.25, "{kernels:?} {dtype} {tokens}x{rows}: {error}");
                    }
                }
            }
        }
    }
}
