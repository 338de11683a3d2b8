#!/usr/bin/env python3
"""Draw random calls of the numerical ops and the losses, and record PyTorch's answers and gradients.

The format is that of scripts/export_torch_cases.py. With a large COUNT it is a differential fuzzer.

usage: make_numerical.py OUT.jsonl [COUNT [SEED]]
needs: torch
"""
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from make_cases import (ALL, FLOAT, NUMBERS, Arguments, beside, between, binary, choice, dim, each_of, encode, flag,
                        function, indices, on_shape, shape, tensor, unary, write_cases)
from make_spatial import Draw, is_float

BITS = [torch.int64, torch.bool]


def finite_binary(dtypes: list[torch.dtype], **kwargs: Any) -> Draw:
    def draw() -> Arguments:
        sizes = shape()
        return [tensor(sizes, dtypes), tensor(beside(sizes), dtypes)], kwargs
    return draw


def shift() -> Arguments:
    sizes = shape()
    return [tensor(sizes, [torch.int64]) * choice([1, 2**58]), indices(beside(sizes), choice([5, 70]), -2)], {}


def search(of_buckets: bool) -> Draw:
    def draw() -> Arguments:
        batch = [] if of_buckets else shape(0, 2)
        ordered = tensor(batch + [between(0, 9)], NUMBERS).sort().values
        values = tensor(batch + [between(0, 4)] if batch else shape(), NUMBERS, True)
        return [values, ordered] if of_buckets else [ordered, values], dict(right=flag())
    return draw


def scatter_reduce(reduce: str) -> Draw:
    def draw() -> Arguments:
        x = tensor([size or 1 for size in shape(1)], FLOAT * 3 + [torch.int64]) // choice([1, 2])
        axis = between(0, x.dim() - 1)
        sizes = [between(1, 5 if d == axis else size) for d, size in enumerate(x.shape)]
        source = tensor(sizes, [x.dtype]) // choice([1, 2])
        return [x, axis, indices(sizes, x.size(axis) + (random.random() < 0.1)), source, reduce], dict(include_self=flag())
    return draw


