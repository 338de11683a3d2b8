//! The elementwise functions that a product can apply before it stores its result.

use crate::kernels::{Isa, Unary, math};

/// Works in place.
pub(crate) type Activation = fn(Isa, &mut [f32]);

/// `op`, if it is one that follows linear layers.
pub(crate) fn activation(op: Unary) -> Option<Activation> {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            Some(|isa, values| {
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for slot in values {
                            let $x = *slot;
                            *slot = $value;
                        }
                    },
                )
            })
        };
    }
    match op {
        Unary::Silu => each!(|x| math::silu(x)),
        Unary::Gelu => each!(|x| math::gelu(x)),
        Unary::GeluTanh => each!(|x| math::gelu_tanh(x)),
        Unary::Relu => each!(|x| if x < 0.0 { 0.0 } else { x }),
        Unary::Sigmoid => each!(|x| math::sigmoid(x)),
        Unary::Tanh => each!(|x| math::tanh(x)),
        _ => None,
    }
}
