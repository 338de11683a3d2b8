//! Working memory, and memory that tasks share.

use std::cell::RefCell;

use crate::{Error, Result};

/// A larger buffer is freed after use.
const MOST_BYTES_KEPT: usize = 32 << 20;
const CACHE_LINE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Floats of unspecified value that start on a cache line. The thread keeps them for its next use.
pub(crate) struct Scratch {
    buffer: Vec<f32>,
    len: usize,
}

impl Scratch {
    pub fn new(len: usize) -> Result<Self> {
        // A thread that is ending may have lost its spares.
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        let mut buffer = spare.ok().flatten().unwrap_or_default();
        let padded = len.saturating_add(CACHE_LINE / 4);
        if buffer.len() < padded {
            drop(buffer);
            buffer = bytemuck::try_zeroed_vec(padded)
                .map_err(|()| Error::out_of_host_memory(len.saturating_mul(4)))?;
        }
        Ok(Self { buffer, len })
    }

    /// Room for [`parts`](Self::parts) of these lengths.
    pub fn with_parts(lens: &[usize]) -> Result<Self> {
        Self::new(lens.iter().fold(0, |sum, len| sum.saturating_add(whole_lines(*len))))
    }

    pub fn floats(&mut self) -> &mut [f32] {
        let start = self.buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
        &mut self.buffer[start..start + self.len]
    }

    /// Consecutive slices, each of which starts on a cache line.
    pub fn parts<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = self.floats();
        lens.map(|len| {
            let part;
            (part, rest) = std::mem::take(&mut rest).split_at_mut(whole_lines(len));
            &mut part[..len]
        })
    }
}

fn whole_lines(floats: usize) -> usize {
    floats.next_multiple_of(CACHE_LINE / 4)
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.buffer.len() <= MOST_BYTES_KEPT / 4 {
            let _ =
                SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.buffer)));
        }
    }
}

/// A slice that several tasks write, each to elements of its own.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a> {
    start: *mut f32,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `slice`, whose callers keep to their own elements.
unsafe impl Sync for Disjoint<'_> {}

impl<'a> Disjoint<'a> {
    pub fn new(all: &'a mut [f32]) -> Self {
        Self { start: all.as_mut_ptr(), len: all.len(), borrow: std::marker::PhantomData }
    }

    #[inline(always)]
    pub fn prefetch(self, start: usize, len: usize) {
        super::prefetch_bytes(self.start.wrapping_add(start), 4 * len);
    }

    /// # Safety
    /// Nothing else may use these elements while the result is in use.
    #[inline(always)]
    pub unsafe fn slice(self, start: usize, len: usize) -> &'a mut [f32] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range was checked, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
