//! The Whisper example: reading WAV files, its features, its logits and its texts.

#[path = "../../examples/whisper/features.rs"]
mod features;
#[path = "../../examples/whisper/model.rs"]
mod model;
#[path = "../../examples/whisper/transcribe.rs"]
mod transcribe;
#[path = "../../examples/whisper/wav.rs"]
mod wav;

use std::collections::HashMap;
use std::f64::consts::TAU;

use features::SAMPLE_RATE;
use hound::SampleFormat::{Float, Int};
use hound::{WavSpec, WavWriter};

use crate::*;

fn speech() -> Result<Vec<f32>> {
    wav::read(&Path::new(DATA).join("speech.wav"), SAMPLE_RATE)
}

fn recorded(ctx: &Context) -> Result<StateDict> {
    Ok(Checkpoint::open(format!("{DATA}/whisper.safetensors"))?.state_dict(ctx)?)
}

#[test]
fn every_format_of_a_tone_reads_as_that_tone() -> Result<()> {
    let tone = |hertz: f64, at: usize, rate: usize| (TAU * hertz * at as f64 / rate as f64).sin();
    for (channels, rate, bits_per_sample, sample_format) in [
        (1, 16_000, 16, Int),
        (1, 8000, 8, Int),
        (2, 44_100, 16, Int),
        (2, 48_000, 24, Int),
        (6, 22_051, 32, Int),
        (2, 96_000, 32, Float),
    ] {
        let spec = WavSpec { channels, sample_rate: rate as u32, bits_per_sample, sample_format };
        let file = tempfile::NamedTempFile::new()?;
        let mut writer = WavWriter::create(&file, spec)?;
        for (at, channel) in (0..rate / 4).flat_map(|at| (0..channels).map(move |c| (at, c))) {
            // The channels differ, and 10 kHz must go and not fold over.
            let side = if channels > 1 { 0.1 - 0.2 * f64::from(channel % 2) } else { 0.0 };
            let high = if rate > 20_000 { 0.2 * tone(10_000.0, at, rate) } else { 0.0 };
            let value = 0.5 * tone(1000.0, at, rate) + side + high;
            match sample_format {
                Float => writer.write_sample(value as f32)?,
                Int => writer.write_sample(
                    (value * 2_f64.powi(i32::from(bits_per_sample) - 1)).round() as i32,
                )?,
            }
        }
        writer.finalize()?;
        let samples = wav::read(file.path(), SAMPLE_RATE)?;
        assert_eq!(samples.len(), SAMPLE_RATE / 4, "{spec:?}");
        let limit = if bits_per_sample == 8 { 1e-2 } else { 1e-3 };
        for (at, &sample) in samples.iter().enumerate().take(3900).skip(100) {
            let error = f64::from(sample) - 0.5 * tone(1000.0, at, SAMPLE_RATE);
            assert!(error.abs() < limit, "{spec:?} is off by {error} at {at}");
        }

        file.as_file().set_len(file.as_file().metadata()?.len() / 2)?;
        assert!((1900..=2000).contains(&wav::read(file.path(), SAMPLE_RATE)?.len()), "{spec:?}");
    }
    assert!(wav::read(&Path::new(DATA).join("square.png"), SAMPLE_RATE).is_err());
    Ok(())
}

#[test]
fn features_match_transformers() -> Result<()> {
    let ctx = Context::cpu()?;
    let features = features::log_mel(&ctx, &speech()?, 80)?;
    assert_matches(
        "whisper, features",
        &features.index(s![.., ..700;7]),
        &recorded(&ctx)?["features"],
    );
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn whisper_matches_transformers() -> Result<()> {
    let Case { ctx, folder, checkpoint, .. } = case("openai/whisper-tiny")?;
    let model = Model::new(&ctx, model::Whisper::from_pretrained(&ctx, &checkpoint)?);
    let (tokenizer, expected, short) = (Tokenizer::open(folder)?, recorded(&ctx)?, speech()?);

    let mut session = encoded(&model, &features::log_mel(&ctx, &short, 80)?.unsqueeze(0))?;
    let logits = session.feed(&expected["tokens"].to_vec::<u32>()?)?;
    // They reach 40, and have the rounding of the spectrogram in them too.
    let [logits, wanted] = [&logits.index(s![.., ..;97]), &expected["logits"]].map(|x| x / 10);
    assert_matches("whisper, tenths of the logits", &logits, &wanted);

    let texts: HashMap<String, String> =
        serde_json::from_slice(&std::fs::read(format!("{DATA}/whisper.json"))?)?;
    let long = [short.clone(), vec![0.0; SAMPLE_RATE * 3 / 2]].concat().repeat(6);
    let transcriber = transcribe::Transcriber::new(&model, &tokenizer, &checkpoint)?;
    for (name, samples, language, options) in [
        ("short", &short, None, GenerateOptions::new()),
        ("beams", &short, None, GenerateOptions::new().beams(BeamSearch::new(3))),
        ("german", &short, Some("de"), GenerateOptions::new().max_tokens(12)),
        ("long", &long, None, GenerateOptions::new()),
    ] {
        let mut text = String::new();
        transcriber.run(samples, language, &options, |piece| {
            text += piece;
            Ok(())
        })?;
        assert_eq!(text, texts[name], "{name}");
    }
    Ok(())
}
