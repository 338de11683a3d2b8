"""PyTorch's side of training.rs: prints the milliseconds of the fastest training step."""

import sys
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F

THREADS, STEPS, BATCH, CONTEXT, VOCAB, WIDTH, HIDDEN, HEADS, LAYERS = map(int, sys.argv[1:])
PAIRS = WIDTH // HEADS // 2
ANGLES = torch.outer(torch.arange(CONTEXT), 10_000.0 ** (-torch.arange(PAIRS) / PAIRS))
TURNS = torch.polar(torch.ones_like(ANGLES), ANGLES).unsqueeze(1)


def heads(x: Tensor, turned: bool) -> Tensor:
    if turned:
        x = torch.view_as_real(torch.view_as_complex(x.view(BATCH, CONTEXT, HEADS, PAIRS, 2)) * TURNS)
    return x.view(BATCH, CONTEXT, HEADS, -1).transpose(1, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.ffn_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attn_norm(x)
        q, k, v = heads(self.q(h), True), heads(self.k(h), True), heads(self.v(h), False)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(x.shape))
        h = self.ffn_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def step(network: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    start = time.perf_counter()
    windows = torch.randint(256, (BATCH, CONTEXT + 1))
    loss = F.cross_entropy(network(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    loss.item()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    torch.set_num_threads(THREADS)
    blocks = (Block() for _ in range(LAYERS))
    head = nn.Linear(WIDTH, VOCAB, bias=False)
    network = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.RMSNorm(WIDTH), head)
    optimizer = torch.optim.AdamW(network.parameters())
    print(min(step(network, optimizer) for _ in range(STEPS)))


main()
