//! Rows of floats to and from any storage type, through ggml's quantizers.

use bytemuck::{cast_slice, cast_slice_mut};
use ggml_torch_sys as sys;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;

/// Decodes whole blocks of a float or quantized type. `blocks` must be aligned for that type.
pub(crate) fn dequantize(dtype: DType, blocks: &[u8], out: &mut [f32]) {
    check_blocks(dtype, blocks, out.len());
    match dtype {
        _ if out.is_empty() => {}
        DType::F32 => out.copy_from_slice(cast_slice(blocks)),
        DType::F16 => cast_slice::<_, f16>(blocks).convert_to_f32_slice(out),
        DType::BF16 => cast_slice::<_, bf16>(blocks).convert_to_f32_slice(out),
        // SAFETY: the id is in ggml's table, and both slices hold `out.len()` elements.
        _ => unsafe {
            let traits = &*sys::ggml_get_type_traits(dtype.ggml_id() as sys::ggml_type);
            let decode = traits.to_float.expect("every quantized dtype has a decoder");
            decode(blocks.as_ptr().cast(), out.as_mut_ptr(), out.len() as i64);
        },
    }
}

/// Encodes whole blocks of a writable float or quantized type. `blocks` must be aligned for it.
///
/// Returns false, leaving `blocks` unspecified, if a quantized type was given NaN or infinity.
#[must_use]
pub(crate) fn quantize(dtype: DType, values: &[f32], blocks: &mut [u8]) -> bool {
    check_blocks(dtype, blocks, values.len());
    assert!(dtype.is_writable(), "{dtype} has no quantizer");
    match dtype {
        _ if values.is_empty() => {}
        DType::F32 => cast_slice_mut(blocks).copy_from_slice(values),
        DType::F16 => cast_slice_mut::<_, f16>(blocks).convert_from_f32_slice(values),
        DType::BF16 => cast_slice_mut::<_, bf16>(blocks).convert_from_f32_slice(values),
        _ if !values.iter().fold(true, |finite, x| finite & x.is_finite()) => return false,
        _ => {
            // Some quantizers count in `int`, and blocks are independent, so go in pieces.
            const PIECE: usize = 1 << 20;
            for (values, blocks) in values.chunks(PIECE).zip(blocks.chunks_mut(dtype.bytes(PIECE)))
            {
                let (id, count) = (dtype.ggml_id() as sys::ggml_type, values.len() as i64);
                let (from, to) = (values.as_ptr(), blocks.as_mut_ptr().cast());
                // SAFETY: one row of whole blocks, of a type that needs no importance matrix.
                unsafe { sys::ggml_quantize_chunk(id, from, to, 0, 1, count, std::ptr::null()) };
            }
        }
    }
    true
}

fn check_blocks(dtype: DType, blocks: &[u8], elements: usize) {
    assert!(dtype.is_floating_point() && dtype.row_size(elements) == Some(blocks.len()));
    assert!(blocks.is_empty() || blocks.as_ptr().addr().is_multiple_of(dtype.alignment()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dtype_table_agrees_with_ggml() {
        for &dtype in DType::ALL {
            let id = dtype.ggml_id() as sys::ggml_type;
            // SAFETY: the id is in ggml's table, which is static.
            let (traits, needs_calibration) = unsafe {
                (&*sys::ggml_get_type_traits(id), sys::ggml_quantize_requires_imatrix(id))
            };
            assert_eq!(traits.blck_size as usize, dtype.block_size(), "{dtype}");
            assert_eq!(traits.type_size, dtype.type_size(), "{dtype}");
            assert!(!dtype.is_quantized() || traits.to_float.is_some(), "{dtype}");
            assert!(!(needs_calibration && dtype.is_writable()), "{dtype}");
        }
    }
}
