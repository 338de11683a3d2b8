//! Asking for memory before it is needed. Any address will do, since a prefetch never faults.

/// Asks for the cache line `bytes` past `base`, for use within a few hundred cycles.
#[inline(always)]
pub(crate) fn prefetch<T>(base: *const T, bytes: usize) {
    request::<3>(base.cast::<i8>().wrapping_add(bytes));
}

/// Asks for it in the second-level cache, which can wait for many more lines at once. That nearly
/// doubles the rate at which a core reads from memory.
#[inline(always)]
pub(crate) fn prefetch_far<T>(base: *const T, bytes: usize) {
    request::<2>(base.cast::<i8>().wrapping_add(bytes));
}

/// Asks for a short run, whose lines then arrive together and not one after another.
#[inline(always)]
pub(crate) fn prefetch_bytes<T>(base: *const T, len: usize) {
    (0..len.div_ceil(64)).for_each(|line| prefetch_far(base, 64 * line));
}

#[inline(always)]
fn request<const LOCALITY: i32>(address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<LOCALITY>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm processor has the instruction, which changes nothing.
    unsafe {
        use std::arch::asm;
        match LOCALITY {
            3 => {
                asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
            }
            _ => {
                asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
            }
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Fetches weights in the order of memory, at the pace at which earlier ones are used.
#[derive(Clone, Copy)]
pub(crate) struct Stream(*const u8);

impl Stream {
    /// More than a core reads during one trip to memory.
    const LEAD: usize = 8 << 10;

    /// For a kernel that is about to use the `len` bytes at `start`, in any order.
    #[inline(always)]
    pub fn after<T>(start: *const T, len: usize) -> Self {
        Self(start.cast::<u8>().wrapping_add(len.max(Self::LEAD)))
    }

    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize) {
        prefetch_bytes(self.0, bytes);
        self.0 = self.0.wrapping_add(bytes);
    }

    /// As [`fetch`](Self::fetch), with no loop, for at most a line.
    #[inline(always)]
    pub fn fetch_line(&mut self, bytes: usize) {
        prefetch_far(self.0, 0);
        self.0 = self.0.wrapping_add(bytes);
    }
}
