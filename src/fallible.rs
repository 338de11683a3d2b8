//! Allocations whose size the user chose, and which must therefore fail as errors and not abort.

use crate::{Error, Result};

/// Room for `more` elements beyond those in `vector`.
pub(crate) fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = || more.saturating_mul(size_of::<T>());
    vector.try_reserve(more).map_err(|_| Error::out_of_host_memory(bytes()))
}

/// `Vec::with_capacity`.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve(&mut vector, len)?;
    Ok(vector)
}

/// `collect`, for an iterator that knows the most that it can give.
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let items = items.into_iter();
    let mut vector = with_capacity(items.size_hint().1.unwrap_or(usize::MAX))?;
    vector.extend(items);
    Ok(vector)
}

/// Fails where allocating `bytes` without a check, as ggml and most of Rust do, would abort.
pub(crate) fn probe(bytes: usize) -> Result<()> {
    with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room)))
}

/// Fails unless memory is left for the small allocations that have no check.
pub(crate) fn check_headroom() -> Result<()> {
    const HEADROOM: usize = 16 << 20;
    // Unlike the heap's, a mapping that is never touched leaves no trace.
    let mapping = memmap2::MmapMut::map_anon(HEADROOM);
    mapping.map(drop).map_err(|_| Error::out_of_host_memory(HEADROOM))
}
