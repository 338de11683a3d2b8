"""Writes transformers' beam searches, and its logits from embeddings, for some of the small models.

It needs torch and transformers.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

HERE = Path(__file__).parent
Json = dict[str, Any]
# Beams, the length penalty, early stopping and the repetition penalty.
SEARCHES = list(itertools.product([2, 5], [-0.5, 0.0, 1.0, 2.0], [False, True, "never"], [1.0])) + [(3, 1.0, False, 1.5)]
MAX_TOKENS = 10


def load(name: str) -> PreTrainedModel:
    folder = HERE.parent / "checkpoints" / name
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def search(model: PreTrainedModel, beams: int, penalty: float, stopping: bool | str, repeat: float) -> Json:
    prompt, ends = torch.randint(1, 48, (1, 5)), (torch.randperm(47)[:6] + 1).tolist()
    done = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), num_beams=beams, num_return_sequences=beams, do_sample=False,
        length_penalty=penalty, early_stopping=stopping, repetition_penalty=repeat, max_new_tokens=MAX_TOKENS,
        eos_token_id=ends, pad_token_id=ends[0], use_cache=False, output_scores=True, return_dict_in_generate=True)
    texts = [list(itertools.takewhile(lambda token: token not in ends, row)) for row in done.sequences[:, 5:].tolist()]
    return dict(
        prompt=prompt[0].tolist(), ends=ends, penalty=penalty, stopping=str(stopping), repeat=repeat, texts=texts,
        scores=[round(score, 5) for score in done.sequences_scores.tolist()])


def from_embeddings(model: PreTrainedModel) -> list[float]:
    """The last logits of the tokens 3 and 4, three rows of a sine, and the token 5."""
    tokens = torch.tensor([[3, 4, 0, 0, 0, 5]])
    embeddings = model.get_input_embeddings()(tokens)
    embeddings[0, 2:5] = torch.arange(3.0 * embeddings.size(-1)).sin().view(3, -1)
    more = {}
    if getattr(model.config, "hidden_size_per_layer_input", None):
        more["per_layer_inputs"] = model.model.get_per_layer_inputs(tokens, None)
    return [round(x, 6) for x in model(inputs_embeds=embeddings, use_cache=False, **more).logits[0, -1].tolist()]


with torch.no_grad():
    torch.manual_seed(1)
    searched = {name: load(name) for name in ["llama3-tied", "mistral-window", "lfm2"]}
    beams = {name: [search(model, *settings) for settings in SEARCHES] for name, model in searched.items()}
    names = ["llama3-tied", "gemma2", "gemma3", "gemma4-edge", "granite", "gpt2", "phi3-short", "qwen3.5"]
    logits = {name: from_embeddings(load(name)) for name in names}
(HERE / "beams.json").write_text(json.dumps(beams, separators=(",", ":")) + "\n")
(HERE / "soft-tokens.json").write_text(json.dumps(logits, separators=(",", ":")) + "\n")
