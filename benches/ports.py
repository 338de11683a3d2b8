"""Times the ported BERT and ViT beside transformers, in turn: python benches/ports.py [THREADS]"""

import json
import subprocess
import sys
import timeit
from pathlib import Path

import torch
from transformers import BertModel, ViTForImageClassification

ROUNDS, RUNS = 3, 4

threads = int(sys.argv[1]) if len(sys.argv) > 1 else torch.get_num_threads()
torch.set_num_threads(threads)
bert = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
ids, pixels = torch.arange(1000, 1000 + 16 * 128).view(16, 128), torch.randn(1, 3, 224, 224)
forwards = {"bert": lambda: bert(ids, torch.ones_like(ids)), "vit": lambda: vit(pixels)}

ours, theirs = dict.fromkeys(forwards, float("inf")), dict.fromkeys(forwards, float("inf"))
for _ in range(ROUNDS):
    command = ["cargo", "bench", "--quiet", "--bench", "ports", "--", str(threads)]
    times = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    for name, forward in forwards.items():
        with torch.inference_mode():
            best = 1e3 * min(timeit.repeat(forward, number=1, repeat=RUNS))
        ours[name], theirs[name] = min(ours[name], times[name]), min(theirs[name], best)

for name in forwards:
    ratio = theirs[name] / ours[name]
    print(f"{name}: {ours[name]:.0f} ms, PyTorch {theirs[name]:.0f} ms, {ratio:.2f} times as fast")
