#!/usr/bin/env python3
"""Record PyTorch's layers: their state dicts, inputs and outputs, and the spread of fresh weights.

usage: make_layers.py OUT.json
needs: torch
"""
import json
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from make_cases import encode, tensor


class Attention(nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True, **options)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention(query, key, value)[0]


class Experts(nn.Module):
    """Two of three gated blocks for each token, one token at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.ffn_gate_inp = nn.Linear(4, 3, bias=False)
        for name, sizes in dict(gate=(3, 6, 4), up=(3, 6, 4), down=(3, 4, 6)).items():
            self.add_module(f"ffn_{name}_exps", nn.ParameterDict(dict(weight=torch.empty(sizes))))

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (self.get_parameter(f"ffn_{name}_exps.weight") for name in ("gate", "up", "down"))
        rows = []
        for row in x:
            shares, chosen = self.ffn_gate_inp(row).softmax(-1).topk(2)
            outputs = torch.stack([down[i] @ (nn.functional.silu(gate[i] @ row) * (up[i] @ row)) for i in chosen])
            rows.append(shares / shares.sum() @ outputs)
        return torch.stack(rows)


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(-1)


def layers() -> dict[str, tuple[nn.Module, list[Tensor]]]:
    row, signal, image = [tensor([5, 4])], [tensor([2, 4, 7])], [tensor([2, 4, 5, 6])]
    volume, steps = [tensor([1, 2, 3, 4, 3])], [tensor([2, 4, 3]) / 2]
    activations = ["ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "LeakyReLU", "ELU", "Softplus", "Mish", "Hardsigmoid",
                   "Hardswish", "Identity"]
    return {name: (getattr(nn, name)(), row) for name in activations} | {
        "GELU tanh": (nn.GELU("tanh"), row),
        "Linear": (nn.Linear(4, 3), row),
        "Embedding": (nn.Embedding(5, 3, padding_idx=1), [torch.tensor([[1, 4], [0, 1]])]),
        "LayerNorm": (nn.LayerNorm([4, 7]), signal),
        "RMSNorm": (nn.RMSNorm(4), row),
        "GroupNorm": (nn.GroupNorm(2, 4), signal),
        "BatchNorm2d": (nn.BatchNorm2d(4), image),
        "Conv1d": (nn.Conv1d(4, 2, 3), signal),
        "Conv1d same": (nn.Conv1d(4, 4, 4, padding="same", groups=4, bias=False), signal),
        "Conv2d": (nn.Conv2d(4, 6, (2, 3), stride=(2, 1), padding=1, dilation=(1, 2), groups=2), image),
        "Conv2d patches": (nn.Conv2d(1, 3, (2, 8), stride=(2, 8)), [tensor([2, 1, 4, 17])]),
        "ConvTranspose1d": (nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2), signal),
        "MaxPool2d": (nn.MaxPool2d(3, stride=2, padding=1, ceil_mode=True), image),
        "AvgPool2d": (nn.AvgPool2d(2, padding=1, count_include_pad=False), image),
        "AdaptiveAvgPool2d": (nn.AdaptiveAvgPool2d((2, 4)), image),
        "LayerNorm plain": (nn.LayerNorm(4, elementwise_affine=False), row),
        "RMSNorm plain": (nn.RMSNorm(4, elementwise_affine=False), row),
        "GroupNorm plain": (nn.GroupNorm(2, 4, affine=False), signal),
        "BatchNorm1d": (nn.BatchNorm1d(4), row),
        "BatchNorm1d plain": (nn.BatchNorm1d(4, affine=False), signal),
        "BatchNorm3d": (nn.BatchNorm3d(2), volume),
        "InstanceNorm1d": (nn.InstanceNorm1d(5), row),
        "InstanceNorm2d": (nn.InstanceNorm2d(4, affine=True), [tensor([2, 4, 2, 3])]),
        "InstanceNorm3d": (nn.InstanceNorm3d(2), volume),
        "PReLU": (nn.PReLU(4), signal),
        "Flatten": (nn.Flatten(), signal),
        "Upsample": (nn.Upsample(scale_factor=1.5, mode="linear"), signal),
        "PixelShuffle": (nn.PixelShuffle(2), [tensor([4, 2, 3])]),
        "PixelUnshuffle": (nn.PixelUnshuffle(2), [tensor([2, 2, 4])]),
        "Conv1d reflect": (nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect"), signal),
        "Conv2d circular": (nn.Conv2d(4, 1, 3, stride=2, padding=(1, 2), padding_mode="circular"), image),
        "Conv3d replicate": (nn.Conv3d(2, 1, 2, padding=(0, 1, 2), padding_mode="replicate"), volume),
        "ConvTranspose2d": (nn.ConvTranspose2d(4, 1, 3, stride=2, padding=1, output_padding=1), [tensor([4, 2, 3])]),
        "ConvTranspose3d": (nn.ConvTranspose3d(2, 1, 2), volume),
        "MaxPool1d": (nn.MaxPool1d(2, dilation=2), signal),
        "MaxPool3d": (nn.MaxPool3d(2), volume),
        "AvgPool1d": (nn.AvgPool1d(3, padding=1), signal),
        "AvgPool3d": (nn.AvgPool3d(2, ceil_mode=True), volume),
        "AdaptiveAvgPool1d": (nn.AdaptiveAvgPool1d(3), signal),
        "AdaptiveAvgPool3d": (nn.AdaptiveAvgPool3d(2), volume),
        "AdaptiveMaxPool1d": (nn.AdaptiveMaxPool1d(3), signal),
        "AdaptiveMaxPool2d": (nn.AdaptiveMaxPool2d((2, 1)), image),
        "function": (nn.Sequential(Mean(), nn.Linear(4, 3)), signal),
        "weight_norm": (nn.Sequential(weight_norm(nn.Conv1d(4, 3, 2)), weight_norm(nn.Conv1d(3, 2, 3), dim=2),
                                      nn.utils.weight_norm(nn.Linear(4, 2), dim=None)), signal),
        "LSTM": (nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5), steps),
        "LSTM projected": (nn.LSTM(4, 3, bias=False, proj_size=2), row),
        "GRU": (nn.GRU(4, 2, num_layers=2, bidirectional=True), row),
        "Sequential": (nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), row),
        "FeedForward": (Gated(), row),
        "MixtureOfExperts": (Experts(), row),
        "self-attention": (Attention(), [tensor([2, 3, 8]) / 4] * 3),
        "cross-attention": (Attention(kdim=5, vdim=3), [tensor(sizes) / 4 for sizes in ([2, 3, 8], [2, 4, 5], [2, 4, 3])]),
    }


def main(path: str) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    records = {}
    for name, (layer, inputs) in layers().items():
        for key, value in layer.state_dict().items():
            if value.is_floating_point():
                value.copy_(torch.randint(1 if key == "running_var" else -16, 17, value.shape) / 16)
        records[name] = encode(dict(state=layer.state_dict(), inputs=inputs, output=layer.eval()(*inputs)))
    for name in ("BatchNorm1d", "BatchNorm1d plain"):
        layer, inputs = layers()[name]
        output = layer.train()(*inputs)
        records[f"{name} training"] = encode(dict(state=layer.state_dict(), inputs=inputs, output=output))
    fresh = {
        "Linear": nn.Linear(64, 512),
        "Conv1d": nn.Conv1d(16, 512, 5),
        "Conv2d": nn.Conv2d(16, 512, 3, groups=4),
        "ConvTranspose1d": nn.ConvTranspose1d(16, 512, 3, groups=2),
        "Embedding": nn.Embedding(512, 64),
        "ConvTranspose2d": nn.ConvTranspose2d(16, 512, 3),
        "LSTM": nn.LSTM(16, 128, num_layers=2, proj_size=8),
    }
    spreads = {name: {key: float(value.std()) for key, value in layer.state_dict().items()} for name, layer in fresh.items()}
    with open(path, "w") as out:
        print(json.dumps(dict(layers=records, spreads=spreads), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main(*sys.argv[1:])
