#!/usr/bin/env python3
"""Write whole models of a few kilobytes to seeds/, so that most mutations land in a header.

usage: make_seeds.py
needs: gguf
"""
from pathlib import Path

import gguf
import numpy

Shapes = dict[str, tuple[int, ...]]

TOKENS = ["<s>", "a", "b", "ab"]
COMMON: Shapes = {"attn_norm": (4,), "ffn_norm": (4,)} | {f"attn_{x}": (4, 4) for x in ("q", "k", "v", "output")}
DENSE: Shapes = {f"ffn_{x}": (4, 4) for x in ("gate", "up", "down")}
SPARSE: Shapes = {f"{name}_exps": (2, 4, 4) for name in DENSE} | {"ffn_gate_inp": (2, 4)}


def write(name: str, tokenizer: str, block: Shapes) -> None:
    out = gguf.GGUFWriter(Path(__file__).parent / "seeds" / name, "llama")
    out.add_block_count(1)
    out.add_context_length(16)
    out.add_embedding_length(4)
    out.add_feed_forward_length(4)
    out.add_head_count(2)
    out.add_head_count_kv([2])
    out.add_layer_norm_rms_eps(1e-5)
    out.add_sliding_window(4)
    out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    out.add_rope_scaling_factor(2.0)
    out.add_expert_count(2 if "ffn_gate_inp" in block else 0)
    out.add_expert_used_count(1)
    out.add_tokenizer_model(tokenizer)
    out.add_tokenizer_pre("qwen2")
    out.add_token_list(TOKENS)
    out.add_token_types([3, 1, 1, 1])
    out.add_token_scores([0.0, -1.0, -2.0, -3.0])
    out.add_token_merges(["a b"])
    out.add_eos_token_id(0)
    shapes: Shapes = {"token_embd": (4, 4), "output_norm": (4,), "rope_freqs": (1,)}
    for key, shape in (shapes | {f"blk.0.{key}": shape for key, shape in block.items()}).items():
        out.add_tensor(f"{key}.weight", numpy.ones(shape, numpy.float16))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    write("dense.gguf", "llama", COMMON | DENSE)
    write("experts.gguf", "gpt2", COMMON | SPARSE)
