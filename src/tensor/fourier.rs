//! Fourier transforms of real signals. A complex number is a pair in a last dimension of 2.

use super::args::Number;
use super::custom::builtin;
use super::{Context, Int, Tensor};

impl Tensor {
    /// `view_as_real(torch.fft.rfft(self, dim=dim))`: `dim` gets `len / 2 + 1` frequencies, and a new
    /// last dimension holds their real and imaginary parts.
    ///
    /// ```
    /// let x = ggml_torch::Context::cpu()?.tensor(&[1.0, 2.0, 3.0, 4.0], 4)?;
    /// let spectrum = x.rfft(-1);
    /// assert_eq!(spectrum.to_vec::<f32>()?, [10.0, 0.0, -2.0, 2.0, -2.0, 0.0]);
    /// assert_eq!(spectrum.irfft(4, -1), x);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn rfft(&self, dim: impl Int) -> Self {
        self.rfft_with(self.sizes()[self.existing_axis("rfft", dim.int())], dim)
    }

    /// [`rfft`](Self::rfft) of the signal cut, or padded with zeros, to the length `n`.
    #[track_caller]
    pub fn rfft_with(&self, n: impl Int, dim: impl Int) -> Self {
        let (len, axis) = (signal_length("rfft", n.int()), self.existing_axis("rfft", dim.int()));
        let signals = self.float().resized(axis, len).movedim(axis, -1);
        let batch = &signals.sizes()[..self.dim() - 1];
        let spectra = signals.reshaped(&[batch.iter().product(), len]).spectra_of_rows();
        spectra.reshaped(&[batch, &[len / 2 + 1, 2]].concat()).movedim(-2, axis)
    }

    /// `torch.fft.irfft(view_as_complex(self), n, dim)`: the real signal of length `n` whose
    /// [`rfft`](Self::rfft) this is. `dim` does not count the last dimension, which holds the pairs.
    #[track_caller]
    pub fn irfft(&self, n: impl Int, dim: impl Int) -> Self {
        let sizes = self.sizes();
        assert!(sizes.last() == Some(&2), "irfft: shape {sizes:?} does not end in pairs");
        let axis = self.select(-1, 0).existing_axis("irfft", dim.int());
        let len = signal_length("irfft", n.int());
        let spectra = self.float().resized(axis, len / 2 + 1).movedim(axis, -2);
        let batch = &spectra.sizes()[..self.dim() - 2];
        let rows = spectra.reshaped(&[batch.iter().product(), len / 2 + 1, 2]).signals_of_rows(len);
        (rows / len).reshaped(&[batch, &[len]].concat()).movedim(-1, axis)
    }

    /// Cut, or padded with zeros, at the end of `axis`.
    #[track_caller]
    pub(super) fn resized(&self, axis: usize, len: usize) -> Self {
        match len as i64 - self.sizes()[axis] as i64 {
            ..=0 => self.sliced(axis, 0, len),
            missing => self.padded(axis, [0, missing], Number::Int(0)),
        }
    }

    #[track_caller]
    fn spectra_of_rows(&self) -> Self {
        let [rows, len] = self.dims();
        let spectra = builtin!(rfft -> F32).apply(&[self], [rows, len / 2 + 1, 2]);
        spectra.derived_by([self], move |g, _, _| {
            [(g / g.context.multiplicities(len)).signals_of_rows(len)]
        })
    }

    /// Not divided by `len`.
    #[track_caller]
    fn signals_of_rows(&self, len: usize) -> Self {
        let signals = builtin!(irfft -> F32).apply(&[self], [self.size(0), len]);
        signals.derived_by([self], move |g, _, _| {
            [g.spectra_of_rows() * g.context.multiplicities(len)]
        })
    }
}

impl Context {
    /// `[len / 2 + 1, 1]`: how many frequencies of the whole spectrum each of the half stands for.
    fn multiplicities(&self, len: usize) -> Tensor {
        (self.arange(len / 2 + 1) * 2 % len).eq(0).if_else(1.0, 2.0).unsqueeze(1)
    }
}

#[track_caller]
fn signal_length(op: &str, len: i64) -> usize {
    assert!(len > 0, "{op}: a signal cannot have the length {len}");
    len as usize
}
