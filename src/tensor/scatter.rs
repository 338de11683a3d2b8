//! Writing by a mask, and combining what is written to one place.

use super::args::{Number, Value};
use super::custom::builtin;
use super::promote::{common_sizes, working_dtype};
use super::{Int, Tensor};
use crate::DType;

/// How [`Tensor::scatter_reduce`] combines the values for one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduction {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, which for integers is rounded down.
    Mean,
    /// The largest, or NaN if there is one.
    Amax,
    /// The smallest, or NaN if there is one.
    Amin,
}

impl Tensor {
    /// A copy with the first elements of `source`, in row-major order, where the Bool `mask` is true.
    ///
    /// `self` and `mask` broadcast. If `source` has too few elements, the evaluation fails.
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Self, source: &Self) -> Self {
        let dtype = mask.dtype();
        assert!(dtype == DType::Bool, "masked_scatter: the mask is {dtype}, not bool");
        let sizes = common_sizes("masked_scatter", self.sizes(), mask.sizes());
        let (own, mask) = (self.unquantized().broadcast(&sizes), mask.broadcast(&sizes));
        if own.numel() == 0 {
            return own;
        }
        // A mask of tokens picks whole embeddings, which need only one index each.
        let picks_rows =
            mask.layout().strides.last() == Some(&0) && source.numel().is_multiple_of(own.size(-1));
        let width = if picks_rows { own.size(-1) } else { 1 };
        let flags = if picks_rows { mask.select(-1, 0) } else { mask.clone() }.flat();
        let count = source.numel() / width;
        let rows = source.to(own.dtype());
        // Row 0 is for the places that keep their value.
        let rows = rows.reshaped(&[count, width]).padded(0, [1, 0], Number::Int(0));
        let written = rows.index_select(0, &flags.if_else(flags.cumsum(0), 0));
        let (dtype, written) = (own.dtype(), Value::Tensor(written.reshaped(&sizes)));
        mask.choose("masked_scatter", dtype, &written, &Value::Tensor(own))
    }

    /// Like [`scatter`](Self::scatter), but combines all the values for a place by `reduction`.
    ///
    /// With `include_self`, which is PyTorch's default, the old value is one of them. A place that no
    /// index names keeps its value.
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        dim: impl Int,
        index: &Self,
        source: &Self,
        reduction: ScatterReduction,
        include_self: bool,
    ) -> Self {
        const OP: &str = "scatter_reduce";
        let (axis, working) = (self.axis(OP, dim.int()), working_dtype(self.dtype()));
        if index.numel() == 0 {
            return self.clone();
        }
        let (own, index) = (self.to(working).at_least_1d(), index.at_least_1d());
        own.check_reach(OP, &index, Some(axis));
        own.check_indices(OP, axis, &index);
        let source = source.to(working).leading_part(OP, &index);
        let cleared = |x: &Self, value: Number| match include_self {
            true => x.clone(),
            false => {
                let filler = self.context.scalar(value, x.dtype()).broadcast(index.sizes());
                x.put(OP, axis, &index, &filler, false)
            }
        };
        let base = cleared(&own, reduction.identity());
        let result = match reduction {
            ScatterReduction::Sum => base.put(OP, axis, &index, &source, true),
            ScatterReduction::Mean => {
                let counts = cleared(&own.ones_like(), Number::Int(0));
                let counts = counts.put(OP, axis, &index, &source.ones_like(), true);
                let sums = base.put(OP, axis, &index, &source, true);
                if working == DType::F32 { sums / counts } else { sums.floor_divide(counts) }
            }
            ScatterReduction::Prod => base.scattered_products(axis, &index, &source),
            ScatterReduction::Amax | ScatterReduction::Amin => {
                let rule = if reduction == ScatterReduction::Amax { 1 } else { -1 };
                let extremes = base.combined(axis, &index, &source, rule);
                // Ties share the gradient. PyTorch counts an equal old value even if it is left out.
                extremes.derived_by([&own, &source], move |g, y, [own, source]| {
                    let (is_own, is_source) = (own.eq(y), source.eq(y.gather(axis, &index)));
                    let share = g / is_own.float().scatter_add(axis, &index, &is_source.float());
                    let of_own = is_own * &share;
                    let of_own =
                        if include_self { of_own } else { of_own.scatter(axis, &index, 0.0) };
                    [of_own, is_source * share.gather(axis, &index)]
                })
            }
        };
        let result = if working == DType::F32 { result } else { result.to(self.dtype()) };
        result.reshaped(self.sizes())
    }

    #[track_caller]
    fn scattered_products(&self, axis: usize, index: &Self, source: &Self) -> Self {
        let (products, index) = (self.combined(axis, index, source, 0), index.clone());
        products.derived_by([self, source], move |g, y, [base, source]| {
            let zeros = base.eq(0).float().scatter_add(axis, &index, &source.eq(0).float());
            let [own, given] = [base, source].map(|x| x.masked_fill(&x.eq(0), 1));
            let at_a_zero = zeros.eq(1).if_else(g * own.combined(axis, &index, &given, 0), 0.0);
            let elsewhere = g * y;
            let [first, second] = [&at_a_zero, &elsewhere].map(|x| x.gather(axis, &index));
            [
                base.eq(0).if_else(at_a_zero, elsewhere / own),
                source.eq(0).if_else(first, second / given),
            ]
        })
    }

    /// `rule` is that of [`scatter_reduce`](crate::graph::functions::scatter_reduce()).
    #[track_caller]
    fn combined(&self, axis: usize, index: &Self, source: &Self, rule: i64) -> Self {
        let places = self.context.arange(self.numel()).reshaped(self.sizes()).gather(axis, index);
        let op = match self.dtype() {
            DType::F32 => builtin!(scatter_reduce -> F32),
            _ => builtin!(integer_scatter_reduce -> I64),
        };
        op.apply(&[self, &places, source, &self.context.full((), rule)], self.sizes())
    }
}

impl ScatterReduction {
    /// An infinity becomes the nearest integer.
    fn identity(self) -> Number {
        match self {
            Self::Sum | Self::Mean => Number::Int(0),
            Self::Prod => Number::Int(1),
            Self::Amax => Number::Float(f64::NEG_INFINITY),
            Self::Amin => Number::Float(f64::INFINITY),
        }
    }
}
