#!/usr/bin/env python3
"""Record transformers' greedy continuations for openai-community/gpt2, as gpt2-greedy.json.

usage: make_gpt2.py
needs: torch, transformers
"""
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    ", "In 1969, café owners in 東京 said that they'd"]
TOKENS = 24


def record(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    ids: list[int] = tokenizer(prompt)["input_ids"]
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[0, len(ids):].tolist()
    stop = "eos" if tokens[-1] == tokenizer.eos_token_id else "length"
    tokens = tokens[:-1] if stop == "eos" else tokens
    text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return dict(prompt=prompt, chat=False, max_tokens=TOKENS, prompt_tokens=ids, tokens=tokens, text=text, stop=stop)


if __name__ == "__main__":
    gpt2, vocabulary = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    cases = [record(gpt2, vocabulary, prompt) for prompt in PROMPTS]
    Path(__file__).with_name("gpt2-greedy.json").write_text(json.dumps(cases) + "\n")
