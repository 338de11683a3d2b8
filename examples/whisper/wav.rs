//! Reads a WAV file as one channel, at the sample rate that a model wants.

use std::f64::consts::PI;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use hound::{Sample, SampleFormat, WavReader, WavSpec};

/// The mean of the file's channels, from -1 to 1, with `rate` samples a second.
pub fn read(path: &Path, rate: usize) -> Result<Vec<f32>> {
    let read = || {
        let mut reader = WavReader::new(BufReader::new(File::open(path)?))?;
        let WavSpec { sample_rate, sample_format, bits_per_sample, .. } = reader.spec();
        ensure!((1000..=768_000).contains(&sample_rate), "{sample_rate} Hz is no rate for audio");
        let full_scale = 2_f32.powi(i32::from(bits_per_sample) - 1);
        let samples = match sample_format {
            SampleFormat::Float => mixed(&mut reader, |x: f32| x)?,
            SampleFormat::Int => mixed(&mut reader, |x: i32| x as f32 / full_scale)?,
        };
        ensure!(samples.iter().all(|x| x.is_finite()), "a sample is not a finite number");
        Ok(resampled(samples, sample_rate as usize, rate))
    };
    read().with_context(|| path.display().to_string())
}

fn mixed<S: Sample>(reader: &mut WavReader<impl Read>, to: impl Fn(S) -> f32) -> Result<Vec<f32>> {
    let (channels, mut mono, mut sum) = (usize::from(reader.spec().channels), Vec::new(), 0.0);
    for (count, sample) in (1..).zip(reader.samples()) {
        sum += match sample {
            // A recorder that was cut off, or wrote to a pipe, states a length that it never reached.
            Err(hound::Error::IoError(_)) if !mono.is_empty() => {
                eprintln!("the file ends before the length that it states");
                break;
            }
            sample => to(sample?),
        };
        if count % channels == 0 {
            mono.push(std::mem::take(&mut sum) / channels as f32);
        }
    }
    Ok(mono)
}

/// Interpolates with a windowed sinc, which also removes what the lower rate cannot hold.
fn resampled(samples: Vec<f32>, from: usize, to: usize) -> Vec<f32> {
    const ZERO_CROSSINGS: f64 = 24.0;
    /// The places between two samples that have a filter.
    const PHASES: usize = 1024;
    if from == to {
        return samples;
    }
    let cutoff = 0.97 * (to as f64 / from as f64).min(1.0);
    let reach = (ZERO_CROSSINGS / cutoff).ceil() as usize;
    let weight = |distance: f64| {
        let x = PI * cutoff * distance;
        let window = (PI / 2.0 * distance / reach as f64).cos().powi(2);
        (cutoff * window * if x == 0.0 { 1.0 } else { x.sin() / x }) as f32
    };
    let filters = Vec::from_iter((0..PHASES).map(|phase| {
        let centre = reach as f64 + phase as f64 / PHASES as f64;
        Vec::from_iter((1..=2 * reach).map(|tap| weight(tap as f64 - centre)))
    }));
    let padded = [vec![0.0; reach - 1], samples, vec![0.0; reach]].concat();
    let sample = |at: usize| {
        let (start, phase) = (at * from / to, at * from % to * PHASES / to);
        filters[phase].iter().zip(&padded[start..]).map(|(weight, x)| weight * x).sum()
    };
    (0..((padded.len() + 1 - 2 * reach) * to).div_ceil(from)).map(sample).collect()
}
