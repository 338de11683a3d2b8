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

macro_rules! maxima {
    ($($name:ident, $function:ident;)*) => {$(
        pooling! {
            $name, $function,
            stride: impl Shape, padding: impl Shape, dilation: impl Shape, ceil_mode: bool
        }
    )*};
}

macro_rules! averages {
    ($($name:ident, $function:ident;)*) => {$(
        pooling! {
            $name, $function,
            stride: impl Shape, padding: impl Shape, ceil_mode: bool, count_include_pad: bool,
            divisor_override: i64
        }
    )*};
}

macro_rules! adaptive {
    ($($name:ident, $function:ident, $dims:literal;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($function), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $name {
            output_size: [usize; $dims],
        }

        impl $name {
            /// Pools down to `output_size`: one number for all dimensions, or one for each.
            #[track_caller]
            pub fn new(output_size: impl Shape) -> Self {
                let name = stringify!($name);
                Self { output_size: each_dim(name, "output_size", &output_size.ints(), 0) }
            }
        }

        impl Forward for $name {
            #[track_caller]
            fn forward(&self, x: &Tensor) -> Tensor {
                trace::layer(self, x, x.$function(self.output_size))
            }
        }
    )*};
}

maxima! {
    MaxPool1d, max_pool1d;
    MaxPool2d, max_pool2d;
    MaxPool3d, max_pool3d;
}

averages! {
    AvgPool1d, avg_pool1d;
    AvgPool2d, avg_pool2d;
    AvgPool3d, avg_pool3d;
}

adaptive! {
    AdaptiveAvgPool1d, adaptive_avg_pool1d, 1;
    AdaptiveAvgPool2d, adaptive_avg_pool2d, 2;
    AdaptiveAvgPool3d, adaptive_avg_pool3d, 3;
    AdaptiveMaxPool1d, adaptive_max_pool1d, 1;
    AdaptiveMaxPool2d, adaptive_max_pool2d, 2;
}
