"""PyTorch's side of training.rs: prints the milliseconds of the fastest training step.

usage: training.py MODEL THREADS STEPS SIZE..
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A network, and what gives its loss on a new batch.
Task = tuple[nn.Module, Callable[[], Tensor]]


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, turns: Tensor) -> None:
        super().__init__()
        self.attn_norm, self.ffn_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.turns = turns

    def heads(self, x: Tensor, turned: bool) -> Tensor:
        x = x.unflatten(-1, (-1, self.turns.size(-1), 2))
        if turned:
            x = torch.view_as_real(torch.view_as_complex(x) * self.turns)
        return x.flatten(-2).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attn_norm(x)
        q, k, v = self.heads(self.q(h), True), self.heads(self.k(h), True), self.heads(self.v(h), False)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(x.shape))
        h = self.ffn_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class ByteLstm(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(x))[0])


class UNetBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for channels in inputs, outputs:
            self.extend([nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()])


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([UNetBlock(3, width), UNetBlock(width, 2 * width)])
        self.middle = UNetBlock(2 * width, 4 * width)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in (2 * width, width))
        self.up = nn.ModuleList(UNetBlock(2 * w, w) for w in (2 * width, width))
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, block in zip(self.grow, self.up):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def next_byte(network: nn.Module, batch: int, length: int) -> Task:
    def loss() -> Tensor:
        windows = torch.randint(256, (batch, length + 1))
        return F.cross_entropy(network(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
    return network, loss


def transformer(batch: int, length: int, vocab: int, width: int, hidden: int, heads: int, layers: int) -> Task:
    pairs = width // heads // 2
    angles = torch.outer(torch.arange(length), 10_000.0 ** (-torch.arange(pairs) / pairs))
    turns = torch.polar(torch.ones_like(angles), angles).unsqueeze(1)
    blocks = (Block(width, hidden, turns) for _ in range(layers))
    head = nn.Linear(width, vocab, bias=False)
    return next_byte(nn.Sequential(nn.Embedding(vocab, width), *blocks, nn.RMSNorm(width), head), batch, length)


def lstm(batch: int, length: int, width: int, layers: int) -> Task:
    return next_byte(ByteLstm(width, layers), batch, length)


def unet(batch: int, side: int, width: int) -> Task:
    network = UNet(width)

    def loss() -> Tensor:
        images = torch.rand(batch, 3, side, side)
        return F.mse_loss(network(images), images)
    return network, loss


MODELS: dict[str, Callable[..., Task]] = {"transformer": transformer, "lstm": lstm, "unet": unet}


def step(task: Task, optimizer: torch.optim.Optimizer) -> float:
    network, draw_loss = task
    start = time.perf_counter()
    loss = draw_loss()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    loss.item()
    return (time.perf_counter() - start) * 1e3


def main(model: str, threads: str, steps: str, *sizes: str) -> None:
    torch.set_num_threads(int(threads))
    task = MODELS[model](*map(int, sizes))
    optimizer = torch.optim.AdamW(task[0].parameters())
    print(min(step(task, optimizer) for _ in range(int(steps))))


main(*sys.argv[1:])
