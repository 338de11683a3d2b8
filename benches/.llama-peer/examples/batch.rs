//! llama.cpp's tokens a second for the requests of `benches/serving.rs`, and for a full batch alone.
//!
//! usage: batch MODEL THREADS FLASH_ATTENTION(0|1)
//! It gets all the requests at once, and spends no time on choosing tokens.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use llama_cpp_sys_2::*;

const CLIENTS: i32 = 16;

extern "C" fn discard(_: ggml_log_level, _: *const c_char, _: *mut c_void) {}

/// The tokens of a client's prompt and of its reply.
fn lengths(client: i32) -> (i32, i32) {
    (8 + client * 7 % 16, 48 + client * 5 % 16 * 4)
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let path = CString::new(args[0].as_str()).expect("a model path");
    let [threads, flash]: [i32; 2] =
        std::array::from_fn(|i| args[i + 1].parse().expect("a number"));

    // SAFETY: the model, context and pool live until the process ends, and no pass outgrows `batch`.
    unsafe {
        llama_log_set(Some(discard), null_mut());
        llama_backend_init();
        let model = llama_model_load_from_file(path.as_ptr(), llama_model_default_params());
        assert!(!model.is_null(), "llama.cpp refused the model");
        let mut params = llama_context_default_params();
        (params.n_ctx, params.n_seq_max, params.kv_unified) = (2048, CLIENTS as u32, true);
        (params.n_threads, params.n_threads_batch, params.flash_attn_type) =
            (threads, threads, flash);
        let context = llama_init_from_model(model, params);
        assert!(!context.is_null(), "llama.cpp refused the settings");
        let pool = ggml_threadpool_new(&mut ggml_threadpool_params_default(threads));
        llama_attach_threadpool(context, pool, null_mut());

        let mut batch = llama_batch_init(512, 0, 1);
        // Gives the seconds of the pass that brings each client its token number `step`.
        let mut pass = |step: i32| {
            batch.n_tokens = 0;
            for client in (0..CLIENTS).filter(|&client| step < lengths(client).1) {
                let end = lengths(client).0 + step;
                for position in if step == 0 { 0 } else { end - 1 }..end {
                    let at = batch.n_tokens as usize;
                    *batch.token.add(at) = 100 + 200 * client + position;
                    (*batch.pos.add(at), *batch.n_seq_id.add(at)) = (position, 1);
                    **batch.seq_id.add(at) = client;
                    *batch.logits.add(at) = i8::from(position == end - 1);
                    batch.n_tokens += 1;
                }
            }
            let start = Instant::now();
            assert_eq!(llama_decode(context, batch), 0);
            llama_synchronize(context);
            start.elapsed().as_secs_f64()
        };
        pass(0);
        llama_memory_clear(llama_get_memory(context), true);
        let replies = Vec::from_iter((0..CLIENTS).map(|client| lengths(client).1));
        let seconds = Vec::from_iter((0..*replies.iter().max().unwrap()).map(pass));
        let full = &seconds[1..*replies.iter().min().unwrap() as usize];
        println!(
            "{:.1} tokens/s, and {:.1} while all 16 decode",
            f64::from(replies.iter().sum::<i32>()) / seconds.iter().sum::<f64>(),
            f64::from(CLIENTS) * full.len() as f64 / full.iter().sum::<f64>()
        );
    }
}
