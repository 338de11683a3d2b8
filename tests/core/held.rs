//! Values that are held while ggml fuses the ops around them.

use crate::support::{assert_close, every_target, values};

#[test]
fn a_norm_that_is_held_is_written_though_a_product_follows_it() {
    for (ctx, device) in every_target() {
        let x = ctx.tensor(&[3.0, 4.0, 0.0, 0.0], (1, 4)).unwrap().to_device(&device);
        let weight = ctx.tensor(&[1.0, 2.0, 3.0, 4.0], 4).unwrap().to_device(&device);
        let normed = x.rms_norm(4, None, 0.0);
        let scaled = values(&(&normed * &weight));
        assert_close(&scaled, &[1.2, 3.2, 0.0, 0.0], 1e-6, || format!("{device:?}"));
        assert_close(&values(&normed), &[1.2, 1.6, 0.0, 0.0], 1e-6, || format!("{device:?}"));
    }
}
