//! ggml's process-wide state: its log and its registry of backends.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, MutexGuard, OnceLock};

use ggml_torch_sys as sys;

use super::lock;
use crate::error::warn_visibly;
use crate::{Error, Result};

/// Starts ggml on first use, and locks its registry, which has no lock of its own.
pub(super) fn registry() -> Result<MutexGuard<'static, ()>> {
    static STARTED: OnceLock<Result<Mutex<()>, String>> = OnceLock::new();
    let started = STARTED.get_or_init(|| {
        check_processor()?;
        warn_if_unoptimised();
        #[cfg(target_vendor = "apple")]
        turn_off_residency_sets();
        // SAFETY: the callback is installed once, before anything else can log.
        unsafe { sys::ggml_log_set(Some(forward_log), std::ptr::null_mut()) };
        // SAFETY: nothing can reach the registry until this returns.
        unsafe { super::plugins::load_at_start()? };
        Ok(Mutex::new(()))
    });
    started.as_ref().map(lock).map_err(|reason| Error::Backend(reason.clone()))
}

/// With them Metal aborts at exit if a buffer is still alive, as one in a static is.
#[cfg(target_vendor = "apple")]
fn turn_off_residency_sets() {
    if std::env::var_os("GGML_METAL_RESIDENCY_KEEP_ALIVE_S").is_none() {
        // SAFETY: Apple's C library locks the environment, and keeps the strings that it has given out.
        unsafe { std::env::set_var("GGML_METAL_NO_RESIDENCY", "1") };
    }
}

/// Cargo takes profiles from the program's manifest alone, so ours cannot prevent this.
fn warn_if_unoptimised() {
    const ADVICE: &str = "ggml-torch was built without optimisation, and its kernels are very \
        slow. Use --release, or add to Cargo.toml:\n[profile.dev.package.ggml-torch]\nopt-level = 2";
    if env!("GGML_TORCH_OPT_LEVEL") == "0" {
        warn_visibly(module_path!(), ADVICE);
    }
}

/// ggml's CPU kernels are compiled for fixed features, and would die on an illegal instruction.
fn check_processor() -> Result<(), String> {
    #[cfg(all(target_arch = "x86_64", not(feature = "dynamic-backends")))]
    {
        macro_rules! require {
            ($($compiled:path => $feature:tt,)*) => {$(
                // SAFETY: these functions return a constant.
                if unsafe { $compiled() } != 0 && !std::arch::is_x86_feature_detected!($feature) {
                    return Err(format!(
                        "ggml was built for {}, which this processor lacks: build on this machine \
                         with RUSTFLAGS=\"-C target-cpu=native\", or with the dynamic-backends feature",
                        $feature.to_uppercase()
                    ));
                }
            )*};
        }
        require! {
            sys::ggml_cpu_has_avx => "avx",
            sys::ggml_cpu_has_avx2 => "avx2",
            sys::ggml_cpu_has_fma => "fma",
            sys::ggml_cpu_has_f16c => "f16c",
            sys::ggml_cpu_has_bmi2 => "bmi2",
            sys::ggml_cpu_has_avx_vnni => "avxvnni",
            sys::ggml_cpu_has_avx512 => "avx512f",
            sys::ggml_cpu_has_avx512_vbmi => "avx512vbmi",
            sys::ggml_cpu_has_avx512_vnni => "avx512vnni",
            sys::ggml_cpu_has_avx512_bf16 => "avx512bf16",
        }
    }
    Ok(())
}

thread_local! {
    static LAST_MESSAGE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// What ggml last logged on this thread, which is the only place where it says why a call failed.
pub(super) fn last_message() -> String {
    LAST_MESSAGE.take()
}

unsafe extern "C" fn forward_log(level: sys::ggml_log_level, line: *const c_char, _: *mut c_void) {
    let level = match level {
        sys::GGML_LOG_LEVEL_ERROR => log::Level::Error,
        sys::GGML_LOG_LEVEL_WARN => log::Level::Warn,
        sys::GGML_LOG_LEVEL_INFO => log::Level::Info,
        _ => log::Level::Debug,
    };
    // SAFETY: ggml passes a C string.
    let line = unsafe { text(line) };
    if level <= log::Level::Info {
        let _ = LAST_MESSAGE.try_with(|last| last.replace(line.trim_end().to_owned()));
    }
    // A logger that panics must not unwind into C.
    let _ = std::panic::catch_unwind(|| log::log!(target: "ggml", level, "{}", line.trim_end()));
}

/// # Safety
/// `string` is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// A function that a backend exports by name, which also works when the backend is a plugin.
///
/// # Safety
/// `backend` is a live registration, and `F` is the function's pointer type.
pub(super) unsafe fn exported<F>(backend: sys::ggml_backend_reg_t, name: &CStr) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = sys::ggml_backend_reg_get_proc_address(backend, name.as_ptr());
        if address.is_null() {
            let backend = text(sys::ggml_backend_reg_name(backend));
            return Err(Error::Backend(format!("ggml's {backend} backend lacks {name:?}")));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}
