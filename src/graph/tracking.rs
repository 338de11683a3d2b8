//! Which nodes gradients flow through.

use std::cell::Cell;

use super::Operand;
use crate::DType;

/// From a node's gradient and its inputs, the gradient of each input but the first.
pub(crate) type Formula = Box<dyn Fn(Operand, &[Operand]) -> Vec<Operand> + Send + Sync>;

/// What becomes of a gradient that reaches a node.
pub(crate) enum Tracking {
    /// None does.
    Off,
    /// It is a result of `backward`.
    Leaf,
    /// It goes on to the inputs, by the rule of the node's op.
    ByOp,
    /// The node is a copy of its first input, and the gradient goes on to the others.
    ByFormula(Formula),
}

thread_local! {
    static PAUSED: Cell<bool> = const { Cell::new(false) };
}

impl Tracking {
    pub fn of_result(dtype: DType, inputs: &[Operand]) -> Self {
        let is_tracked = inputs.iter().any(|input| input.node.requires_grad())
            && dtype.is_floating_point()
            && !PAUSED.get();
        if is_tracked { Self::ByOp } else { Self::Off }
    }

    pub fn needs_inputs(&self) -> bool {
        matches!(self, Self::ByOp | Self::ByFormula(_))
    }
}

/// Runs `body` without recording gradients on this thread, like `with torch.no_grad():`.
///
/// ```
/// let x = ggml_torch::Context::cpu()?.ones(3).requires_grad_(true);
/// assert!(x.exp().requires_grad());
/// assert!(!ggml_torch::no_grad(|| x.exp()).requires_grad());
/// # Ok::<(), ggml_torch::Error>(())
/// ```
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            PAUSED.set(self.0);
        }
    }
    let _restore = Restore(PAUSED.replace(true));
    body()
}
