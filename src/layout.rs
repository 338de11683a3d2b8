//! How a tensor's elements lie in the dense value of a graph node.

use smallvec::SmallVec;

/// One number for each dimension, outermost first.
pub(crate) type Dims = SmallVec<[usize; 4]>;

/// Element `[i, j, ..]` is at `offset + i * strides[0] + j * strides[1] + ..`, counted in elements.
///
/// A stride of 0 repeats. The stride of a dimension of size 1 means nothing.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub sizes: Dims,
    pub strides: Dims,
    pub offset: usize,
}

impl Clone for Layout {
    // `SmallVec::clone` goes element by element, and layouts are cloned for every op.
    fn clone(&self) -> Self {
        let (sizes, strides) = (Dims::from_slice(&self.sizes), Dims::from_slice(&self.strides));
        Self { sizes, strides, offset: self.offset }
    }
}

impl Layout {
    /// Row-major, without gaps.
    pub fn dense(sizes: &[usize]) -> Self {
        let mut strides = Dims::from_slice(sizes);
        let mut stride = 1usize;
        for slot in strides.iter_mut().rev() {
            let size = std::mem::replace(slot, stride);
            stride = stride.saturating_mul(size.max(1));
        }
        Self { sizes: Dims::from_slice(sizes), strides, offset: 0 }
    }

    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    pub fn numel(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The (size, stride) of each dimension.
    pub fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + ExactSizeIterator {
        self.sizes.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements are row-major without gaps, at any offset.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.dims().rev().all(|(size, stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size;
            fits
        })
    }

    /// Whether the last dimension has no gaps.
    pub fn has_contiguous_rows(&self) -> bool {
        self.dims().next_back().is_none_or(|(size, stride)| size == 1 || stride == 1)
    }

    /// Whether each row is a run of whole blocks of `block` elements.
    pub fn has_whole_blocks(&self, block: usize) -> bool {
        let mut dims = self.dims().rev();
        block == 1
            || self.offset.is_multiple_of(block)
                && dims
                    .next()
                    .is_some_and(|(size, stride)| stride == 1 && size.is_multiple_of(block))
                && dims.all(|(size, stride)| size == 1 || stride.is_multiple_of(block))
    }

    /// One past the last element that is reached.
    pub fn end(&self) -> usize {
        match self.numel() {
            0 => 0,
            _ => {
                self.offset
                    + 1
                    + self.dims().map(|(size, stride)| (size - 1) * stride).sum::<usize>()
            }
        }
    }

    /// Where the element with the row-major number `index` lies.
    pub fn locate(&self, index: usize) -> usize {
        self.locate_in(self.rank(), index)
    }

    /// Where sub-tensor number `index` of the first `outer` dimensions starts.
    pub fn locate_in(&self, outer: usize, mut index: usize) -> usize {
        let mut at = self.offset;
        for dim in (1..outer).rev() {
            at += index % self.sizes[dim] * self.strides[dim];
            index /= self.sizes[dim];
        }
        if outer > 0 { at + index * self.strides[0] } else { at }
    }

    /// Dimension `i` of the result is dimension `order[i]` of `self`.
    pub fn permute(&self, order: &[usize]) -> Self {
        let pick = |dims: &Dims| order.iter().map(|&dim| dims[dim]).collect();
        Self { sizes: pick(&self.sizes), strides: pick(&self.strides), offset: self.offset }
    }

    pub fn transpose(&self, a: usize, b: usize) -> Self {
        let mut layout = self.clone();
        layout.sizes.swap(a, b);
        layout.strides.swap(a, b);
        layout
    }

    /// `count` elements of `dim`, from `start`, `step` apart.
    pub fn slice(&self, dim: usize, start: usize, count: usize, step: usize) -> Self {
        let mut layout = self.clone();
        layout.offset += start * self.strides[dim];
        layout.sizes[dim] = count;
        if count > 1 {
            layout.strides[dim] *= step;
        }
        layout
    }

    /// Removes `dim`, keeping its element `index`.
    pub fn select(&self, dim: usize, index: usize) -> Self {
        let mut layout = self.clone();
        layout.sizes.remove(dim);
        layout.offset += index * layout.strides.remove(dim);
        layout
    }

    /// Inserts a dimension that repeats the rest `size` times.
    pub fn insert(&self, dim: usize, size: usize) -> Self {
        let mut layout = self.clone();
        layout.sizes.insert(dim, size);
        layout.strides.insert(dim, 0);
        layout
    }

    /// The same elements repeated to `sizes` by PyTorch's rule, if it allows that.
    pub fn broadcast(&self, sizes: &[usize]) -> Option<Self> {
        let added = sizes.len().checked_sub(self.rank())?;
        let mut strides = Dims::from_elem(0, sizes.len());
        for (dim, (size, stride)) in self.dims().enumerate() {
            if size == sizes[added + dim] {
                strides[added + dim] = stride;
            } else if size != 1 {
                return None;
            }
        }
        Some(Self { sizes: Dims::from_slice(sizes), strides, offset: self.offset })
    }

    /// The inverse of [`broadcast`](Self::broadcast): repeating dimensions shrink to size 1.
    pub fn without_repeats(&self) -> Self {
        let sizes = self.dims().map(|(size, stride)| if stride == 0 { size.min(1) } else { size });
        Self { sizes: sizes.collect(), ..self.clone() }
    }

    /// The same elements in the same order with other `sizes`, if strides can say that.
    pub fn reshape(&self, sizes: &[usize]) -> Option<Self> {
        let mut layout = Self { offset: self.offset, ..Self::dense(sizes) };
        if self.numel() == 0 || self.is_contiguous() {
            return Some(layout);
        }
        let [merged] = coalesce([self]);
        let mut runs = merged.dims().rev();
        let (mut left, mut stride) = (1, 1);
        for dim in (0..sizes.len()).rev().filter(|&dim| sizes[dim] != 1) {
            if left == 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(sizes[dim]) {
                return None;
            }
            layout.strides[dim] = stride;
            left /= sizes[dim];
            stride *= sizes[dim];
        }
        Some(layout)
    }

    /// The order of dimensions from the largest stride to the smallest.
    pub fn memory_order(&self) -> Dims {
        let mut order: Dims = (0..self.rank()).collect();
        order.sort_by_key(|&dim| std::cmp::Reverse(self.strides[dim]));
        order
    }
}

/// Merges the neighbouring dimensions that are one run in all `layouts`, whose sizes are equal.
///
/// The results have no dimension of size 1, unless it is their only one.
pub(crate) fn coalesce<const N: usize>(layouts: [&Layout; N]) -> [Layout; N] {
    let mut merged =
        layouts.map(|old| Layout { sizes: Dims::new(), strides: Dims::new(), offset: old.offset });
    for (dim, &size) in layouts[0].sizes.iter().enumerate().filter(|(_, size)| **size != 1) {
        let continues = (merged.iter().zip(layouts))
            .all(|(new, old)| new.strides.last() == Some(&(old.strides[dim] * size)));
        for (new, old) in merged.iter_mut().zip(layouts) {
            let mut size = size;
            if continues {
                new.strides.pop();
                size *= new.sizes.pop().unwrap_or(1);
            }
            new.sizes.push(size);
            new.strides.push(old.strides[dim]);
        }
    }
    for layout in merged.iter_mut().filter(|layout| layout.rank() == 0) {
        layout.sizes.push(1);
        layout.strides.push(1);
    }
    merged
}

/// The sizes that both operands broadcast to, if there are any.
pub(crate) fn broadcast_sizes(a: &[usize], b: &[usize]) -> Option<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut sizes = Dims::from_slice(long);
    for (size, &other) in sizes.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(sizes)
}

/// The order that undoes `order`.
pub(crate) fn inverse_order(order: &[usize]) -> Dims {
    let mut inverse = Dims::from_slice(order);
    order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    inverse
}

/// The number of elements, unless it or one of the strides would be past [`MAX_NUMEL`].
pub(crate) fn checked_numel(sizes: &[usize]) -> Option<usize> {
    let span = sizes.iter().try_fold(1usize, |span, &size| span.checked_mul(size.max(1)))?;
    (span as u64 <= MAX_NUMEL).then(|| sizes.iter().product())
}

/// Far above any memory, and far enough below 2^63 that byte counts and their sums cannot overflow.
pub(crate) const MAX_NUMEL: u64 = 1 << 44;
