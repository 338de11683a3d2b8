#!/usr/bin/env python3
"""Draw random calls of the ops on signals, images and sequences, and record PyTorch's answers and gradients.

The format is that of scripts/export_torch_cases.py. With a large COUNT it is a differential fuzzer.

usage: make_spatial.py OUT.jsonl [COUNT [SEED]]
needs: torch
"""
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from make_cases import (NUMBERS, Arguments, between, choice, convolution, encode, flag, function, on_shape, tensor,
                        write_cases)

Draw = Callable[[], Arguments]


def each(rank: int, least: int, most: int) -> list[int]:
    return [between(least, most) for _ in range(rank)]


def planes(rank: int, most: int, batch: bool = True) -> list[int]:
    """The shape of a few signals, images or volumes."""
    return choice([[1, 1], [1, 2], [2, 1]] + [[2]] * (not batch)) + each(rank, 1, most)


def interpolation(mode: str, *ranks: int) -> Draw:
    def draw() -> Arguments:
        rank = choice(ranks)
        most = [12, 7, 3][rank - 1]
        x = tensor(planes(rank, most))
        kwargs: dict[str, Any] = dict(mode=mode, size=each(rank, 1, most))
        if flag():
            factors = [choice([by for by in (0.3, 0.5, 0.7, 1.0, 1.4, 2.0) if size * by >= 1]) for size in x.shape[2:]]
            kwargs = dict(mode=mode, scale_factor=factors, recompute_scale_factor=choice([False, False, True]))
        if "linear" in mode or "cubic" in mode:
            # With antialiasing, PyTorch's result is wrong if it has one column: it differs from the transposed one.
            width = kwargs["size"][-1] if "size" in kwargs else x.size(-1) * kwargs["scale_factor"][-1]
            kwargs |= dict(align_corners=flag(), antialias=rank == 2 and width >= 2 and flag())
        return [x], kwargs
    return draw


def sampling(mode: str, *ranks: int) -> Draw:
    def draw() -> Arguments:
        rank = choice(ranks)
        x = tensor(planes(rank, 4))
        grid = tensor([x.size(0), *each(rank, 1, 2), rank]) * choice([0.25, 0.5, 0.37])
        return [x, grid], dict(mode=mode, padding_mode=choice(["zeros", "border", "reflection"]), align_corners=flag())
    return draw


def affine_grid() -> Arguments:
    rank = between(2, 3)
    size = planes(rank, 3)
    return [tensor([size[0], rank, rank + 1]), size, flag()], {}


def windows() -> dict[str, Any]:
    return dict(kernel_size=each(2, 1, 2), dilation=each(2, 1, 2), padding=each(2, 0, 1), stride=each(2, 1, 3))


def fold() -> Arguments:
    while True:
        shape, options = planes(2, 4, batch=False), windows()
        try:
            return [tensor(list(function("F.unfold")(torch.zeros(shape), **options).shape)), shape[-2:]], options
        except RuntimeError:
            continue


def small_convolution(rank: int, transposed: bool) -> Draw:
    def draw() -> Arguments:
        (x, weight, bias), kwargs = convolution(rank, transposed)()
        corner = (..., *[slice(2 if transposed else 3)] * rank)
        if transposed:  # More could leave no output, which is refused here and empty in PyTorch.
            kwargs["padding"] = [between(0, stride - 1) for stride in kwargs["stride"]]
        return [x[corner].clone(), weight[(..., *[slice(2)] * rank)].clone(), bias], kwargs
    return draw


