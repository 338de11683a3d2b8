"""Times models that are ported by hand, their exported programs, and transformers, in turn.

usage: python benches/ports.py [THREADS] [MODEL..] [--profile]
"""

import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

MODELS = ["bert", "vit", "whisper", "dinov2", "resnet"]
ROUNDS, RUNS = 3, 6
BENCH = ["cargo", "bench", "--quiet", "--features", "export", "--bench", "ports", "--"]


def model_and_inputs(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """The last three have random weights, in the shapes of whisper-tiny, dinov2-small and ResNet-50."""
    image = {"pixel_values": torch.randn(1, 3, 224, 224)}
    if name == "bert":
        ids = torch.arange(1000, 1000 + 16 * 128).view(16, 128)
        bert = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
        return bert, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "vit":
        return transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), image
    if name == "whisper":
        return WhisperEncoder(transformers.WhisperConfig()), {"input_features": torch.randn(1, 80, 3000)}
    if name == "dinov2":
        small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224)
        return transformers.Dinov2Model(small), image
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)), image


def compare(name: str, threads: int, folder: Path) -> str:
    model, inputs = model_and_inputs(name)
    torch.export.save(torch.export.export(model.eval(), (), inputs), folder / "model.pt2")
    save_file(inputs, folder / "in.safetensors")
    command = [*BENCH, str(threads), name, str(folder), *(flag for flag in sys.argv if flag == "--profile")]
    rounds = []
    for _ in range(ROUNDS):
        ours = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
        with torch.inference_mode():
            rounds.append([*ours, 1e3 * min(timeit.repeat(lambda: model(**inputs), number=1, repeat=RUNS))])
    port, program, theirs = map(min, zip(*rounds))
    return (f"{name}: {port:.0f} ms by hand, {program:.0f} ms exported ({program / port:.2f} of that), "
            f"PyTorch {theirs:.0f} ms ({theirs / port:.2f} of that)")


def main() -> None:
    threads = next((int(argument) for argument in sys.argv[1:] if argument.isdigit()), torch.get_num_threads())
    torch.set_num_threads(threads)
    for name in [name for name in MODELS if name in sys.argv] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(compare(name, threads, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
