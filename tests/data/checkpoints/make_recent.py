#!/usr/bin/env python3
"""Make the checkpoints of the recent families, in the forms that they are published in.

The folders are laid out as those of make.py. config.json holds only the settings below, so
that defaults and older spellings are read too. Those under quantized/ hold FP8 or MXFP4 weights, and
their logits are those of the decoded weights.

usage: make_recent.py [OUT_FOLDER [NAME ...]]
needs: torch, transformers, safetensors
"""
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

Json = dict[str, Any]
Weights = dict[str, torch.Tensor]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
BASE: Json = dict(vocab_size=48, hidden_size=32, intermediate_size=16, num_hidden_layers=2,
                  num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=64)
YARN: Json = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
DELTA: Json = BASE | dict(head_dim=16, linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2,
                          linear_num_value_heads=6, linear_conv_kernel_dim=4)
SHARED: Json = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=16)
ROUTED: Json = dict(n_routed_experts=6, num_experts_per_tok=3, moe_intermediate_size=8, first_k_dense_replace=1,
                    n_group=3, topk_group=2)
LATENT: Json = dict(num_key_value_heads=4, kv_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=12)
GEMMA4: Json = BASE | dict(head_dim=8, global_head_dim=16, sliding_window=4, vocab_size_per_layer_input=48)
GRANITE: Json = BASE | dict(embedding_multiplier=2.0, residual_multiplier=0.5, attention_multiplier=0.2,
                            logits_scaling=1.5)
GRANITE4: Json = GRANITE | dict(shared_intermediate_size=8, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8,
                                mamba_chunk_size=8, num_local_experts=0, num_experts_per_tok=0)
NEMOTRON: Json = dict(vocab_size=48, hidden_size=32, intermediate_size=16, num_attention_heads=4, head_dim=8,
                      num_key_value_heads=2, mamba_num_heads=8, mamba_head_dim=8, ssm_state_size=8, n_groups=2,
                      chunk_size=8, max_position_embeddings=64)
GPT_OSS: Json = BASE | dict(head_dim=8, num_local_experts=3, num_experts_per_tok=2, sliding_window=4, rope_theta=1e3)
DEEPSEEK: Json = BASE | ROUTED | LATENT

