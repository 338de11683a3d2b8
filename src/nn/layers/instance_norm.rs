//! Instance normalization.

use super::affine::affine_module;
use crate::nn::Forward;
use crate::nn::inspect::trace;
use crate::{Context, Tensor};

macro_rules! instance_norm {
    ($name:ident, $rank:literal, $shape:literal) => {
        #[doc = concat!("[`Tensor::instance_norm`] of `", $shape, "`, whose batch may be absent.")]
        #[derive(Clone, Debug)]
        #[must_use]
        #[non_exhaustive]
        pub struct $name {
            /// `[channels]`, starting as ones.
            pub weight: Tensor,
            /// `[channels]`, starting as zeros.
            pub bias: Tensor,
            eps: f32,
            affine: bool,
        }

        affine_module!($name, [weight, bias], [eps]);

        impl $name {
            /// As in PyTorch, it has no parameters until [`affine`](Self::affine) says so.
            #[track_caller]
            pub fn new(ctx: &Context, channels: usize) -> Self {
                let (weight, bias) = (ctx.ones(channels), ctx.zeros(channels));
                Self { weight, bias, eps: 1e-5, affine: false }
            }

            /// What is added to the variance. The default is 1e-5.
            pub fn eps(self, eps: f32) -> Self {
                Self { eps, ..self }
            }

            /// Whether it has parameters. Without them it has no keys, and ignores its `weight` and
            /// `bias`.
            pub fn affine(self, affine: bool) -> Self {
                Self { affine, ..self }
            }
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                let batch = if x.dim() < $rank { x.unsqueeze(0) } else { x.clone() };
                let (name, sizes) = (stringify!($name), x.sizes());
                assert!(batch.dim() == $rank, "{name}: shape {sizes:?} is not {}", $shape);
                let [weight, bias] =
                    [&self.weight, &self.bias].map(|own| self.affine.then_some(own));
                trace::layer(self, x, batch.instance_norm(weight, bias, self.eps).view_as(x))
            }
        }
    };
}

instance_norm!(InstanceNorm1d, 3, "[batch, channels, length]");
instance_norm!(InstanceNorm2d, 4, "[batch, channels, height, width]");
instance_norm!(InstanceNorm3d, 5, "[batch, channels, depth, height, width]");
