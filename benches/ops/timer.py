#!/usr/bin/env python3
"""Time PyTorch for the benchmark beside this file: one JSON request a line, one number of seconds back.

usage: timer.py THREADS
"""
import functools
import json
import sys
import time

import torch


@functools.lru_cache(maxsize=2)
def inputs(shapes: tuple[tuple[int, ...], ...]) -> dict[str, torch.Tensor]:
    names = dict(zip("abc", (torch.randn(shape) for shape in shapes)))
    a, b = names["a"], names.get("b", names["a"])
    columns, rows = torch.randint(a.size(-1), a.shape), torch.randint(a.size(0), b.shape[:1])
    return dict(names, positive=a.abs(), mask=a > 0, columns=columns, rows=rows)


def best_seconds(expression: str, shapes: list[list[int]], budget: float) -> float:
    names = inputs(tuple(map(tuple, shapes)))
    call = eval(f"lambda: {expression}", dict(names, torch=torch, F=torch.nn.functional))
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        print(best_seconds(**json.loads(line)), flush=True)
