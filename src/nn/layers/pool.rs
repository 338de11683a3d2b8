//! Pooling layers.

use crate::nn::inspect::trace;
use crate::nn::{Forward, Module};
use crate::tensor::each_dim;
use crate::{PoolOptions, Shape, Tensor};

macro_rules! pooling {
    ($name:ident, $function:ident, $($option:ident: $type:ty),*) => {
        #[doc = concat!("[`Tensor::", stringify!($function), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $name(PoolOptions);

        impl $name {
            /// Windows of `kernel_size` that lie side by side.
            pub fn new(kernel_size: impl Shape) -> Self {
                Self(PoolOptions::new(kernel_size))
            }
            $(
                #[doc = concat!("See [`PoolOptions::", stringify!($option), "`].")]
                #[track_caller]
                pub fn $option(self, $option: $type) -> Self {
                    Self(self.0.$option($option))
                }
            )*
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                trace::layer(self, x, x.$function(&self.0))
            }
        }
    };
}

pooling! {
    MaxPool2d, max_pool2d,
    stride: impl Shape, padding: impl Shape, dilation: impl Shape, ceil_mode: bool
}

pooling! {
    AvgPool2d, avg_pool2d,
    stride: impl Shape, padding: impl Shape, ceil_mode: bool, count_include_pad: bool,
    divisor_override: i64
}

/// [`Tensor::adaptive_avg_pool2d`] as a layer.
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct AdaptiveAvgPool2d {
    output_size: [usize; 2],
}

impl AdaptiveAvgPool2d {
    /// Averages down to `output_size`: one number for both dimensions, or a pair.
    #[track_caller]
    pub fn new(output_size: impl Shape) -> Self {
        Self { output_size: each_dim("AdaptiveAvgPool2d", "output_size", &output_size.ints(), 0) }
    }
}

impl Forward for AdaptiveAvgPool2d {
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        trace::layer(self, x, x.adaptive_avg_pool2d(self.output_size))
    }
}
