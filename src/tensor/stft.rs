//! The short-time Fourier transform and its inverse.

use std::sync::LazyLock;

use super::{CustomOp, Int, PaddingMode, Tensor, must, numel_within_limit};
use crate::graph::Op;
use crate::layout::Layout;
use crate::{DType, Error};

/// The options of [`Tensor::stft`] and [`Tensor::istft`], with PyTorch's defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct StftOptions {
    n_fft: i64,
    hop_length: i64,
    window: Option<Tensor>,
    center: bool,
    pad_mode: PaddingMode,
    normalized: bool,
    onesided: bool,
}

impl StftOptions {
    /// Frames of `n_fft` samples.
    pub fn new(n_fft: impl Int) -> Self {
        let (n_fft, hop_length) = (n_fft.int(), n_fft.int() / 4);
        Self {
            n_fft,
            hop_length,
            window: None,
            center: true,
            pad_mode: PaddingMode::Reflect,
            normalized: false,
            onesided: true,
        }
    }

    /// The distance between frames. The default is a quarter of their length.
    pub fn hop_length(self, hop_length: impl Int) -> Self {
        Self { hop_length: hop_length.int(), ..self }
    }

    /// What each frame is multiplied by, such as a [`hann_window`](crate::Context::hann_window).
    ///
    /// Its length is PyTorch's `win_length`: a shorter one than the frame is centered in it.
    pub fn window(self, window: &Tensor) -> Self {
        Self { window: Some(window.clone()), ..self }
    }

    /// Whether the signal is padded by half a frame at both ends. The default is true.
    pub fn center(self, center: bool) -> Self {
        Self { center, ..self }
    }

    /// What that padding holds. The default is the reflected signal.
    pub fn pad_mode(self, pad_mode: PaddingMode) -> Self {
        Self { pad_mode, ..self }
    }

    /// Whether the spectra are divided by `sqrt(n_fft)`. The default is false.
    pub fn normalized(self, normalized: bool) -> Self {
        Self { normalized, ..self }
    }

    /// Whether the spectra have `n_fft / 2 + 1` frequencies, and not all. The default is true.
    pub fn onesided(self, onesided: bool) -> Self {
        Self { onesided, ..self }
    }

    /// The length of a frame, and the distance between two.
    #[track_caller]
    fn framing(&self, op: &str) -> (usize, usize) {
        let Self { n_fft, hop_length, .. } = *self;
        assert!(
            n_fft > 0 && hop_length > 0,
            "{op}: n_fft is {n_fft} and hop_length {hop_length}, but both must be positive"
        );
        (n_fft as usize, hop_length as usize)
    }

    /// The window, as long as a frame.
    #[track_caller]
    fn whole_window(&self, op: &str, beside: &Tensor) -> Tensor {
        let (len, _) = self.framing(op);
        let Some(window) = &self.window else { return beside.context.ones(len) };
        let fits = matches!(window.sizes(), &[own] if (1..=len).contains(&own));
        assert!(fits, "{op}: a window of shape {:?} does not fit n_fft {len}", window.sizes());
        let missing = len - window.numel();
        window.float().pad((missing / 2, missing - missing / 2), 0)
    }
}