def pooling(rank: int, **options: list[Any]) -> Draw:
    def draw() -> Arguments:
        kernel = each(rank, 1, 3)
        kwargs = dict(kernel_size=kernel, stride=each(rank, 1, 3), padding=[between(0, size // 2) for size in kernel])
        x = tensor([1] * flag() + [2 if rank == 1 else 1] + [size + between(0, 4 // rank) for size in kernel])
        return [x], kwargs | dict(ceil_mode=flag()) | {name: choice(values) for name, values in options.items()}
    return draw


def adaptive(rank: int, **options: list[Any]) -> Draw:
    return lambda: ([tensor(planes(rank, 6 - rank, batch=False)), each(rank, 1, 5 - rank)],
                    {name: choice(values) for name, values in options.items()})


def padding(mode: str) -> Draw:
    def draw() -> Arguments:
        rank = between(1, 3)
        return [tensor([1] * flag() + [1] + each(rank, 3, 6 - rank)), each(2 * rank, -1, 2), mode], {}
    return draw


def weight_norm() -> Arguments:
    sizes = each(between(2, 3), 2, 3)
    dim = between(-1, len(sizes) - 1)
    return [tensor(sizes) + 0.1, tensor([size if at == dim else 1 for at, size in enumerate(sizes)]), dim], {}


def recurrent(name: str) -> Draw:
    def draw() -> Arguments:
        steps, batch, hidden, layers = between(1, 5), between(1, 2), between(2, 3), between(1, 2)
        bias, both, batch_first, projected = flag(), flag(), flag(), name == "lstm" and random.random() < 0.3
        extra = dict(proj_size=hidden - 1) if projected else {}
        layer = getattr(nn, name.upper())(2, hidden, layers, bias, bidirectional=both, **extra)
        h, c = (tensor([layers * (1 + both), batch, width]) / 4 for width in (hidden - projected, hidden))
        x = tensor([batch, steps, 2] if batch_first else [steps, batch, 2]) / 2
        weights = [tensor(list(weight.shape)) / 4 for weight in layer.parameters()]
        return [x, [h, c] if name == "lstm" else h, weights, bias, layers, 0.0, True, both, batch_first], {}
    return draw


OPS: dict[str, Draw] = {
    **{f"F.interpolate.{mode}": interpolation(mode, 1, 2, 3) for mode in ("nearest", "nearest-exact", "area")},
    **{f"F.interpolate.{mode}": interpolation(mode, rank)
       for mode, rank in dict(linear=1, bilinear=2, bicubic=2, trilinear=3).items()},
    **{f"F.grid_sample.{mode}": sampling(mode, 2, 3) for mode in ("nearest", "bilinear")},
    "F.grid_sample.bicubic": sampling("bicubic", 2),
    "F.affine_grid": affine_grid,
    "F.pixel_shuffle": lambda: ([tensor([2] * flag() + [choice([4, 8, 9]), 1, 2], NUMBERS), between(1, 3)], {}),
    "F.pixel_unshuffle": lambda: ([tensor([2] * flag() + [1, choice([2, 3]), 6], NUMBERS), between(1, 3)], {}),
    "F.pad.replicate": padding("replicate"), "F.pad.circular": padding("circular"),
    "unfold": on_shape(0, lambda s: [between(-1, 1), between(0, 3), between(1, 2)]),
    "F.unfold": lambda: ([tensor(planes(2, 4, batch=False))], windows()),
    "F.fold": fold,
    "F.conv3d": small_convolution(3, False),
    "F.conv_transpose2d": small_convolution(2, True), "F.conv_transpose3d": small_convolution(3, True),
    **{f"F.max_pool{rank}d": pooling(rank, return_indices=[False, False, True]) for rank in (1, 3)},
    **{f"F.avg_pool{rank}d": pooling(rank, count_include_pad=[False, True]) for rank in (1, 3)},
    **{f"F.adaptive_avg_pool{rank}d": adaptive(rank) for rank in (1, 3)},
    **{f"F.adaptive_max_pool{rank}d": adaptive(rank, return_indices=[False, False, True]) for rank in (1, 2)},
    "F.instance_norm": lambda: ([tensor([2, 2] + choice([[1], [5], [2, 3]]))], dict(weight=tensor([2]), bias=tensor([2]))),
    "F.prelu": on_shape(0, lambda s: [tensor(choice([[1], [2], s[1:2]]))], [torch.float32]),
    "_weight_norm": weight_norm,
    # Only one result can have a cotangent, so the output and the state are joined.
    **{name + variant: recurrent(name) for name in ("lstm", "gru") for variant in ("", ".joined")},
}


def result(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    out = function(name)(*args, **kwargs)
    return torch.cat([part.flatten() for part in out]) if name.endswith(".joined") else out


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def case(name: str) -> dict[str, Any]:
    args, kwargs = tree_map(lambda x: x.requires_grad_() if is_float(x) else x, OPS[name]())
    call = dict(op=name.replace("F.", "nn.functional."), args=encode(args), kwargs=encode(kwargs))
    try:
        out = result(name, args, kwargs)
    except (RuntimeError, IndexError, ValueError):
        return call | dict(error=True)
    if is_float(out) and out.requires_grad:
        cotangent, leaves = tensor(list(out.shape)), list(filter(is_float, tree_leaves((args, kwargs))))
        call |= encode(dict(cotangent=cotangent, grads=torch.autograd.grad(out, leaves, cotangent)))
    return call | dict(out=encode(out))


def main(path: str, count: str = "3", seed: str = "0") -> None:
    intricate = ("interpolate.bi", "grid_sample", "joined")
    counts = {name: int(count) * (3 if any(word in name for word in intricate) else 1) for name in OPS}
    write_cases(path, int(seed), counts, case, lambda drawn: "grads" in drawn or drawn["op"] in ("lstm", "gru"))


if __name__ == "__main__":
    main(*sys.argv[1:])
