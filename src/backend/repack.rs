//! Weights in the interleaved forms that ggml's fastest CPU kernels want.
//!
//! A repacked matrix can only be multiplied, so it is a second copy that the original keeps.

use std::sync::Arc;

use ggml_torch_sys as sys;

use super::buffer::{Buffer, Memory};
use super::runtime::{exported, text};
use super::storage::header;
use super::{Graph, Storage};
use crate::{DType, Error, Result};

/// A matrix type and shape that ggml can repack on this processor.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Repacking {
    kind: sys::ggml_backend_buffer_type_t,
    dtype: DType,
    sizes: [usize; 2],
}

// SAFETY: a buffer type is a constant of ggml's.
unsafe impl Send for Repacking {}
// SAFETY: as above.
unsafe impl Sync for Repacking {}

impl Graph {
    /// Asks ggml, whose answer depends on its build, the processor and the number of rows.
    pub fn repacking(&self, dtype: DType, sizes: [usize; 2]) -> Option<Repacking> {
        type Kinds = unsafe extern "C" fn(sys::ggml_backend_dev_t) -> *const Kind;
        type Kind = sys::ggml_backend_buffer_type_t;

        let cpu = &self.backends[self.cpu()];
        let (mut weight, mut x) = (header(dtype, &sizes), header(DType::F32, &sizes[1..]));
        let mut product = header(DType::F32, &sizes[..1]);
        // SAFETY: the function's type repeats ggml-backend.h, and its list ends with a null. The
        // trial product is only looked at.
        unsafe {
            let registration = sys::ggml_backend_dev_backend_reg(cpu.device());
            let kinds: Kinds = exported(registration, c"ggml_backend_dev_get_extra_bufts").ok()?;
            let list = kinds(cpu.device());
            let mut kinds = (0..).map(|at| *list.add(at)).take_while(|kind| !kind.is_null());
            let kind =
                kinds.find(|&kind| text(sys::ggml_backend_buft_name(kind)) == "CPU_REPACK")?;
            weight.buffer = sys::ggml_backend_buft_alloc_buffer(kind, 0);
            product.op = sys::GGML_OP_MUL_MAT;
            (product.src[0], product.src[1]) = (&raw mut weight, &raw mut x);
            let is_supported = sys::ggml_backend_supports_op(cpu.raw(), &product);
            sys::ggml_backend_buffer_free(weight.buffer);
            is_supported.then_some(Repacking { kind, dtype, sizes })
        }
    }
}

impl Repacking {
    /// A repacked copy of the dense `bytes`. Nothing but a product may read it.
    pub(super) fn apply(self, bytes: &[u8]) -> Result<Storage> {
        let mut header = Box::new(header(self.dtype, &self.sizes));
        assert_eq!(bytes.len(), self.dtype.bytes(self.sizes.iter().product()));
        // SAFETY: ggml said that it can repack this matrix, which fills the new buffer.
        unsafe {
            let raw = sys::ggml_backend_buft_alloc_buffer(self.kind, bytes.len());
            if raw.is_null() {
                return Err(Error::out_of_host_memory(bytes.len()));
            }
            let base = sys::ggml_backend_buffer_get_base(raw);
            let buffer =
                Buffer { raw, base: base.cast(), memory: Memory::Repacked, is_arena: false };
            sys::ggml_backend_tensor_alloc(raw, &mut *header, base);
            sys::ggml_backend_tensor_set(&mut *header, bytes.as_ptr().cast(), 0, bytes.len());
            Ok(Storage::at_start_of(Arc::new(buffer), bytes.len(), Some(header)))
        }
    }
}