impl Tensor {
    /// `view_as_real(torch.stft(..))`: from `[samples]` or `[batch, samples]` to
    /// `[batch?, frequencies, frames, 2]`, with the real and imaginary parts last.
    ///
    /// ```
    /// use ggml_torch::{Context, StftOptions};
    ///
    /// let ctx = Context::cpu()?;
    /// let options = StftOptions::new(400).hop_length(160).window(&ctx.hann_window(400, true));
    /// let sound = ctx.randn(16000);
    /// let spectra = sound.stft(&options);
    /// assert_eq!(spectra.square().sum(-1).sizes(), [201, 101]);
    /// approx::assert_abs_diff_eq!(spectra.istft(&options, None), sound, epsilon = 1e-4);
    /// # Ok::<(), ggml_torch::Error>(())
    /// ```
    #[track_caller]
    pub fn stft(&self, options: &StftOptions) -> Self {
        let ((len, hop), sizes) = (options.framing("stft"), self.sizes());
        assert!(matches!(self.dim(), 1 | 2), "stft: shape {sizes:?} is not [batch?, samples]");
        let margin = if options.center { len / 2 } else { 0 };
        let least = if options.pad_mode == PaddingMode::Reflect { margin } else { 0 };
        let fits = self.size(-1) > least && self.size(-1) + 2 * margin >= len;
        assert!(fits, "stft: the signal of shape {sizes:?} is too short for n_fft {len}");
        let signal = self.floats_only("stft").pad_as(options.pad_mode, &[margin; 2]);
        let frames = signal.unfold(-1, len, hop);
        let mut spectra = (frames * options.whole_window("stft", self)).rfft(-1);
        if options.normalized {
            spectra *= (len as f64).powf(-0.5);
        }
        if !options.onesided {
            let conjugate = must(self.context.tensor(&[1.0, -1.0], 2));
            let mirrored = spectra.narrow(-2, (len > 1) as i64, (len - 1) / 2).flip(-2) * conjugate;
            spectra = Self::cat(&[spectra, mirrored], -2);
        }
        spectra.transpose(-3, -2)
    }

    /// The inverse of [`stft`](Self::stft), cut or padded with zeros to `length` if that is given.
    ///
    /// The evaluation fails if the windows leave out a sample, which then cannot be restored.
    #[track_caller]
    pub fn istft(&self, options: &StftOptions, length: Option<usize>) -> Self {
        let ((len, hop), sizes) = (options.framing("istft"), self.sizes());
        let bins = if options.onesided { len / 2 + 1 } else { len };
        assert!(
            matches!(*sizes, [own, frames, 2] | [_, own, frames, 2] if own == bins && frames > 0),
            "istft: shape {sizes:?} is not [batch?, {bins}, frames, 2]"
        );
        let reach = options.window.as_ref().map_or(len, Self::numel);
        assert!(hop <= reach, "istft: hop_length {hop} is longer than the window of {reach}");
        let window = options.whole_window("istft", self);
        let mut frames = self.floats_only("istft").transpose(-3, -2).irfft(len, -1) * &window;
        if options.normalized {
            frames *= (len as f64).sqrt();
        }
        let envelope = window.square().expand((self.size(-2), len)).overlapped(hop);
        let (margin, total) = (if options.center { len / 2 } else { 0 }, envelope.numel());
        let length = length.unwrap_or(total - 2 * margin);
        let kept = |x: Self| x.narrow(-1, margin, length.min(total - margin));
        let envelope = kept(envelope);
        let checked = CHECK_ENVELOPE.apply(&[&envelope], envelope.sizes());
        let signal =
            kept(frames.overlapped(hop)) / checked.derived_by([&envelope], |g, _, _| [g.clone()]);
        signal.resized(self.dim() - 3, length)
    }

    /// Adds up the F32 frames `[.., count, len]`, each `hop` samples after the one before.
    #[track_caller]
    fn overlapped(&self, hop: usize) -> Self {
        let (batch, [count, len]) = self.sizes().split_last_chunk().expect("there are frames");
        let sizes = [batch, &[(count - 1) * hop + len]].concat();
        must(numel_within_limit(&sizes));
        let last = batch.len();
        let mut places = Layout::dense(&sizes).slice(last, 0, *count, hop).insert(last + 1, *len);
        places.strides[last + 1] = 1;
        Self::apply(Op::Unview(Box::new(places)), DType::F32, &sizes, &[self])
    }
}

/// Copies the sum of the squared windows at each sample, unless it is too small to divide by.
static CHECK_ENVELOPE: LazyLock<CustomOp> = LazyLock::new(|| {
    CustomOp::new("istft", |inputs, out| {
        out.copy_from_slice(inputs[0].floats());
        out.iter().position(|&sum| sum < 1e-11).map_or(Ok(()), |at| {
            Err(Error::InvalidArgument(format!("istft: no window covers sample {at}")))
        })
    })
});
