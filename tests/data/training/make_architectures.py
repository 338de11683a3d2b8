"""Writes PyTorch's losses for the models in ../checkpoints, and PEFT adapters for some of them.

needs: torch, transformers, peft
"""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
MODELS = HERE.parent / "checkpoints"
TOKENS = torch.arange(2 * 7).view(2, 7) ** 2 % 48
ADAPTERS: dict[str, dict[str, Any]] = {
    "gpt2": dict(target_modules="all-linear", fan_in_fan_out=True),
    "phi3-short": dict(target_modules="all-linear"),
    "llama-biases-yarn": dict(target_modules=["q_proj", "k_proj"], bias="all"),
    "llama3-tied": dict(target_modules=["k_proj", "lm_head"]),
    "gemma3-scaled": dict(target_modules=["q_proj"], modules_to_save=["post_attention_layernorm"]),
    "llama-linear": dict(target_modules=["embed_tokens", "v_proj"]),
    "qwen2": dict(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]),
    "qwen3.5": dict(target_modules="all-linear"),
    "qwen3-next": dict(target_modules=["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
    "deepseek-v3": dict(target_modules=["q_proj", "kv_a_proj_with_mqa", "kv_b_proj"]),
    "gemma4-edge": dict(target_modules="all-linear"),
    "gemma2": dict(target_modules="all-linear"),
    "gpt-oss": dict(target_modules=["q_proj", "k_proj", "o_proj"]),
    "lfm2": dict(target_modules="all-linear"),
    "granite-hybrid": dict(target_modules=["in_proj", "k_proj", "input_linear", "output_linear"]),
    "nemotron-h": dict(target_modules=["in_proj", "q_proj", "up_proj"]),
    "examples/bamba": dict(target_modules=["in_proj", "q_proj", "down_proj"]),
}
ADDED_TOKENS = {"qwen2": 3}
TUNED = ["qwen3.5", "lfm2", "nemotron-h"]
# GGUF stores a function of some of their parameters, so a step moves those by another amount.
STORED_OTHERWISE = ("gemma3-scaled", "qwen3.5", "qwen3-next", "mamba2", "granite-hybrid", "nemotron-h")


def load(name: str) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        MODELS / name, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager").eval()


def losses(model: nn.Module) -> list[float]:
    found = []
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(round(loss.item(), 6))
    return found


@torch.no_grad()
def adapted_logits(name: str) -> list[float]:
    model = load(name)
    if name in ADDED_TOKENS:
        model.resize_token_embeddings(48 + ADDED_TOKENS[name], mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=1, lora_alpha=2, **ADAPTERS[name])).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.add_(torch.randn_like(parameter) * 0.2)
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(HERE / "adapters" / name, save_embedding_layers=name == "llama3-tied")
    (HERE / "adapters" / name / "README.md").unlink()
    return [round(x, 6) for x in model(TOKENS, use_cache=False).logits[1, -1].tolist()]


def tuned(name: str) -> nn.Module:
    return PeftModel.from_pretrained(load(name), HERE / "adapters" / name, is_trainable=True).eval()


torch.manual_seed(0)
names = sorted(path.parent.name for path in MODELS.glob("*/config.json"))
expected = {
    "losses": {name: losses(load(name)) for name in names if not name.startswith(STORED_OTHERWISE)},
    "adapted_logits": {name: adapted_logits(name) for name in ADAPTERS},
    "adapter_losses": {name: losses(tuned(name)) for name in TUNED},
}
(HERE / "architectures.json").write_text(json.dumps(expected) + "\n")
