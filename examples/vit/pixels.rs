//! transformers' `ViTImageProcessor`.

use std::path::Path;

use anyhow::{Context as _, Result};
use ggml_torch::{Context, Tensor};
use image::imageops::{FilterType, resize};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

#[derive(serde::Deserialize)]
#[serde(default)]
struct Settings {
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

impl Default for Settings {
    fn default() -> Self {
        Self { image_mean: [0.5; 3], image_std: [0.5; 3] }
    }
}

/// A JPEG or PNG file as `[1, 3, size, size]`, normalised as the model in `folder` expects.
pub fn read(ctx: &Context, image: &Path, folder: &Path, size: usize) -> Result<Tensor> {
    let file = folder.join("preprocessor_config.json");
    let settings: Settings = match file.exists() {
        true => {
            serde_json::from_slice(&std::fs::read(&file)?).context(file.display().to_string())?
        }
        false => Settings::default(),
    };
    let upright = decode(image).context(image.display().to_string())?;
    let resized = resize(&upright, size as u32, size as u32, FilterType::Triangle);
    let values: Vec<f32> = resized.iter().map(|&value| f32::from(value) / 255.0).collect();
    let (mean, std) = (ctx.tensor(&settings.image_mean, 3)?, ctx.tensor(&settings.image_std, 3)?);
    Ok(((ctx.tensor(&values, (1, size, size, 3))? - mean) / std).permute((0, 3, 1, 2)))
}

fn decode(path: &Path) -> Result<RgbImage> {
    let open = || ImageReader::open(path)?.with_guessed_format();
    let orientation = open()?.into_decoder()?.orientation()?;
    // Unlike its decoder, the reader refuses an image of over 512 MB.
    let mut image: DynamicImage = open()?.decode()?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}
