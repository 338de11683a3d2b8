#!/usr/bin/env python3
"""Make the checkpoints of this folder, and record what transformers computes for them.

Each model folder holds config.json, model.safetensors and expected.json (`tokens`, and `logits`
for the last 4 of them). Some also hold a model.gguf in llama.cpp's layout, written by the `gguf`
package so that the reader is not tested only on the project's own files.

usage: make.py [OUT_FOLDER]
needs: torch, transformers, safetensors, gguf
"""
import json
import math
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
import transformers
from safetensors.torch import save_file

Json = dict[str, Any]

BASE: Json = dict(vocab_size=48, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
                  num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=64)
GPT2: Json = dict(vocab_size=48, n_embd=32, n_inner=32, n_layer=2, n_head=4, n_positions=32)
GEMMA: Json = BASE | dict(head_dim=8, query_pre_attn_scalar=8, sliding_window=4)
EXPERTS: Json = BASE | dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8)
YARN: Json = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
LONG: Json = dict(rope_type="longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[1.5, 3.0, 7.0])
PHI_LONG: Json = BASE | dict(partial_rotary_factor=0.75, rope_scaling=LONG, tie_word_embeddings=True)

# Settings are spelled as transformers 4 did. Names in OLD_CONFIG keep them so in config.json.
MODELS: dict[str, tuple[str, Json]] = {
    "llama-biases-yarn": ("llama", BASE | dict(attention_bias=True, mlp_bias=True, rope_scaling=YARN)),
    "llama3-tied": ("llama", BASE | dict(
        head_dim=16, tie_word_embeddings=True, rope_theta=5e5, rope_scaling=dict(
            rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
            original_max_position_embeddings=32))),
    "llama-linear": ("llama", BASE | dict(rope_scaling=dict(type="linear", factor=2.5))),
    "mistral-window": ("mistral", BASE | dict(sliding_window=4, hidden_act="gelu")),
    "mixtral": ("mixtral", BASE | dict(intermediate_size=8, num_local_experts=3)),
    "qwen2": ("qwen2", BASE | dict(sliding_window=4, rope_theta=1e6)),
    "qwen2-window-yarn": ("qwen2", BASE | dict(
        use_sliding_window=True, sliding_window=4, max_window_layers=1,
        rope_scaling=YARN | dict(beta_fast=2.0, beta_slow=0.1, attention_factor=1.3))),
    "qwen3": ("qwen3", BASE | dict(head_dim=16, tie_word_embeddings=True)),
    "qwen3-moe": ("qwen3_moe", EXPERTS | dict(norm_topk_prob=True)),
    "qwen3-moe-mixed": ("qwen3_moe", EXPERTS | dict(mlp_only_layers=[0], attention_bias=True)),
    "gemma3": ("gemma3_text", GEMMA | dict(
        num_hidden_layers=6, intermediate_size=8, rope_scaling=dict(rope_type="linear", factor=8.0))),
    "gemma3-scaled": ("gemma3_text", GEMMA | dict(
        query_pre_attn_scalar=3, final_logit_softcapping=2.0, sliding_window_pattern=2,
        rope_local_base_freq=500.0)),
    "phi3-window": ("phi3", BASE | dict(sliding_window=4)),
    "phi3-short": ("phi3", PHI_LONG | dict(original_max_position_embeddings=12)),
    "phi3-long": ("phi3", PHI_LONG | dict(original_max_position_embeddings=8)),
    "gpt2": ("gpt2", GPT2),
    "gpt2-layer-scale": ("gpt2", GPT2 | dict(scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False)),
}
OLD_CONFIG = {"llama3-tied", "llama-linear", "mistral-window", "mixtral", "qwen2", "qwen2-window-yarn",
              "gemma3-scaled", "phi3-short"}
WITH_GGUF = {"llama-biases-yarn": "llama", "llama3-tied": "llama", "mixtral": "llama", "qwen2": "qwen2",
             "qwen3": "qwen3", "qwen3-moe": "qwen3moe", "gemma3": "gemma3", "phi3-short": "phi3", "gpt2": "gpt2"}


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_rope(out: gguf.GGUFWriter, model: Any) -> dict[str, torch.Tensor]:
    """Writes the RoPE keys, and returns the tensors that hold per-frequency factors."""
    rope = model.config.rope_parameters
    rope = rope.get("full_attention", rope)
    out.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        return {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled}
    if rope["rope_type"] == "longrope":
        out.add_rope_dimension_count(2 * len(rope["long_factor"]))
        out.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        return {f"rope_factors_{side}.weight": torch.tensor(rope[f"{side}_factor"]) for side in ("long", "short")}
    return {}


def write_gguf(path: Path, arch: str, model: Any) -> None:
    c = model.config
    out = gguf.GGUFWriter(path, arch)
    out.add_tokenizer_model("none")
    out.add_vocab_size(c.vocab_size)
    out.add_block_count(c.num_hidden_layers)
    out.add_context_length(c.max_position_embeddings)
    out.add_embedding_length(c.hidden_size)
    out.add_head_count(c.num_attention_heads)
    tensors: dict[str, torch.Tensor] = {}
    if arch == "gpt2":
        out.add_feed_forward_length(c.n_inner)
        out.add_layer_norm_eps(c.layer_norm_epsilon)
    else:
        out.add_feed_forward_length(c.intermediate_size)
        out.add_head_count_kv(c.num_key_value_heads)
        out.add_layer_norm_rms_eps(c.rms_norm_eps)
        tensors |= write_rope(out, model)
    if getattr(c, "head_dim", None):
        out.add_key_length(c.head_dim)
        out.add_value_length(c.head_dim)
    if arch in ("gemma3", "phi3"):
        out.add_sliding_window(c.sliding_window or 0)
    if hasattr(c, "num_experts_per_tok"):
        out.add_expert_count(c.num_experts)
        out.add_expert_used_count(c.num_experts_per_tok)
    if arch == "qwen3moe":
        out.add_expert_feed_forward_length(c.moe_intermediate_size)

    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(known, c.num_hidden_layers)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            for part, stacked in zip(parts, weight.chunk(len(parts), dim=1)):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = stacked
            continue
        if arch == "gpt2" and name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            weight = weight.T
        if arch == "llama" and (".q_proj." in name or ".k_proj." in name):
            head_dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if arch == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    for name, weight in tensors.items():
        out.add_tensor(name, weight.detach().contiguous().numpy())
    finish(out)


@torch.no_grad()
def make_model(folder: Path, model_type: str, settings: Json) -> None:
    torch.manual_seed(0)
    written = json.dumps(dict(model_type=model_type, **settings, bos_token_id=None, eos_token_id=None,
                              pad_token_id=None), indent=2)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(written + "\n")
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Default initialisation (unit norms, zero biases, tiny weights) would hide most mistakes.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter) * 0.2)
        else:
            parameter.normal_(0, 0.2)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if folder.name in OLD_CONFIG:
        (folder / "config.json").write_text(written + "\n")
    if folder.name in WITH_GGUF:
        write_gguf(folder / "model.gguf", WITH_GGUF[folder.name], model)

    tokens = torch.randint(0, config.vocab_size, (1, 12))
    logits = [[round(x, 6) for x in row] for row in model(tokens).logits[0, -4:].tolist()]
    (folder / "expected.json").write_text(json.dumps(dict(tokens=tokens[0].tolist(), logits=logits)) + "\n")


