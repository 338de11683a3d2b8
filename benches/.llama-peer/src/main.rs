//! Times llama.cpp itself, as the baseline for `scripts/performance.py`.
//!
//! usage: llama-peer MODEL PROMPT_TOKENS GENERATED_TOKENS DEPTH THREADS FLASH_ATTENTION(0|1)
//! Each phase starts from a cache that holds DEPTH tokens; the better of two runs counts.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use llama_cpp_sys_2::*;

extern "C" fn discard(_: ggml_log_level, _: *const c_char, _: *mut c_void) {}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let path = CString::new(args[0].as_str()).expect("a model path");
    let [prompt, generated, depth, threads, flash]: [i32; 5] =
        std::array::from_fn(|i| args[i + 1].parse().expect("a number"));
    let capacity = depth + prompt.max(generated);
    let mut tokens: Vec<i32> = (0..capacity).map(|i| 100 + i * 5 % 10_000).collect();

    // SAFETY: the model, context and pool live until the process ends, and no batch outgrows `tokens`.
    unsafe {
        llama_log_set(Some(discard), null_mut());
        llama_backend_init();
        let model = llama_model_load_from_file(path.as_ptr(), llama_model_default_params());
        assert!(!model.is_null(), "llama.cpp refused the model");
        let mut params = llama_context_default_params();
        (params.n_ctx, params.n_batch) = (capacity as u32, capacity as u32);
        (params.n_threads, params.n_threads_batch) = (threads, threads);
        params.flash_attn_type = flash;
        let context = llama_init_from_model(model, params);
        assert!(!context.is_null(), "llama.cpp refused the settings");
        let pool = ggml_threadpool_new(&mut ggml_threadpool_params_default(threads));
        llama_attach_threadpool(context, pool, null_mut());

        let mut decode = |count: i32| {
            assert_eq!(llama_decode(context, llama_batch_get_one(tokens.as_mut_ptr(), count)), 0);
            llama_synchronize(context);
        };
        if depth > 0 {
            decode(depth);
        }
        let mut rate = |steps: i32, batch: i32| {
            let runs = (0..2).map(|_| {
                llama_memory_seq_rm(llama_get_memory(context), 0, depth, -1);
                let start = Instant::now();
                (0..steps).for_each(|_| decode(batch));
                f64::from(steps * batch) / start.elapsed().as_secs_f64()
            });
            runs.fold(0.0, f64::max)
        };
        let (prefill, decoding) = (rate(1, prompt), rate(generated, 1));
        println!(r#"{{"prefill_tokens_per_s": {prefill:.1}, "decode_tokens_per_s": {decoding:.1}}}"#);
    }
}
