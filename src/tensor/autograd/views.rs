//! From the gradients of views to the gradient of the value that they look at.

use crate::graph::Op;
use crate::layout::{Layout, coalesce};
use crate::{DType, Tensor};

/// The gradients that the users of one node have sent so far.
pub(super) struct Shares {
    value: Tensor,
    sum: Option<Tensor>,
    /// Kept apart, so that the `n` pieces of a split are joined once and not padded `n` times.
    bands: Vec<Band>,
}

/// The gradient `[rows, columns]` of some columns of the value, seen as a matrix.
struct Band {
    first_column: usize,
    gradient: Tensor,
}

impl Shares {
    pub fn new(value: Tensor) -> Self {
        Self { value, sum: None, bands: Vec::new() }
    }

    /// Takes the gradient of the view of the value that has `layout`.
    pub fn add(&mut self, layout: &Layout, gradient: &Tensor) {
        let distinct = layout.without_repeats();
        let order = distinct.memory_order();
        let gradient = gradient.summed_to(&distinct.sizes);
        let gradient = gradient.with_layout(gradient.layout().permute(&order));
        let layout = distinct.permute(&order);
        let total = self.value.numel();
        if layout.is_contiguous() && layout.numel() == total {
            self.add_whole(gradient.reshaped(self.value.sizes()));
        } else if let Some(sizes) = as_band(&layout, total) {
            let gradient = gradient.reshaped(&sizes);
            self.bands.push(Band { first_column: layout.offset, gradient });
        } else {
            let op = Op::Unview(Box::new(layout));
            self.add_whole(Tensor::apply(op, DType::F32, self.value.sizes(), &[&gradient]));
        }
    }

    fn add_whole(&mut self, gradient: Tensor) {
        self.sum = Some(self.sum.take().map_or_else(|| gradient.clone(), |sum| sum + &gradient));
    }

    /// The value and its gradient.
    pub fn total(mut self) -> (Tensor, Tensor) {
        let mut bands = std::mem::take(&mut self.bands);
        bands.sort_by_key(|band| band.first_column);
        while let Some(rows) = bands.first().map(|band| band.gradient.size(0)) {
            let zeros = |columns: usize| self.value.context.repeated_zero(&[rows, columns]);
            let (mut parts, mut end) = (Vec::new(), 0);
            bands.retain(|Band { first_column, gradient }| {
                let fits = gradient.size(0) == rows && *first_column >= end;
                if fits {
                    parts.extend([zeros(first_column - end), gradient.clone()]);
                    end = first_column + gradient.size(1);
                }
                !fits
            });
            parts.push(zeros(self.value.numel() / rows - end));
            self.add_whole(Tensor::cat(&parts, 1).reshaped(self.value.sizes()));
        }
        (self.value, self.sum.expect("a node waits only once it has been sent a gradient"))
    }
}

/// The rows and columns of `layout`, if it is some whole columns of a matrix of `total` elements.
fn as_band(layout: &Layout, total: usize) -> Option<[usize; 2]> {
    let [merged] = coalesce([layout]);
    let (rows, columns, width) = match (&merged.sizes[..], &merged.strides[..]) {
        (&[columns], &[1]) => (1, columns, total),
        (&[rows], &[width]) => (rows, 1, width),
        (&[rows, columns], &[width, 1]) => (rows, columns, width),
        _ => return None,
    };
    (rows * width == total && merged.offset + columns <= width).then_some([rows, columns])
}