def make_ggml_types(path: Path) -> None:
    """Random blocks of each type, each beside `NAME.expected` as the `gguf` package decodes it."""
    random = numpy.random.default_rng(0)
    out = gguf.GGUFWriter(path, "types")
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if kind not in gguf.quants._type_traits and kind.name != "F16":
            continue
        while True:
            raw = random.integers(0, 256, (2, max(1, 32 // block) * size), dtype=numpy.uint8)
            with numpy.errstate(all="ignore"):
                values = gguf.dequantize(raw, kind)
            if math.isfinite(float(numpy.abs(values).max())):
                break
        out.add_tensor(kind.name.lower(), raw, raw_dtype=kind)
        out.add_tensor(f"{kind.name.lower()}.expected", values)
    for name in ("int8", "int16", "int32", "int64", "float64"):
        out.add_tensor(f"plain.{name}", numpy.array([-3, 0, 100], dtype=name))
    finish(out)


def make_torch_types(path: Path) -> None:
    """[[0, 1, 100]] in each type, named after it, and an empty and a scalar tensor."""
    names = "float32 float16 bfloat16 float64 int8 uint8 int16 uint16 int32 uint32 int64 bool".split()
    tensors = {name: torch.tensor([[0, 1, 100]]).to(getattr(torch, name)) for name in names}
    save_file(tensors | {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.5)}, path)


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for folder_name, (kind_name, values) in MODELS.items():
        make_model(root / folder_name, kind_name, values)
    make_ggml_types(root / "types.gguf")
    make_torch_types(root / "types.safetensors")
