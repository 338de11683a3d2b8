//! Convolution layers.

use super::linear::initial;
use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::tensor::each_dim;
use crate::{Context, ConvOptions, PaddingMode, Shape, Tensor};

/// Declares a layer. Its weight starts with `[out, in / groups]`, or if `$transposed` with
/// `[in, out / groups]`.
macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $function:ident, $dims:literal, $transposed:literal, $weight:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        #[must_use]
        #[non_exhaustive]
        pub struct $name {
            #[doc = $weight]
            pub weight: Tensor,
            /// `[out_channels]`.
            pub bias: Option<Tensor>,
            #[module(flatten)]
            options: ConvOptions,
        }

        impl $name {
            /// A layer with a bias, initialised as in PyTorch.
            #[track_caller]
            pub fn new(
                ctx: &Context,
                in_channels: usize,
                out_channels: usize,
                kernel_size: impl Shape,
            ) -> Self {
                let kernel =
                    each_dim::<$dims>(stringify!($name), "kernel_size", &kernel_size.ints(), 1);
                let channels =
                    if $transposed { [in_channels, out_channels] } else { [out_channels, in_channels] };
                let weight = initial_weight(ctx, &[&channels[..], &kernel].concat());
                Self { weight, bias: None, options: ConvOptions::new() }.bias(true)
            }

            /// Whether there is a bias.
            #[track_caller]
            pub fn bias(mut self, bias: bool) -> Self {
                let (ctx, sizes) = (self.weight.context(), self.weight.sizes());
                let outputs = if $transposed { sizes[1] * self.options.groups } else { sizes[0] };
                let fresh = || initial(ctx, outputs, sizes[1..].iter().product());
                self.bias = bias.then(|| self.bias.take().unwrap_or_else(fresh));
                self
            }

            /// Splits the channels into groups that do not mix, and initialises the layer anew.
            #[track_caller]
            pub fn groups(self, groups: usize) -> Self {
                let mut sizes = self.weight.sizes().to_vec();
                sizes[1] *= self.options.groups;
                assert!(
                    groups > 0 && sizes[..2].iter().all(|size| size.is_multiple_of(groups)),
                    "{}: {groups} groups do not divide {} and {} channels",
                    stringify!($name), sizes[0], sizes[1]
                );
                sizes[1] /= groups;
                let weight = initial_weight(self.weight.context(), &sizes);
                Self { weight, bias: None, options: self.options.groups(groups) }
                    .bias(self.bias.is_some())
            }

            /// See [`ConvOptions::stride`].
            pub fn stride(self, stride: impl Shape) -> Self {
                Self { options: self.options.stride(stride), ..self }
            }

            /// See [`ConvOptions::padding`].
            pub fn padding(self, padding: impl Shape) -> Self {
                Self { options: self.options.padding(padding), ..self }
            }

            /// See [`ConvOptions::dilation`].
            pub fn dilation(self, dilation: impl Shape) -> Self {
                Self { options: self.options.dilation(dilation), ..self }
            }
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                trace::layer(self, x, x.$function(&self.weight, self.bias.as_ref(), &self.options))
            }
        }
    };
}

convolution! {
    /// [`Tensor::conv1d`] with a learned weight and bias.
    Conv1d, conv1d, 1, false, "`[out_channels, in_channels / groups, kernel_size]`."
}

convolution! {
    /// [`Tensor::conv2d`] with a learned weight and bias.
    ///
    /// ```
    /// use ggml_torch::nn::{Conv2d, Forward};
    ///
    /// let ctx = ggml_torch::Context::cpu()?;
    /// let patches = Conv2d::new(&ctx, 3, 64, 16).stride(16);
    /// assert_eq!(patches.forward(&ctx.randn((1, 3, 224, 224))).sizes(), [1, 64, 14, 14]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    Conv2d, conv2d, 2, false, "`[out_channels, in_channels / groups, kernel_height, kernel_width]`."
}

convolution! {
    /// [`Tensor::conv_transpose1d`] with a learned weight and bias.
    ConvTranspose1d, conv_transpose1d, 1, true, "`[in_channels, out_channels / groups, kernel_size]`."
}

convolution! {
    /// [`Tensor::conv3d`] with a learned weight and bias.
    Conv3d, conv3d, 3, false, "`[out_channels, in_channels / groups, kernel_size..]`."
}

convolution! {
    /// [`Tensor::conv_transpose2d`] with a learned weight and bias.
    ConvTranspose2d, conv_transpose2d, 2, true, "`[in_channels, out_channels / groups, kernel_size..]`."
}

convolution! {
    /// [`Tensor::conv_transpose3d`] with a learned weight and bias.
    ConvTranspose3d, conv_transpose3d, 3, true, "`[in_channels, out_channels / groups, kernel_size..]`."
}

macro_rules! paddings {
    ($($plain:ident, $transposed:ident;)*) => {$(
        impl $plain {
            /// See [`ConvOptions::same_padding`].
            pub fn same_padding(self) -> Self {
                Self { options: self.options.same_padding(), ..self }
            }

            /// See [`ConvOptions::padding_mode`].
            pub fn padding_mode(self, mode: PaddingMode) -> Self {
                Self { options: self.options.padding_mode(mode), ..self }
            }
        }

        impl $transposed {
            /// See [`ConvOptions::output_padding`].
            pub fn output_padding(self, padding: impl Shape) -> Self {
                Self { options: self.options.output_padding(padding), ..self }
            }
        }
    )*};
}

paddings! {
    Conv1d, ConvTranspose1d;
    Conv2d, ConvTranspose2d;
    Conv3d, ConvTranspose3d;
}

#[track_caller]
fn initial_weight(ctx: &Context, sizes: &[usize]) -> Tensor {
    initial(ctx, sizes, sizes[1..].iter().product())
}