def masked_scatter() -> Arguments:
    x = tensor(shape(), FLOAT + ALL)
    return [x, tensor(beside(list(x.shape)), [torch.bool]), tensor([x.numel() // choice([1, 1, 2])], [x.dtype])], {}


def distances() -> Arguments:
    batch, width = shape(0, 1), between(1, 3)
    rows = choice([1, 2, 3, 26])
    p = 2.0 if rows > 25 else choice([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, math.inf])
    return [tensor(batch + [between(1, 2), width]), tensor(beside(batch) + [rows, width]), p], {}


def equations() -> Arguments:
    batch, n, k, left = shape(0, 1), between(1, 4), between(1, 3), flag()
    a = tensor(beside(batch) + [n, n]) / 4 + 2 * torch.eye(n)
    return [a, tensor(batch + ([n, k] if left else [k, n]))], dict(upper=flag(), left=left, unitriangular=flag())


def transform(pairs: list[int]) -> Draw:
    def draw() -> Arguments:
        sizes = [between(1, 7) for _ in range(between(1, 2))]
        return [tensor(sizes + pairs)], dict(n=choice([None, between(1, 11)]), dim=between(-len(sizes), len(sizes) - 1))
    return draw


def framed(inverse: bool) -> Draw:
    def draw() -> Arguments:
        n_fft, batch, onesided = between(2, 8), [between(1, 2)] * flag(), random.random() < 0.7
        kwargs: dict[str, Any] = dict(hop_length=between(1, 4), center=flag(), normalized=flag(), onesided=onesided)
        if flag():
            length = n_fft - between(0, min(n_fft - 1, 3))
            kwargs |= dict(window=tensor([length]).abs() / 4 + 0.5, win_length=length)
        if not inverse:
            kwargs |= dict(pad_mode=choice(["reflect", "constant", "replicate", "circular"]), return_complex=True)
            return [tensor(batch + [between(3, 12)]), n_fft], kwargs
        spectra = tensor(batch + [n_fft // 2 + 1 if onesided else n_fft, between(2, 4), 2])
        return [spectra, n_fft], kwargs | dict(length=choice([None, between(1, 20)]))
    return draw


def loss(**options: list[Any]) -> Draw:
    def draw() -> Arguments:
        sizes = shape(1, 2)
        kwargs = dict(reduction=["mean", "sum", "none"]) | options
        return [tensor(sizes), tensor(sizes)], {name: choice(values) for name, values in kwargs.items()}
    return draw


def binary_loss(of_logits: bool) -> Draw:
    def draw() -> Arguments:
        (x, target), kwargs = loss()()
        for name in ["weight"] + ["pos_weight"] * of_logits:
            kwargs |= {name: tensor(beside(list(x.shape))).abs()} if flag() else {}
        return [x * choice([1, 30]) if of_logits else x.abs() / 4, target.abs() / 4], kwargs
    return draw


def divergence() -> Arguments:
    (x, target), kwargs = loss(reduction=["mean", "sum", "none", "batchmean"], log_target=[False, True])()
    return [x, target if kwargs["log_target"] else target.relu() / 4], kwargs


def likelihood() -> Arguments:
    sizes = choice([[3], [4, 3], [2, 3, 2]])
    kwargs = dict(reduction=choice(["mean", "sum", "none"]), ignore_index=choice([-100, 1]))
    kwargs |= choice([{}, dict(weight=tensor([3]).abs() + 1)])
    return [tensor(sizes), indices(sizes[:1] * (len(sizes) > 1) + sizes[2:], 3)], kwargs


OPS: dict[str, Draw] = {
    **each_of("log10 exp2 tan atan sinh cosh asinh acosh", unary(FLOAT + ALL)),
    **each_of("asin acos atanh", lambda: ([tensor(shape(), FLOAT, True) / 3.5], {})),
    **each_of("F.logsigmoid F.quick_gelu", unary(FLOAT)),
    "F.relu6": lambda: ([tensor(shape(), FLOAT + NUMBERS) * 2], {}),
    "F.hardtanh": lambda: ([tensor(shape(), FLOAT + NUMBERS), -1.5, 2.0], {}),
    "atan2": finite_binary(FLOAT + ALL),
    "logaddexp": binary(FLOAT, scalars=False),
    "fmod": binary(NUMBERS),
    "div.trunc_rounding": binary(NUMBERS, rounding_mode="trunc"),
    "logical_xor": binary(ALL, scalars=False),
    **each_of("bitwise_and bitwise_or bitwise_xor", finite_binary(BITS)),
    "bitwise_not": unary(BITS),
    **each_of("bitwise_left_shift bitwise_right_shift", shift),
    **each_of("hann_window hamming_window blackman_window bartlett_window", lambda: ([between(0, 9), flag()], {})),
    "linspace": lambda: ([between(-9, 9) / 4, between(-9, 9), between(0, 12)], {}),
    "meshgrid.variadic_tensors": lambda: ([tensor(shape(0, 1)) for _ in range(between(1, 3))],
                                          dict(indexing=choice(["ij", "xy"]))),
    "diff": on_shape(1, lambda s: choice([[0, -1], [1, dim(s)], [between(2, 3), dim(s)]]), FLOAT + ALL),
    "cumprod": lambda: ([tensor([3, 4], FLOAT + ALL) * tensor([3, 4]).gt(-3), dim([3, 4])], {}),
    "diagonal": on_shape(2, lambda s: [between(-3, 3), dim(s), dim(s)]),
    "tile": on_shape(0, lambda s: [[between(0, 2) for _ in range(between(1, 3))]]),
    "bucketize": search(True),
    "searchsorted": search(False),
    "isin": on_shape(0, lambda s: [tensor([between(0, 20)], NUMBERS, True)], NUMBERS),
    "cdist": distances,
    "masked_scatter": masked_scatter,
    **{f"scatter_reduce.{name}": scatter_reduce(name) for name in ("sum", "prod", "mean", "amax", "amin")},
    "linalg.solve_triangular": equations,
    "fft.rfft": transform([]),
    "fft.irfft": transform([2]),
    "stft": framed(False),
    "istft": framed(True),
    "F.l1_loss": loss(),
    "F.smooth_l1_loss": loss(beta=[0.0, 0.5, 1.0, 3.0]),
    "F.huber_loss": loss(delta=[0.5, 1.0, 3.0]),
    "F.binary_cross_entropy": binary_loss(False),
    "F.binary_cross_entropy_with_logits": binary_loss(True),
    "F.kl_div": divergence,
    "F.nll_loss": likelihood,
}
SPELLED_OTHERWISE: dict[str, Callable[..., Any]] = {
    "F.quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "linalg.solve_triangular": torch.linalg.solve_triangular,
    "fft.rfft": lambda x, **kwargs: torch.view_as_real(torch.fft.rfft(x, **kwargs)),
    "fft.irfft": lambda x, **kwargs: torch.fft.irfft(torch.view_as_complex(x), **kwargs),
    "stft": lambda *args, **kwargs: torch.view_as_real(torch.stft(*args, **kwargs)),
    "istft": lambda x, n_fft, **kwargs: torch.istft(torch.view_as_complex(x), n_fft, **kwargs),
}


def gradients(op: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Nothing where PyTorch has no gradient for some input, as for a loss's weights."""
    args, kwargs = tree_map(lambda x: x.clone().requires_grad_() if is_float(x) else x, (args, kwargs))
    try:
        out = op(*args, **kwargs)
        cotangent, leaves = tensor(list(out.shape)), list(filter(is_float, tree_leaves((args, kwargs))))
        return dict(cotangent=cotangent, grads=torch.autograd.grad(out, leaves, cotangent))
    except (RuntimeError, AttributeError, ValueError):
        return {}


def case(name: str) -> dict[str, Any]:
    (args, kwargs), op = OPS[name](), SPELLED_OTHERWISE.get(name) or function(name)
    call = dict(op=name.replace("F.", "nn.functional."), args=args, kwargs=kwargs)
    try:
        return encode(call | dict(out=op(*args, **kwargs)) | gradients(op, args, kwargs))
    except (RuntimeError, IndexError, ValueError):
        return encode(call | dict(error=True))


def main(path: str, count: str = "3", seed: str = "0") -> None:
    intricate = ("ft", "cdist", "solve")
    counts = {name: int(count) * (2 if any(word in name for word in intricate) else 1) for name in OPS}
    write_cases(path, int(seed), counts, case)


if __name__ == "__main__":
    main(*sys.argv[1:])
