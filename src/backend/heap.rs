//! Giving the heap's free memory back to the system.

use std::sync::Mutex;
use std::time::Instant;

use super::lock;

/// After a trim, the next waits this many times as long as it took.
const REST: u32 = 20;

/// To be called before ggml allocates its tables, of which it touches little. Where glibc cuts them
/// from memory that has been used, they would keep all of that resident.
pub(super) fn trim_heap() {
    static NOT_BEFORE: Mutex<Option<Instant>> = Mutex::new(None);
    let (mut not_before, start) = (lock(&NOT_BEFORE), Instant::now());
    if not_before.is_some_and(|time| start < time) {
        return;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
    *not_before = Some(Instant::now() + REST * start.elapsed());
}
