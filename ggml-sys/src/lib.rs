//! The one crate that knows where ggml comes from.
//!
//! It re-exports the part of ggml's C API that ggml-torch uses. The names are listed one by one,
//! so that nothing of llama.cpp's runtime comes along.

use std::ffi::c_char;

pub use llama_cpp_sys_2::{
    GGML_BACKEND_BUFFER_USAGE_ANY, GGML_BACKEND_BUFFER_USAGE_COMPUTE,
    GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_BACKEND_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_GPU,
    GGML_BACKEND_DEVICE_TYPE_IGPU, GGML_LOG_LEVEL_ERROR, GGML_LOG_LEVEL_INFO, GGML_LOG_LEVEL_WARN,
    GGML_NUMA_STRATEGY_DISTRIBUTE, GGML_NUMA_STRATEGY_ISOLATE, GGML_NUMA_STRATEGY_NUMACTL,
    GGML_OP_ADD, GGML_OP_CUSTOM, GGML_OP_DIV, GGML_OP_FLASH_ATTN_EXT, GGML_OP_LOG, GGML_OP_MUL,
    GGML_OP_MUL_MAT_ID, GGML_OP_NONE, GGML_OP_RMS_NORM, GGML_OP_ROPE, GGML_OP_SCALE,
    GGML_OP_SOFT_MAX, GGML_OP_SQR, GGML_OP_SQRT, GGML_OP_SUB, GGML_OP_UNARY, GGML_OP_VIEW,
    GGML_PREC_F32, GGML_SCHED_PRIO_HIGH, GGML_SCHED_PRIO_LOW, GGML_SCHED_PRIO_MEDIUM,
    GGML_SCHED_PRIO_NORMAL, GGML_SCHED_PRIO_REALTIME, GGML_SORT_ORDER_ASC, GGML_SORT_ORDER_DESC,
    GGML_STATUS_ABORTED, GGML_STATUS_SUCCESS, GGML_TENSOR_FLAG_OUTPUT, ggml_abs, ggml_add,
    ggml_argsort, ggml_backend_alloc_buffer, ggml_backend_buffer_clear, ggml_backend_buffer_free,
    ggml_backend_buffer_get_base, ggml_backend_buffer_reset, ggml_backend_buffer_set_usage,
    ggml_backend_buffer_t, ggml_backend_buft_get_alloc_size, ggml_backend_cpu_buffer_from_ptr,
    ggml_backend_dev_backend_reg, ggml_backend_dev_by_type, ggml_backend_dev_count,
    ggml_backend_dev_description, ggml_backend_dev_get, ggml_backend_dev_get_props,
    ggml_backend_dev_init, ggml_backend_dev_name, ggml_backend_dev_props, ggml_backend_dev_t,
    ggml_backend_dev_type, ggml_backend_free, ggml_backend_get_alignment,
    ggml_backend_get_default_buffer_type, ggml_backend_get_device, ggml_backend_get_max_size,
    ggml_backend_load, ggml_backend_load_all_from_path, ggml_backend_reg_by_name,
    ggml_backend_reg_dev_count, ggml_backend_reg_dev_get, ggml_backend_reg_get_proc_address,
    ggml_backend_reg_name, ggml_backend_reg_t, ggml_backend_sched_alloc_graph,
    ggml_backend_sched_free, ggml_backend_sched_get_buffer_size,
    ggml_backend_sched_get_tensor_backend, ggml_backend_sched_graph_compute,
    ggml_backend_sched_new, ggml_backend_sched_reserve, ggml_backend_sched_reset,
    ggml_backend_sched_set_eval_callback, ggml_backend_sched_set_tensor_backend,
    ggml_backend_sched_t, ggml_backend_supports_op, ggml_backend_synchronize, ggml_backend_t,
    ggml_backend_tensor_alloc, ggml_backend_tensor_copy, ggml_backend_tensor_get,
    ggml_backend_tensor_set, ggml_build_forward_expand, ggml_cast, ggml_cgraph, ggml_clamp,
    ggml_concat, ggml_cont, ggml_cont_4d, ggml_context, ggml_cos, ggml_custom_4d,
    ggml_custom_inplace, ggml_div, ggml_exp, ggml_flash_attn_ext, ggml_flash_attn_ext_add_sinks,
    ggml_flash_attn_ext_set_prec, ggml_free, ggml_gated_delta_net, ggml_gelu, ggml_gelu_erf,
    ggml_get_mem_size, ggml_get_rows, ggml_get_type_traits, ggml_graph_n_nodes, ggml_graph_node,
    ggml_graph_overhead_custom, ggml_init, ggml_init_params, ggml_log, ggml_log_level,
    ggml_log_set, ggml_mul, ggml_mul_mat, ggml_mul_mat_id, ggml_mul_mat_set_prec, ggml_nbytes,
    ggml_neg, ggml_new_graph_custom, ggml_new_tensor_4d, ggml_norm, ggml_numa_strategy,
    ggml_quantize_chunk, ggml_quantize_requires_imatrix, ggml_relu, ggml_repeat_4d, ggml_rms_norm,
    ggml_rope_ext, ggml_scale, ggml_set_abort_callback, ggml_set_output, ggml_set_rows,
    ggml_sigmoid, ggml_silu, ggml_sin, ggml_soft_max, ggml_soft_max_add_sinks, ggml_soft_max_ext,
    ggml_softplus, ggml_sqr, ggml_sqrt, ggml_ssm_conv, ggml_ssm_scan, ggml_sub, ggml_sum_rows,
    ggml_swiglu_split, ggml_tanh, ggml_tensor, ggml_tensor_overhead, ggml_threadpool,
    ggml_threadpool_params, ggml_threadpool_params_default, ggml_type, ggml_used_mem, ggml_view_4d,
};

/// What the CPU backend was compiled for. With dynamic backends it is not linked.
#[cfg(not(feature = "dynamic-backends"))]
pub use llama_cpp_sys_2::{
    ggml_cpu_has_avx, ggml_cpu_has_avx_vnni, ggml_cpu_has_avx2, ggml_cpu_has_avx512,
    ggml_cpu_has_avx512_bf16, ggml_cpu_has_avx512_vbmi, ggml_cpu_has_avx512_vnni,
    ggml_cpu_has_bmi2, ggml_cpu_has_dotprod, ggml_cpu_has_f16c, ggml_cpu_has_fma,
};

/// `ggml_backend_rpc_add_server`, which the bindings omit. The RPC backend exports it by name.
pub type RpcAddServer = unsafe extern "C" fn(endpoint: *const c_char) -> ggml_backend_reg_t;

/// `ggml_backend_rpc_start_server`, likewise. It returns only if it fails.
pub type RpcStartServer = unsafe extern "C" fn(
    endpoint: *const c_char,
    cache_folder: *const c_char,
    threads: usize,
    device_count: usize,
    devices: *mut ggml_backend_dev_t,
);

/// The major version of the RPC protocol, from ggml-rpc.h.
pub const RPC_PROTOCOL: u8 = 7;

/// For repacked weights.
pub use llama_cpp_sys_2::{
    GGML_OP_MUL_MAT, ggml_backend_buffer_type_t, ggml_backend_buft_alloc_buffer,
    ggml_backend_buft_name,
};
