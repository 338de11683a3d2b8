//! Fourier transforms of real rows, without normalization. A complex number is a pair of floats.

use bytemuck::cast_slice_mut;
use realfft::RealFftPlanner;
use realfft::num_complex::Complex;

use crate::kernels::runs::GRAIN;
use crate::kernels::{Cpu, View};
use crate::{Result, fallible};

/// `[rows, len]` to `[rows, len / 2 + 1, 2]`.
pub(crate) fn rfft(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (signals, len) = (x[0].dense::<f32>(), x[0].layout.sizes[1]);
    let (plan, bins) = (planner(cpu, signals.len() / len, len)?.plan_fft_forward(len), len / 2 + 1);
    let out: &mut [[f32; 2]] = cast_slice_mut(out);
    cpu.workers.for_each_chunk(out, bins * GRAIN.div_ceil(len), |start, out| {
        let (mut signal, mut spectrum) = (plan.make_input_vec(), plan.make_output_vec());
        let mut scratch = plan.make_scratch_vec();
        for (given, out) in signals[start / bins * len..].chunks(len).zip(out.chunks_mut(bins)) {
            signal.copy_from_slice(given);
            plan.process_with_scratch(&mut signal, &mut spectrum, &mut scratch)
                .expect("the plan made the buffers");
            out.iter_mut().zip(&spectrum).for_each(|(out, bin)| *out = [bin.re, bin.im]);
        }
    });
    Ok(())
}

/// `[rows, len / 2 + 1, 2]` to `[rows, len]`. Parts that no real signal has are ignored.
pub(crate) fn irfft(cpu: Cpu<'_>, x: &[View<'_>], out: &mut [u8]) -> Result<()> {
    let (spectra, rows) = (x[0].dense::<f32>().as_chunks::<2>().0, x[0].layout.sizes[0]);
    let out: &mut [f32] = cast_slice_mut(out);
    let len = out.len() / rows;
    let (plan, bins) = (planner(cpu, rows, len)?.plan_fft_inverse(len), len / 2 + 1);
    cpu.workers.for_each_chunk(out, len * GRAIN.div_ceil(len), |start, out| {
        let (mut spectrum, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
        for (given, out) in spectra[start / len * bins..].chunks(bins).zip(out.chunks_mut(len)) {
            spectrum.iter_mut().zip(given).for_each(|(bin, &[re, im])| *bin = Complex { re, im });
            spectrum[0].im = 0.0;
            if len.is_multiple_of(2) {
                spectrum[bins - 1].im = 0.0;
            }
            plan.process_with_scratch(&mut spectrum, out, &mut scratch)
                .expect("the plan made the buffers");
        }
    });
    Ok(())
}

/// A planner that was kept would keep the tables of every length that it has seen.
fn planner(cpu: Cpu<'_>, rows: usize, len: usize) -> Result<RealFftPlanner<f32>> {
    // A prime length is padded to up to four times as many complex numbers, in the plan's tables
    // and in each thread's buffers.
    const BYTES_PER_SAMPLE: usize = 96;
    fallible::probe(len.saturating_mul(BYTES_PER_SAMPLE * (1 + rows.min(cpu.workers.threads()))))?;
    Ok(RealFftPlanner::new())
}
