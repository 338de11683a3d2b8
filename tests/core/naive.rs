//! An eager f64 array that shares nothing with the library.

use rand::Rng;

#[derive(Clone, Debug)]
pub struct Array {
    pub sizes: Vec<usize>,
    pub data: Vec<f64>,
}

impl Array {
    pub fn from_fn(sizes: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Self {
        let element = |mut number: usize| {
            let mut index = vec![0; sizes.len()];
            for dim in (0..sizes.len()).rev() {
                (index[dim], number) = (number % sizes[dim], number / sizes[dim]);
            }
            value(&index)
        };
        Self { data: (0..sizes.iter().product()).map(element).collect(), sizes: sizes.to_vec() }
    }

    /// Multiples of 1/16 below 2 in size, which every float type holds exactly.
    pub fn random(sizes: &[usize], rng: &mut impl Rng) -> Self {
        Self::from_fn(sizes, |_| f64::from(rng.random_range(-31..32)) / 16.0)
    }

    pub fn tensor(&self, ctx: &ggml_torch::Context) -> ggml_torch::Tensor {
        let data: Vec<f32> = self.data.iter().map(|&x| x as f32).collect();
        ctx.tensor(&data, &self.sizes).unwrap()
    }

    /// Broadcasts: extra leading indices are ignored, as are those of dimensions of size 1.
    pub fn at(&self, index: &[usize]) -> f64 {
        let own = self.sizes.iter().zip(&index[index.len() - self.sizes.len()..]);
        self.data[own.fold(0, |at, (&size, &i)| at * size + if size == 1 { 0 } else { i })]
    }

    /// The element at `index`, but with `position` along `dim`.
    pub fn along(&self, index: &[usize], dim: usize, position: usize) -> f64 {
        self.at(&with(index, dim, position))
    }

    pub fn line(&self, index: &[usize], dim: usize) -> Vec<f64> {
        (0..self.sizes[dim]).map(|position| self.along(index, dim, position)).collect()
    }

    pub fn map(&self, f: impl Fn(f64) -> f64) -> Self {
        Self { sizes: self.sizes.clone(), data: self.data.iter().map(|&x| f(x)).collect() }
    }

    /// `None` unless the two broadcast.
    pub fn zip(&self, other: &Self, f: impl Fn(f64, f64) -> f64) -> Option<Self> {
        let size = |array: &Self, back| array.sizes.iter().rev().nth(back).copied().unwrap_or(1);
        let joint = |back| match (size(self, back), size(other, back)) {
            (1, size) | (size, 1) => Some(size),
            (a, b) => (a == b).then_some(a),
        };
        let rank = self.sizes.len().max(other.sizes.len());
        let sizes: Vec<_> = (0..rank).rev().map(joint).collect::<Option<_>>()?;
        Some(Self::from_fn(&sizes, |index| f(self.at(index), other.at(index))))
    }
}

pub fn with(list: &[usize], dim: usize, value: usize) -> Vec<usize> {
    let mut list = list.to_vec();
    list[dim] = value;
    list
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let most = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|x| (x - most).exp()).sum();
    scores.iter().map(|x| if total > 0.0 { (x - most).exp() / total } else { 0.0 }).collect()
}
