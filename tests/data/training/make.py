"""Writes PyTorch's losses and a PEFT adapter for the tiny Llama in ../generation.

usage: make.py FOLDER, where FOLDER holds that model in transformers' layout
needs: torch, transformers, peft
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

HERE = Path(__file__).parent
STEPS = 20


def load() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)


def batch(step: int) -> torch.Tensor:
    places = torch.arange(4 * 17).view(4, 17)
    return (places * places + 7 * (step % 5)) % 288


def losses(make: Callable[[nn.Module], Optimizer], tuned: bool = False) -> list[float]:
    model, found = load(), []
    optimizer = make(model)
    schedule = get_cosine_schedule_with_warmup(optimizer, 3, STEPS) if tuned else None
    for step in range(STEPS):
        loss = model(batch(step), labels=batch(step)).loss
        optimizer.zero_grad()
        loss.backward()
        if schedule:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if schedule:
            schedule.step()
        found.append(round(loss.item(), 6))
    return found


def tuned_adamw(model: nn.Module) -> Optimizer:
    matrices = {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 2.0}
    vectors = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}
    return AdamW([matrices, vectors], lr=5e-3, betas=(0.8, 0.95), eps=1e-4)


def adapter() -> list[float]:
    """Saves a random adapter, and gives the last logits of the first row of the first batch."""
    config = LoraConfig(
        r=2,
        lora_alpha=3,
        lora_dropout=0.5,
        target_modules=["q_proj", "k_proj", "down_proj"],
        rank_pattern={"k_proj": 3},
        alpha_pattern={"layers.1.mlp.down_proj": 1},
        modules_to_save=["model.norm"],
        use_rslora=True,
        init_lora_weights=False,
    )
    model = get_peft_model(load(), config).eval()
    with torch.no_grad():
        model.base_model.model.model.norm.modules_to_save.default.weight.mul_(1.5)
        model.peft_config["default"].base_model_name_or_path = "tiny-llama"
        model.save_pretrained(HERE / "peft", save_embedding_layers=False)
        (HERE / "peft" / "README.md").unlink()
        return [round(x, 6) for x in model(batch(0)[:1]).logits[0, -1].tolist()]


torch.manual_seed(0)
expected = {
    "adamw": losses(lambda model: AdamW(model.parameters())),
    "tuned_adamw": losses(tuned_adamw, tuned=True),
    "sgd": losses(lambda model: SGD(model.parameters(), 0.02)),
    "momentum": losses(lambda model: SGD(model.parameters(), 0.01, 0.9, 0.2, weight_decay=0.1)),
    "nesterov": losses(lambda model: SGD(model.parameters(), 0.01, 0.8, nesterov=True)),
    "adapted_logits": adapter(),
}
(HERE / "expected.json").write_text(json.dumps(expected) + "\n")
