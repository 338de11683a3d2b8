//! Layers that change a shape, and have no weights.

use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::{Int, InterpolateOptions, Tensor};

/// [`Tensor::flatten`] as a layer.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct Flatten {
    start_dim: i64,
    end_dim: i64,
}

impl Default for Flatten {
    fn default() -> Self {
        Self { start_dim: 1, end_dim: -1 }
    }
}

impl Flatten {
    /// Merges all dimensions but the first.
    pub fn new() -> Self {
        Self::default()
    }

    /// The first dimension that is merged. The default is 1.
    pub fn start_dim(self, dim: impl Int) -> Self {
        Self { start_dim: dim.int(), ..self }
    }

    /// The last dimension that is merged. The default is -1.
    pub fn end_dim(self, dim: impl Int) -> Self {
        Self { end_dim: dim.int(), ..self }
    }
}

impl Forward for Flatten {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.flatten(self.start_dim, self.end_dim))
    }
}

/// [`Tensor::interpolate`] as a layer.
///
/// ```
/// use ggml_torch::nn::{Forward, Upsample};
/// use ggml_torch::{Context, InterpolateOptions, InterpolationMode};
///
/// let up = Upsample::new(InterpolateOptions::scale_factor(2.0).mode(InterpolationMode::Bilinear));
/// assert_eq!(up.forward(&Context::cpu()?.randn((1, 3, 4, 5))).sizes(), [1, 3, 8, 10]);
/// # Ok::<(), ggml_torch::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct Upsample(InterpolateOptions);

impl Upsample {
    /// Resizes as `options` say.
    pub fn new(options: InterpolateOptions) -> Self {
        Self(options)
    }
}

impl Forward for Upsample {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.interpolate(&self.0))
    }
}

macro_rules! shuffling {
    ($($name:ident, $function:ident;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($function), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $name {
            factor: usize,
        }

        impl $name {
            /// Changes the height and the width by `factor`.
            pub fn new(factor: usize) -> Self {
                Self { factor }
            }
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                trace::layer(self, x, x.$function(self.factor))
            }
        }
    )*};
}

shuffling! {
    PixelShuffle, pixel_shuffle;
    PixelUnshuffle, pixel_unshuffle;
}
