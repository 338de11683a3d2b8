//! transformers' `WhisperFeatureExtractor`.

use ggml_torch::{Context, Result, StftOptions, Tensor};

pub const SAMPLE_RATE: usize = 16_000;
/// The encoder takes 30 seconds.
pub const WINDOW_FRAMES: usize = 3000;
const N_FFT: usize = 400;
const HOP: usize = 160;

/// The log-mel spectrogram `[mel_bins, frames]`. Less than a window is filled up with silence.
pub fn log_mel(ctx: &Context, samples: &[f32], mel_bins: usize) -> Result<Tensor> {
    let silence = (WINDOW_FRAMES * HOP).saturating_sub(samples.len());
    let signal = ctx.tensor(samples, samples.len())?.pad((0, silence), 0.0);
    let (frames, signal) = (signal.numel() / HOP, signal.pad_reflect((N_FFT / 2, N_FFT / 2)));
    let window = ctx.hann_window(N_FFT, true);
    let options = StftOptions::new(N_FFT).hop_length(HOP).window(&window).center(false);
    let (filters, mut pieces) = (mel_filters(ctx, mel_bins), Vec::new());

    // A piece at a time, since an hour's spectra would take gigabytes.
    for start in (0..frames).step_by(WINDOW_FRAMES) {
        let count = WINDOW_FRAMES.min(frames - start);
        let spectra = signal.narrow(0, start * HOP, (count - 1) * HOP + N_FFT).stft(&options);
        pieces.push(filters.matmul(&spectra.square().sum(-1)).clamp_min(1e-10).log10());
        ctx.eval(pieces.last())?;
    }
    let log = Tensor::cat(&pieces, 1);
    Ok((log.maximum(log.amax(..) - 8.0) + 4.0) / 4.0)
}

/// Triangles of equal area, `[mel_bins, frequencies]`, on Slaney's scale: it is linear up to
/// 1 kHz, which is 15 mels, and logarithmic from there.
fn mel_filters(ctx: &Context, mel_bins: usize) -> Tensor {
    let (highest, log_step) = (SAMPLE_RATE as f64 / 2.0, 6.4_f64.ln() / 27.0);
    let mels = ctx.linspace(0.0, 15.0 + (highest / 1000.0).ln() / log_step, mel_bins + 2);
    let hertz = mels.lt(15.0).if_else(&mels / 15.0, ((&mels - 15.0) * log_step).exp()) * 1000.0;
    let [low, peak, high] = [0, 1, 2].map(|at| hertz.narrow(0, at, mel_bins).unsqueeze(1));

    let frequencies = ctx.linspace(0.0, highest, N_FFT / 2 + 1);
    let rising = (&frequencies - &low) / (&peak - &low);
    let falling = (&high - &frequencies) / (&high - &peak);
    rising.minimum(falling).relu() * 2.0 / (high - low)
}
