//! Printing tensors as PyTorch does.

use std::fmt::{self, Write};

use super::Tensor;
use crate::{DType, Error, Result};

/// A larger tensor is shown by its edges.
const MOST_ELEMENTS: usize = 1000;
/// Only very many dimensions leave more than this after cutting.
const MOST_CELLS: usize = 1 << 20;
/// Printing takes a call for each dimension.
const MOST_DIMS: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 80;
const PREFIX: &str = "tensor(";

/// Evaluates the tensor and prints it as PyTorch does. `{:.2}` sets the digits.
///
/// If the evaluation fails, its error is printed in place of the values.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        match Grid::read(self, f.precision().unwrap_or(4)) {
            Ok(grid) if self.numel() > 0 => grid.write(f, &grid.cells, 0)?,
            Ok(_) if self.dim() == 1 => f.write_str("[]")?,
            Ok(_) => write!(f, "[], size={:?}", self.sizes())?,
            Err(error) => write!(f, "<{error}>")?,
        }
        if !matches!(self.dtype(), DType::F32 | DType::I64 | DType::Bool) {
            write!(f, ", dtype={}", self.dtype())?;
        }
        f.write_char(')')
    }
}

/// Like `Display`, but a large tensor shows only its shape and is not evaluated.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.numel() {
            ..=MOST_ELEMENTS => fmt::Display::fmt(self, f),
            _ => write!(f, "{PREFIX}..., size={:?}, dtype={})", self.sizes(), self.dtype()),
        }
    }
}

/// The elements to show, as text.
struct Grid {
    cells: Vec<String>,
    /// For each dimension, how many slices are shown, and whether some are left out between them.
    dims: Vec<(usize, bool)>,
    width: usize,
}

impl Grid {
    fn read(tensor: &Tensor, digits: usize) -> Result<Self> {
        let is_cut = |size: usize| tensor.numel() > MOST_ELEMENTS && size > 2 * EDGE;
        let mut shown = tensor.clone();
        for (dim, &size) in tensor.sizes().iter().enumerate().filter(|(_, size)| is_cut(**size)) {
            shown = Tensor::cat(
                &[shown.sliced(dim, 0, EDGE), shown.sliced(dim, size - EDGE, EDGE)],
                dim,
            );
        }
        if shown.numel() > MOST_CELLS || shown.dim() > MOST_DIMS {
            let sizes = tensor.sizes();
            return Err(Error::Unsupported(format!("shape {sizes:?} has too many edges to print")));
        }
        let widest = |cells: Vec<String>| (cells.iter().map(String::len).max().unwrap_or(1), cells);
        let (width, cells) = match tensor.dtype() {
            DType::Bool => widest(
                shown
                    .to_vec()?
                    .into_iter()
                    .map(|x| if x { "True" } else { "False" }.into())
                    .collect(),
            ),
            DType::I32 | DType::I64 => {
                widest(shown.to_vec::<i64>()?.iter().map(i64::to_string).collect())
            }
            _ => format_floats(&shown.to_vec()?, digits),
        };
        let dims =
            shown.sizes().iter().zip(tensor.sizes()).map(|(&shown, &all)| (shown, shown < all));
        Ok(Self { cells, dims: dims.collect(), width })
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, cells: &[String], dim: usize) -> fmt::Result {
        let Some(&(count, is_cut)) = self.dims.get(dim) else {
            return write!(f, "{:>1$}", cells[0], self.width);
        };
        let (indent, inner) = (PREFIX.len() + dim + 1, self.dims.len() - dim - 1);
        let per_line = if inner > 0 {
            1
        } else {
            ((LINE_WIDTH + 1).saturating_sub(indent) / (self.width + 2)).max(1)
        };
        let mut slices: Vec<_> = cells.chunks(cells.len() / count).map(Some).collect();
        if is_cut {
            slices.insert(EDGE, None);
        }
        f.write_char('[')?;
        for (at, slice) in slices.into_iter().enumerate() {
            match at {
                0 => {}
                _ if at % per_line == 0 => {
                    write!(f, ",{}{:indent$}", "\n".repeat(inner.max(1)), "")?
                }
                _ => f.write_str(", ")?,
            }
            match slice {
                Some(cells) => self.write(f, cells, dim + 1)?,
                None => f.write_str(if inner > 0 { "..." } else { " ..." })?,
            }
        }
        f.write_char(']')
    }
}

/// One notation for all the values, and the width of the finite ones that are not zero.
fn format_floats(values: &[f32], digits: usize) -> (usize, Vec<String>) {
    let telling = || values.iter().filter(|x| x.is_finite() && **x != 0.0);
    let (min, max) =
        telling().fold((f32::INFINITY, 0f32), |(min, max), x| (min.min(x.abs()), max.max(x.abs())));
    let are_whole = telling().all(|x| x.fract() == 0.0);
    let is_scientific = max / min > 1000.0 || max > 1e8 || min < 1e-4;
    let format = |x: &f32| match x {
        _ if !x.is_finite() => x.to_string().to_lowercase(),
        _ if is_scientific => {
            let text = format!("{x:.digits$e}");
            let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or(0))
        }
        _ if are_whole => format!("{x:.0}."),
        _ => format!("{x:.digits$}"),
    };
    (telling().map(|x| format(x).len()).max().unwrap_or(1), values.iter().map(format).collect())
}
