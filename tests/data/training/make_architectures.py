"""Writes PyTorch's losses for the models in ../checkpoints, and PEFT adapters for some of them.

needs: torch, transformers, peft
"""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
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
}


def load(name: str) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODELS / name, attn_implementation="eager").eval()


def losses(name: str) -> list[float]:
    model, found = load(name), []
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(round(loss.item(), 6))
    return found


@torch.no_grad()
def adapted_logits(name: str) -> list[float]:
    model = get_peft_model(load(name), LoraConfig(r=1, lora_alpha=2, **ADAPTERS[name])).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.add_(torch.randn_like(parameter) * 0.2)
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(HERE / "adapters" / name, save_embedding_layers=name == "llama3-tied")
    (HERE / "adapters" / name / "README.md").unlink()
    return [round(x, 6) for x in model(TOKENS).logits[1, -1].tolist()]


torch.manual_seed(0)
# Its query norms are stored scaled, so a step moves them by another amount.
names = sorted(path.name for path in MODELS.iterdir() if path.is_dir() and path.name != "gemma3-scaled")
expected = {
    "losses": {name: losses(name) for name in names},
    "adapted_logits": {name: adapted_logits(name) for name in ADAPTERS},
}
(HERE / "architectures.json").write_text(json.dumps(expected) + "\n")
