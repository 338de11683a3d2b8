//! Comparing whole tensors, exactly or through the `approx` crate.
//!
//! These evaluate both tensors, and panic if that fails.

use approx::{AbsDiffEq, RelativeEq, UlpsEq};

use super::{Tensor, must};

impl Tensor {
    fn all_pairs(&self, other: &Self, agree: impl Fn(&f32, &f32) -> bool) -> bool {
        if self.sizes() != other.sizes() {
            return false;
        }
        let (own, others) = (must(self.to_vec::<f32>()), must(other.to_vec::<f32>()));
        own.iter().zip(&others).all(|(a, b)| a == b || agree(a, b))
    }
}

/// `torch.equal`: the same shape and the same values. It panics if evaluating them fails.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        if self.dtype().is_floating_point() || other.dtype().is_floating_point() {
            return self.all_pairs(other, |_, _| false);
        }
        self.sizes() == other.sizes() && must(self.to_vec::<i64>()) == must(other.to_vec::<i64>())
    }
}

impl AbsDiffEq for Tensor {
    type Epsilon = f32;

    fn default_epsilon() -> f32 {
        f32::default_epsilon()
    }

    fn abs_diff_eq(&self, other: &Self, epsilon: f32) -> bool {
        self.all_pairs(other, |a, b| a.abs_diff_eq(b, epsilon))
    }
}

impl RelativeEq for Tensor {
    fn default_max_relative() -> f32 {
        f32::default_max_relative()
    }

    fn relative_eq(&self, other: &Self, epsilon: f32, max_relative: f32) -> bool {
        self.all_pairs(other, |a, b| a.relative_eq(b, epsilon, max_relative))
    }
}

impl UlpsEq for Tensor {
    fn default_max_ulps() -> u32 {
        f32::default_max_ulps()
    }

    fn ulps_eq(&self, other: &Self, epsilon: f32, max_ulps: u32) -> bool {
        self.all_pairs(other, |a, b| a.ulps_eq(b, epsilon, max_ulps))
    }
}
