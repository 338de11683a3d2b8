#!/usr/bin/env python3
"""Record PyTorch's training of a small network with BatchNorm2d, which it calls twice in each pass.

usage: make_batch_norm.py OUT.safetensors
needs: torch, safetensors
"""
import sys

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3, bias=False)
        self.norm = nn.BatchNorm2d(3, momentum=0.3)
        self.head = nn.Linear(18, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.norm(self.conv(x)).relu()).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    net, x, y = Net(), torch.randn(5, 4, 1, 4, 5) * 2 + 5, torch.randint(2, (5, 4))
    saved = {"x": x, "y": y} | {f"start.{k}": v.clone() for k, v in net.state_dict().items()}
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.05), []
    for images, classes in zip(x[:3], y[:3]):
        loss = nn.functional.cross_entropy(net(images), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    with torch.no_grad():
        net(x[3])
        net(x[4])
        saved |= {f"end.{k}": v.clone() for k, v in net.state_dict().items()}
        saved |= {"losses": torch.stack(losses), "inference": net.eval()(x[0])}
    save_file(saved, sys.argv[1])


if __name__ == "__main__":
    main()
