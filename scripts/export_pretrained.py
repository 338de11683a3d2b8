#!/usr/bin/env python3
"""Exports a text or image model of transformers, for `ggml-torch run` and `ggml-torch port`.

FOLDER gets model.pt2, with a dynamic batch and length, and a case of other sizes than the export
saw: in.safetensors, and PyTorch's answer in expected.safetensors.

usage: export_pretrained.py MODEL FOLDER
needs: torch, transformers
"""
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

TEXTS = ["A short one.", "This sentence is longer than the first.", "And the third is the longest of all, by a good many words."]

if len(sys.argv) != 3:
    sys.exit(__doc__)
name, folder = sys.argv[1], Path(sys.argv[2])
model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
model.config.use_cache = False
if model.main_input_name == "pixel_values":
    seen, other = ({"pixel_values": torch.randn(batch, 3, 224, 224)} for batch in (2, 1))
else:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    seen, other = (dict(tokenizer(texts, padding=True, return_tensors="pt")) for texts in (TEXTS[:2], TEXTS))

dynamic = {key: {dim: torch.export.Dim.AUTO for dim in range(x.dim()) if x.size(dim) != other[key].size(dim)}
           for key, x in seen.items()}
folder.mkdir(parents=True, exist_ok=True)
with torch.no_grad():
    torch.export.save(torch.export.export(model, (), seen, dynamic_shapes=dynamic), folder / "model.pt2")
    outputs = torch.utils._pytree.tree_leaves(model(**other))
save_file(other, folder / "in.safetensors")
save_file({str(at): x.contiguous().clone() for at, x in enumerate(outputs)}, folder / "expected.safetensors")
