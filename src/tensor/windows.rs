//! Window functions, for [`Tensor::stft`].

use std::f64::consts::TAU;

use super::{Context, Tensor, must};

impl Context {
    /// The Hann window. `periodic`, which is PyTorch's default and suits spectra, makes it one longer
    /// and leaves out the last value. Otherwise it is symmetric.
    #[track_caller]
    pub fn hann_window(&self, len: usize, periodic: bool) -> Tensor {
        self.window(len, periodic, |at| 0.5 - 0.5 * (TAU * at).cos())
    }

    /// The Hamming window. See [`hann_window`](Self::hann_window).
    #[track_caller]
    pub fn hamming_window(&self, len: usize, periodic: bool) -> Tensor {
        self.window(len, periodic, |at| 0.54 - 0.46 * (TAU * at).cos())
    }

    /// The Blackman window. See [`hann_window`](Self::hann_window).
    #[track_caller]
    pub fn blackman_window(&self, len: usize, periodic: bool) -> Tensor {
        self.window(len, periodic, |at| {
            0.42 - 0.5 * (TAU * at).cos() + 0.08 * (2.0 * TAU * at).cos()
        })
    }

    /// The triangular Bartlett window. See [`hann_window`](Self::hann_window).
    #[track_caller]
    pub fn bartlett_window(&self, len: usize, periodic: bool) -> Tensor {
        self.window(len, periodic, |at| 1.0 - (2.0 * at - 1.0).abs())
    }

    /// Samples `curve`, which runs from 0 to 1.
    #[track_caller]
    fn window(&self, len: usize, periodic: bool, curve: fn(f64) -> f64) -> Tensor {
        if len <= 1 {
            return self.ones(len);
        }
        let steps = (len - usize::from(!periodic)) as f64;
        must(self.written_by::<f32>(&[len], |values| {
            for (at, value) in values.iter_mut().enumerate() {
                *value = curve(at as f64 / steps) as f32;
            }
        }))
    }
}
