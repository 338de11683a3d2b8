#!/usr/bin/env python3
"""Writes the exported programs of the tests, and what PyTorch computes for inputs of other sizes.

NAME.safetensors has the inputs as "in.NAME", the outputs as "out.0" and so on, and the gradients of
the first output's sum as "grad.KEY".

usage: make_programs.py [FOLDER]
needs: torch, safetensors
"""
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x)), inplace=True)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList([Stage(3, 4, 1), Stage(4, 8, 2)]).to(memory_format=torch.channels_last)
        self.pool = nn.Sequential(nn.AvgPool2d(2), nn.Identity(), nn.Flatten(), nn.Dropout(0.25))
        self.head = nn.Linear(32, 5)

    def forward(self, pixels: Tensor) -> Tensor:
        for stage in self.stages:
            pixels = stage(pixels)
        return self.head(self.pool(pixels))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale, self.qkv = nn.Parameter(torch.rand(32) + 0.5), nn.Linear(32, 24)
        self.out = nn.Linear(8, 32)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, length, _ = x.shape
        normed = self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in self.qkv(normed).chunk(3, -1))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(batch, length, 8))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 32), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(32, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("waves", torch.arange(16 * 32).view(16, 32).sin(), persistent=False)

    def forward(self, ids: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        length = ids.size(1)
        with torch.no_grad():
            mask = torch.ones(length, length, dtype=torch.bool).tril() & keep[:, None, None]
        x = self.embed(ids) + self.waves[:length]
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x), x[:, length // 2 - 1:].argmax(-1)


class Tensor_(nn.Module):
    """Python's habits: writes through views, nested arguments, and names that Rust cannot have."""

    def __init__(self) -> None:
        super().__init__()
        self.match = nn.ModuleDict({'a "b"\n}': nn.Linear(4, 4), "größe": nn.Tanh(), "fn": nn.Linear(4, 4)})
        self.Self = nn.Parameter(torch.randn(4, 4).t())

    def forward(self, Input: Tensor, more: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = Input
        for layer in self.match.values():
            x = layer(x)
        x = x @ self.Self + self.match["fn"].bias
        before, row = x.clone(), x[1]
        x[:, ::2] *= 2
        x.t()[3].add_(more["shift"][::2])
        x.view(-1)[0] = float("-inf")
        x[x > 0.7] = 0.7
        return before, x.exp(), row, row


class Unsupported(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Softshrink(), nn.FractionalMaxPool2d(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x.erfinv()
        return self.second(self.first(x)).lgamma()


def save(name: str, model: nn.Module, args: tuple[Any, ...], dynamic: Any, inputs: dict[str, Tensor] | None) -> None:
    program = torch.export.export(model.eval(), args, dynamic_shapes=dynamic)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            # They hold this machine's paths.
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    torch.export.save(program, folder / f"{name}.pt2")
    if inputs is None:
        return
    spec = torch.utils._pytree.tree_structure(args)
    outputs = torch.utils._pytree.tree_leaves(model(*torch.utils._pytree.tree_unflatten(list(inputs.values()), spec)))
    outputs[0].sum().backward()
    recorded = {f"in.{key}": x for key, x in inputs.items()} | {f"out.{at}": x for at, x in enumerate(outputs)}
    recorded |= {f"grad.{key}": x.grad for key, x in model.named_parameters() if x.grad is not None}
    save_file({key: x.detach().contiguous().clone() for key, x in recorded.items()}, folder / f"{name}.safetensors")


torch.manual_seed(0)
batch, length = Dim("batch"), Dim("length", min=4, max=16)
save("classifier", Classifier(), (torch.randn(2, 3, 8, 8),), [{0: batch}], {"pixels": torch.randn(3, 3, 8, 8)})
save("decoder", Decoder(), (torch.randint(11, (2, 6)), torch.ones(2, 6, dtype=torch.bool)), [{0: batch, 1: Dim.AUTO}] * 2,
     {"ids": torch.randint(11, (1, 9)), "keep": torch.arange(9)[None] != 4})
save("habits", Tensor_(), (torch.randn(5, 4), {"shift": torch.randn(10)}), [{0: length}, {"shift": {0: 2 * length}}],
     {"Input": torch.randn(7, 4), "more.shift": torch.randn(14)})
save("unsupported", Unsupported(), (torch.randn(1, 1, 5, 5),), None, None)
