//! Einstein summation, as views and matrix products.

use std::borrow::Borrow;

use super::{Tensor, must};
use crate::{Error, Result};

/// The name of a dimension. Those of an ellipsis count from its end, since they broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(std::cmp::Reverse<usize>),
    Letter(char),
}

/// A tensor with a distinct label for each dimension.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// `torch.einsum`. The operands are multiplied from left to right.
    ///
    /// ```
    /// use ggml_torch::{Context, Tensor};
    ///
    /// let ctx = Context::cpu()?;
    /// let (q, k) = (ctx.randn((2, 5, 8)), ctx.randn((2, 7, 8)));
    /// assert_eq!(Tensor::einsum("...id,...jd->...ij", &[&q, &k]).sizes(), [2, 5, 7]);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Self {
        contract(equation, &Vec::from_iter(operands.iter().map(Borrow::borrow)))
    }
}

#[track_caller]
fn contract(equation: &str, operands: &[&Tensor]) -> Tensor {
    let (inputs, output) = must(parse(equation, operands).map_err(|reason| {
        let shapes = Vec::from_iter(operands.iter().map(|operand| operand.sizes()));
        Error::Shape(format!("einsum: {equation:?} on shapes {shapes:?}: {reason}"))
    }));
    let mut terms = operands.iter().zip(&inputs).map(|(tensor, labels)| Term::new(tensor, labels));
    let mut result = terms.next().expect("an equation has at least one operand");
    for (at, term) in terms.enumerate() {
        result = result.times(term, &[&output, &inputs[at + 2..].concat()[..]].concat());
    }
    result.summed_to(&output).arranged(&output)
}

/// The labels of each operand, and those of the result.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Vec<Label>>, Vec<Label>), String> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation.split_once("->").unzip();
    let texts: Vec<&str> = left.unwrap_or(&equation).split(',').collect();
    if texts.len() != operands.len() {
        return Err(format!("the equation is for {} operands", texts.len()));
    }
    let (mut inputs, mut known) = (Vec::new(), Vec::<(Label, usize)>::new());
    for (text, operand) in texts.into_iter().zip(operands) {
        let letters = text.chars().filter(char::is_ascii_alphabetic).count();
        let own = labels(text, operand.dim().saturating_sub(letters))?;
        if own.len() != operand.dim() {
            return Err(format!("{text:?} does not name {} dimensions", operand.dim()));
        }
        let earlier = known.len();
        for (&label, &size) in own.iter().zip(operand.sizes()) {
            let clashes = |(at, &(other, other_size)): (usize, &(Label, usize))| {
                let broadcasts = at < earlier && (size == 1 || other_size == 1);
                other == label && other_size != size && !broadcasts
            };
            if known.iter().enumerate().any(clashes) {
                return Err(format!("a size {size} of {text:?} differs from another of its label"));
            }
            known.push((label, size));
        }
        inputs.push(own);
    }
    let mut all = inputs.concat();
    all.sort();
    let is_ellipsis = |label: &Label| matches!(label, Label::Ellipsis(_));
    let runs = all.chunk_by(Label::eq).filter(|run| is_ellipsis(&run[0]) || run.len() == 1);
    let implicit: Vec<Label> = runs.map(|run| run[0]).collect();
    let Some(right) = right else {
        return Ok((inputs, implicit));
    };
    let output = labels(right, implicit.iter().filter(|label| is_ellipsis(label)).count())?;
    if (0..output.len()).any(|at| !all.contains(&output[at]) || output[..at].contains(&output[at]))
    {
        return Err("the result repeats a label, or has one that no operand has".into());
    }
    Ok((inputs, output))
}

fn labels(text: &str, ellipsis_rank: usize) -> Result<Vec<Label>, String> {
    let (before, rank, after) = match text.split_once("...") {
        Some((before, after)) => (before, ellipsis_rank, after),
        None => (text, 0, ""),
    };
    if !before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()) {
        return Err(format!("{text:?} may hold only letters and one ellipsis"));
    }
    let ellipsis = (0..rank).rev().map(|at| Label::Ellipsis(std::cmp::Reverse(at)));
    let (before, after) = (before.chars().map(Label::Letter), after.chars().map(Label::Letter));
    Ok(before.chain(ellipsis).chain(after).collect())
}

impl Term {
    /// Takes the diagonal where a label repeats.
    fn new(tensor: &Tensor, labels: &[Label]) -> Self {
        let mut term = Self { tensor: tensor.clone(), labels: Vec::new() };
        for &label in labels {
            match term.axis(label) {
                Some(first) => term.tensor = term.tensor.main_diagonal(first, term.labels.len()),
                None => term.labels.push(label),
            }
        }
        term
    }

    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn size(&self, label: Label) -> usize {
        self.axis(label).map_or(1, |axis| self.tensor.sizes()[axis])
    }

    /// Sums over the labels that are not `kept`.
    #[track_caller]
    fn summed_to(mut self, kept: &[Label]) -> Self {
        let gone = (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis]));
        let gone: Vec<usize> = gone.collect();
        if !gone.is_empty() {
            self.tensor = self.tensor.sum(gone);
            self.labels.retain(|label| kept.contains(label));
        }
        self
    }

    /// The dimensions in the order of `labels`, with size 1 for those that it lacks.
    #[track_caller]
    fn arranged(&self, labels: &[Label]) -> Tensor {
        let order = Vec::from_iter(labels.iter().filter_map(|&label| self.axis(label)));
        let sizes = Vec::from_iter(labels.iter().map(|&label| self.size(label)));
        self.tensor.permute(order).reshaped(&sizes)
    }

    /// The product, summed over every label that is not `needed` later.
    #[track_caller]
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let is_shared = |label: &&Label| self.size(**label) != 1 && other.size(**label) != 1;
        let shared = self.labels.iter().filter(is_shared).copied();
        let (batch, summed): (Vec<_>, Vec<_>) = shared.partition(|label| needed.contains(label));
        let kept = [needed, &summed].concat();
        let (a, b) = (self.summed_to(&kept), other.summed_to(&kept));
        // A label that broadcasts belongs to the side on which it is not of size 1.
        let in_rows = |label: &Label| b.size(*label) == 1 && a.labels.contains(label);
        let rows: Vec<Label> = a.labels.iter().copied().filter(in_rows).collect();
        let taken = [&batch[..], &summed, &rows].concat();
        let columns = Vec::from_iter(b.labels.iter().copied().filter(|own| !taken.contains(own)));
        let labels = [&batch[..], &rows, &columns].concat();
        if summed.is_empty() {
            return Self { tensor: a.arranged(&labels) * b.arranged(&labels), labels };
        }
        let order = [&labels[..], &summed].concat();
        let count = |term: &Self, labels: &[Label]| -> usize {
            labels.iter().map(|&label| term.size(label)).product()
        };
        let (count_batch, depth) = (count(&a, &batch), count(&a, &summed));
        let x = a.arranged(&order).reshaped(&[count_batch, count(&a, &rows), depth]);
        let y = b.arranged(&order).reshaped(&[count_batch, count(&b, &columns), depth]);
        let size = |label: &Label| if columns.contains(label) { &b } else { &a }.size(*label);
        let product = must(x.product("einsum", &y.transpose(1, 2)));
        Self { tensor: product.reshaped(&Vec::from_iter(labels.iter().map(size))), labels }
    }
}
