//! The derivatives of elementwise ops, with PyTorch's choices at kinks, ties and infinities.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Tensor;
use crate::graph::{Binary, Unary};

/// `sqrt(2 / pi)`.
const ROOT: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

pub(super) fn unary(op: Unary, x: &Tensor, y: &Tensor, g: &Tensor) -> Tensor {
    match op {
        Unary::Abs => g * (x.gt(0.0).float() - x.lt(0.0).float()),
        Unary::Neg => -g,
        Unary::Sqrt => g / (y * 2.0),
        Unary::Rsqrt => g * -0.5 * (y * y * y),
        Unary::Exp => g * y,
        Unary::Expm1 => g * (y + 1.0),
        Unary::Log => g / x,
        Unary::Log2 => g / (x * std::f32::consts::LN_2),
        Unary::Log10 => g / (x * std::f32::consts::LN_10),
        Unary::Log1p => g / (x + 1.0),
        Unary::Sin => g * x.cos(),
        Unary::Cos => g * -x.sin(),
        Unary::Tanh => g * (1.0 - y * y),
        Unary::Erf => (-(x * x)).exp() * FRAC_2_SQRT_PI * g,
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => zeros_like(g),
        Unary::Sigmoid => g * (1.0 - y) * y,
        Unary::Silu => {
            let gate = x.sigmoid();
            g * &gate * (x * (1.0 - &gate) + 1.0)
        }
        Unary::Relu => y.le(0.0).if_else(0.0, g),
        Unary::Clamp { min, max } => (x.ge(min) & x.le(max)).if_else(g, 0.0),
        Unary::LeakyRelu { slope } => x.gt(0.0).if_else(g, g * slope),
        Unary::Softplus => x.gt(20.0).if_else(g, g * x.sigmoid()),
        Unary::Hardsigmoid => x.abs().lt(3.0).if_else(g / 6.0, 0.0),
        Unary::Hardswish => x.le(-3.0).if_else(0.0, x.ge(3.0).if_else(g, g * (x / 3.0 + 0.5))),
        Unary::Gelu => {
            let below = ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5;
            g * (below + x * ((x * x * -0.5).exp() * (0.5 * ROOT)))
        }
        Unary::GeluTanh => {
            const CUBIC: f32 = 0.044_715;
            let square = x * x;
            let tanh = (x * (&square * (ROOT * CUBIC) + ROOT)).tanh();
            let steepness = square * (3.0 * ROOT * CUBIC) + ROOT;
            g * 0.5 * (&tanh + 1.0 + x * (1.0 - &tanh * &tanh) * steepness)
        }
    }
}

pub(super) fn binary(op: Binary, [a, b]: [&Tensor; 2], y: &Tensor, g: &Tensor) -> [Tensor; 2] {
    match op {
        Binary::Add => [g.clone(), g.clone()],
        Binary::Sub => [g.clone(), -g],
        Binary::Mul => [g * b, g * a],
        Binary::Div => [g / b, -g * (y / b)],
        Binary::FloorDiv | Binary::BitAnd => [zeros_like(g), zeros_like(g)],
        Binary::Remainder => [g.clone(), -g * a.floor_divide(b)],
        Binary::Fmod => [g.clone(), -g * a.trunc_divide(b)],
        Binary::Atan2 => {
            let square = a * a + b * b;
            let scale = square.eq(0.0).if_else(0.0, square.reciprocal());
            [g * b * &scale, g * -a * scale]
        }
        Binary::Pow => {
            let (a, b) = (a.distinct(), b.distinct());
            let base = b.eq(0.0).if_else(0.0, g * (&b * a.pow(&b - 1.0)));
            [base, g * (a.eq(0.0) * b.ge(0.0)).if_else(0.0, y * a.log())]
        }
        Binary::Maximum | Binary::Minimum => {
            let shared = a.eq(b).if_else(g * 0.5, g);
            let losses =
                if op == Binary::Maximum { [a.lt(b), a.gt(b)] } else { [a.gt(b), a.lt(b)] };
            losses.map(|lost| lost.if_else(0.0, &shared))
        }
    }
}

fn zeros_like(g: &Tensor) -> Tensor {
    g.context.repeated_zero(g.sizes())
}
