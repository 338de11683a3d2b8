#!/usr/bin/env python3
"""Time PyTorch for the benchmark beside this file: one JSON request a line, one number of seconds back.

usage: timer.py THREADS
"""
import json
import sys
import time

import torch


def best_seconds(expression: str, shapes: list[list[int]], budget: float) -> float:
    names = dict(zip("abc", (torch.randn(shape) for shape in shapes)))
    a, b = names["a"], names.get("b", names["a"])
    helpers = dict(
        positive=a.abs(),
        mask=a > 0,
        columns=torch.randint(a.size(-1), a.shape),
        rows=torch.randint(a.size(0), b.shape[:1]),
    )
    call = eval(f"lambda: {expression}", dict(torch=torch, F=torch.nn.functional, **names, **helpers))
    times: list[float] = []
    while len(times) < 4 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        print(best_seconds(**json.loads(line)), flush=True)