MODELS: dict[str, tuple[str, Json]] = {
    "qwen3.5": ("qwen3_5_text", DELTA | dict(
        layer_types=[LINEAR, FULL], linear_key_head_dim=32, linear_value_head_dim=32, linear_num_value_heads=4,
        rope_parameters=dict(rope_type="default", rope_theta=1e5, partial_rotary_factor=0.5, mrope_interleaved=True,
                             mrope_section=[2, 1, 1]))),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED | dict(full_attention_interval=2, linear_conv_kernel_dim=3)),
    "qwen3-next": ("qwen3_next", DELTA | SHARED | dict(full_attention_interval=2, rope_theta=1e5, rope_scaling=YARN)),
    "qwen3-next-mixed": ("qwen3_next", DELTA | SHARED | dict(
        layer_types=[FULL, LINEAR], mlp_only_layers=[0], norm_topk_prob=False, linear_value_head_dim=4)),
    "gemma4-edge": ("gemma4_text", GEMMA4 | dict(
        num_hidden_layers=5, layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL], num_kv_shared_layers=2,
        hidden_size_per_layer_input=4, intermediate_size=8, final_logit_softcapping=3.0)),
    "gemma4-dense": ("gemma4_text", GEMMA4 | dict(
        layer_types=[SLIDING, FULL], hidden_size_per_layer_input=0, attention_k_eq_v=True,
        num_global_key_value_heads=1)),
    "gemma4-moe": ("gemma4_text", GEMMA4 | dict(
        layer_types=[SLIDING, FULL], hidden_size_per_layer_input=0, enable_moe_block=True, num_experts=3,
        top_k_experts=2, moe_intermediate_size=8)),
    "gemma2": ("gemma2", BASE | dict(head_dim=8, query_pre_attn_scalar=8, sliding_window=4,
                                     attn_logit_softcapping=1.5, final_logit_softcapping=2.0)),
    "gpt-oss": ("gpt_oss", GPT_OSS | dict(intermediate_size=8, rope_scaling=YARN | dict(truncate=True))),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | dict(q_lora_rank=None, n_shared_experts=2, rope_scaling=dict(
        type="yarn", factor=4.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=0.7))),
    "deepseek-dense": ("deepseek_v3", DEEPSEEK | dict(q_lora_rank=8, num_hidden_layers=1)),
    "glm4-moe": ("glm4_moe", BASE | ROUTED | dict(head_dim=16, partial_rotary_factor=0.5, routed_scaling_factor=1.5)),
    "glm4-moe-lite": ("glm4_moe_lite", DEEPSEEK | dict(q_lora_rank=8, n_group=1, topk_group=1, norm_topk_prob=False)),
    "lfm2": ("lfm2", BASE | dict(full_attn_idxs=[1], block_ff_dim=20, block_multiple_of=8, conv_L_cache=4)),
    "lfm2-moe": ("lfm2_moe", BASE | dict(layer_types=[FULL, "conv"], num_dense_layers=1, num_experts=3,
                                         num_experts_per_tok=2, moe_intermediate_size=8)),
    "mamba2": ("mamba2", dict(vocab_size=48, hidden_size=32, num_hidden_layers=2, num_heads=4, head_dim=16,
                              state_size=128, n_groups=1, chunk_size=8)),
    "mamba2-limited": ("mamba2", dict(
        vocab_size=48, hidden_size=16, num_hidden_layers=1, num_heads=4, head_dim=8, state_size=4, n_groups=1,
        chunk_size=8, time_step_limit=[0.01, 0.05], use_bias=True, conv_kernel=2)),
    "granite": ("granite", GRANITE | dict(tie_word_embeddings=True)),
    "granite-moe": ("granitemoe", GRANITE | dict(intermediate_size=8, num_local_experts=3, num_experts_per_tok=2)),
    "granite-hybrid": ("granitemoehybrid", GRANITE4 | dict(
        layer_types=["mamba", "attention"], position_embedding_type="nope")),
    "granite-hybrid-rope": ("granitemoehybrid", GRANITE4 | dict(
        layer_types=["attention", "mamba"], position_embedding_type="rope", num_local_experts=3,
        num_experts_per_tok=2, intermediate_size=8)),
    "granite-attention": ("granitemoehybrid", GRANITE4 | dict(
        layer_types=["attention"], num_hidden_layers=1, position_embedding_type="rope")),
    "nemotron-h": ("nemotron_h", NEMOTRON | dict(hybrid_override_pattern="M-*-", num_hidden_layers=4)),
    "nemotron-h-latent": ("nemotron_h", NEMOTRON | dict(
        hybrid_override_pattern="ME*", num_hidden_layers=3, n_routed_experts=3, moe_intermediate_size=8,
        moe_shared_expert_intermediate_size=16, moe_latent_size=16, routed_scaling_factor=2.0)),
    "smollm3": ("smollm3", BASE | dict(num_hidden_layers=4, intermediate_size=8)),
    "ministral3": ("ministral3", BASE | dict(head_dim=8, rope_parameters=YARN | dict(
        rope_theta=1e4, original_max_position_embeddings=4, factor=16.0, mscale=1.0, mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3))),
    "olmo3": ("olmo3", BASE | dict(sliding_window=4, layer_types=[SLIDING, FULL], rope_theta=5e5,
                                   rope_scaling=YARN | dict(attention_factor=1.2))),
    "olmo2": ("olmo2", BASE),
    "examples/bamba": ("bamba", BASE | dict(
        attn_layer_indices=[1], mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_n_groups=1,
        mamba_chunk_size=8)),
    "quantized/fp8": ("deepseek_v3", DEEPSEEK | dict(q_lora_rank=24)),
    "quantized/mxfp4": ("gpt_oss", GPT_OSS | dict(intermediate_size=32, rope_scaling=YARN | dict(truncate=False))),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_fp8(weights: Weights, config: Json) -> Weights:
    """Rounds the projections in `weights`, in blocks that do not divide them, and gives what is stored."""
    config["quantization_config"] = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic",
                                         weight_block_size=[10, 12])
    stored = dict(weights)
    for name, weight in weights.items():
        if "_proj" in name and weight.dim() == 2:
            rows, columns = weight.shape
            scales = 2.0 ** torch.randint(-8, -4, (-(-rows // 10), -(-columns // 12)))
            each = scales.repeat_interleave(10, 0).repeat_interleave(12, 1)[:rows, :columns]
            stored[name], stored[f"{name}_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
            weights[name] = stored[name].float() * each
    return stored


def as_mxfp4(weights: Weights, config: Json) -> Weights:
    """Replaces the experts in `weights` with random blocks, and gives what is stored."""
    config["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16))
        scales = torch.randint(121, 124, blocks.shape[:-1])
        values = torch.stack([E2M1[blocks % 16], E2M1[blocks // 16]], -1).flatten(-2)
        weights[name] = (values * 2.0 ** (scales[..., None] - 127)).flatten(-2).mT.contiguous()
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = blocks.byte(), scales.byte()
    return stored


def with_prediction_layer(weights: Weights, config: Json) -> Weights:
    """Adds some of a layer for multi-token prediction, which follows the last one."""
    config["num_nextn_predict_layers"] = 1
    names = ["eh_proj", "enorm", "self_attn.o_proj", "mlp.experts.0.up_proj", "shared_head.head"]
    return weights | {f"model.layers.2.{name}.weight": torch.ones(2, 2) for name in names}


PUBLISHED: dict[str, Callable[[Weights, Json], Weights]] = {
    "quantized/fp8": as_fp8,
    "quantized/mxfp4": as_mxfp4,
    "deepseek-v3": with_prediction_layer,
    "glm4-moe": with_prediction_layer,
    "qwen3-next": lambda weights, _: weights | {"mtp.fc.weight": torch.ones(2, 2)},
}


@torch.no_grad()
def make_model(folder: Path, name: str) -> None:
    torch.manual_seed(1)
    model_type, settings = MODELS[name]
    written: Json = dict(model_type=model_type, **settings, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    config_file, weights_file = folder / "config.json", folder / "model.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    config_file.write_text(json.dumps(written))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    # Default initialisation would hide most mistakes, and a short memory would hide a lost state.
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-3, 0)
        elif tensor.dim() <= 1:
            tensor.add_(torch.randn_like(tensor) * 0.2)
        else:
            tensor.normal_(0, 0.2)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    config_file.write_text(json.dumps(written))

    weights = {key: tensor.clone() for key, tensor in load_file(weights_file).items()}
    stored = PUBLISHED.get(name, lambda same, _: same)(weights, written)
    save_file(weights, weights_file, dict(format="pt"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager").eval()
    tokens = torch.randint(0, 48, (1, 12))
    logits = [[round(x, 6) for x in row] for row in model(tokens, use_cache=False).logits[0, -4:].tolist()]
    (folder / "expected.json").write_text(json.dumps(dict(tokens=tokens[0].tolist(), logits=logits)) + "\n")
    weights_file.unlink()
    save_file(stored, weights_file, dict(format="pt"))
    config_file.write_text(json.dumps(written, indent=2) + "\n")


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for folder_name in sys.argv[2:] or MODELS:
        make_model(root / folder_name, folder_name)
