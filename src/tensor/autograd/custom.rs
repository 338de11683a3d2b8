//! Gradients that the user gives.

use std::panic::Location;

use crate::Tensor;
use crate::tensor::must;

impl Tensor {
    /// The same values, whose gradient goes to `inputs` by `backward` and in no other way. This is
    /// `torch.autograd.Function`, with `self` as what its `forward` returns.
    ///
    /// `backward` gets the gradient of the result, the result and the inputs. It gives a gradient for
    /// each input, in that input's shape or in one that the input broadcasts to. Anything else that it
    /// needs, such as indices, it can capture. For several results, call this on each.
    ///
    /// ```
    /// let x = ggml_torch::Context::cpu()?.tensor(&[0.4, 1.6], 2)?.requires_grad_(true);
    /// // The straight-through estimator.
    /// let y = x.round().with_gradient([&x], |gradient, _y, [_x]| [gradient.clone()]);
    /// assert_eq!((&y * &y).sum(..).backward()?[&x].to_vec::<f32>()?, [0.0, 4.0]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "custom_vjp")]
    pub fn with_gradient<const N: usize>(
        &self,
        inputs: [&Self; N],
        backward: impl Fn(&Self, &Self, [&Self; N]) -> [Self; N] + Send + Sync + 'static,
    ) -> Self {
        for input in inputs {
            must(input.check_context(&self.context));
        }
        // No node takes an empty input, so a scalar stands in for each.
        let empty = inputs.map(|input| (input.numel() == 0).then(|| input.detach()));
        let linked = inputs.map(|input| match input.numel() {
            0 => self.context.new_f32(0.0),
            _ => input.clone(),
        });
        let caller = Location::caller();
        let checked = move |gradient: &Self, result: &Self, linked: [&Self; N]| {
            let inputs = std::array::from_fn(|at| empty[at].as_ref().unwrap_or(linked[at]));
            let gradients = backward(gradient, result, inputs);
            std::array::from_fn(|at| {
                let (given, input) = (&gradients[at], inputs[at]);
                must(given.check_context(&input.context));
                assert!(
                    input.layout().broadcast(given.sizes()).is_some(),
                    "with_gradient at {caller}: input {at} has shape {:?}, but its gradient {:?}",
                    input.sizes(),
                    given.sizes()
                );
                if input.numel() == 0 { linked[at].clone() } else { given.float() }
            })
        };
        let result = self.floats_only("with_gradient");
        let result = if result.requires_grad() { result.detach() } else { result };
        result.derived_by(linked.each_ref(), checked)
    }
}
