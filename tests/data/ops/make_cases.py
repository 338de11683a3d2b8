#!/usr/bin/env python3
"""Draw random calls of every op, and record what PyTorch answers, or that it refuses.

The format is that of scripts/export_torch_cases.py. With a large COUNT it is a differential fuzzer.

usage: make_cases.py OUT.jsonl [COUNT [SEED]]
needs: torch
"""
import json
import math
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Arguments = tuple[list[Any], dict[str, Any]]
FLOAT, NUMBERS, ALL = [torch.float32], [torch.float32, torch.int64], [torch.float32, torch.int64, torch.bool]
choice, between = random.choice, random.randint


def flag() -> bool:
    return random.random() < 0.5


def shape(least: int = 0, most: int = 3) -> list[int]:
    return [choice([1, 2, 2, 3, 3, 4] * 4 + [0]) for _ in range(between(least, most))]


def tensor(sizes: list[int], dtypes: list[torch.dtype] = FLOAT, special: bool = False) -> Tensor:
    """Multiples of 1/4, so that ties are common and the file is short."""
    dtype, values = choice(dtypes), torch.randint(-16, 17, sizes)
    if dtype != torch.float32:
        return values > 0 if dtype == torch.bool else values
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0])[torch.randint(4, sizes)]
    return torch.where(torch.rand(sizes) < (0.2 if special and flag() else 0), odd, values / 4)


def beside(sizes: list[int]) -> list[int]:
    """A shape that broadcasts to `sizes`."""
    return [choice([size, size, 1]) for size in sizes[between(0, len(sizes)):]]


def dim(sizes: list[int]) -> int:
    rank = max(len(sizes), 1)
    return between(-rank, rank - 1) if random.random() < 0.95 else rank


def dims(sizes: list[int]) -> list[int]:
    return [d - choice([0, len(sizes)]) for d in random.sample(range(len(sizes)), between(0, len(sizes)))]


def indices(sizes: list[int], below: int, least: int = 0) -> Tensor:
    return torch.randint(least, max(below, least + 1), sizes)


def unary(dtypes: list[torch.dtype], *extra: Any) -> Callable[[], Arguments]:
    return lambda: ([tensor(shape(), dtypes, True), *extra], {})


def on_shape(least: int, more: Callable[[list[int]], list[Any]], dtypes: list[torch.dtype] = ALL) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        sizes = shape(least)
        return [tensor(sizes, dtypes, True), *more(sizes)], {}
    return draw


def binary(dtypes: list[torch.dtype], scalars: bool = True, **kwargs: Any) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        sizes = shape()
        other = choice([2, 3, 0.5, -1.5]) if scalars and random.random() < 0.3 else tensor(beside(sizes), dtypes, True)
        return [tensor(beside(sizes) if flag() else sizes, dtypes, True), other], kwargs
    return draw


def reduction(dtypes: list[torch.dtype], single: bool = False, **options: list[Any]) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        sizes = shape(1, 4)
        kwargs = dict(dim=dim(sizes) if single else dims(sizes) or [0], keepdim=flag())
        return [tensor(sizes, dtypes, True)], kwargs | {name: choice(values) for name, values in options.items()}
    return draw


def product(*patterns: str) -> Callable[[], Arguments]:
    """Each pattern names the sizes of the operands with letters."""
    def draw() -> Arguments:
        sizes, dtype = dict(zip("abijk1", [*shape(5, 5), 1])), [choice(NUMBERS)]
        return [tensor([sizes[letter] for letter in part], dtype) for part in choice(patterns).split(",")], {}
    return draw


def einsum() -> Arguments:
    sizes, dtype, batch = dict(zip("ijkA", shape(4, 4))), [choice(NUMBERS)], shape(0, 2)
    texts, operands = [], []
    for _ in range(between(1, 3)):
        letters, dots = random.choices("ijkA", k=between(0, 3)), random.random() < 0.3
        own = {letter: choice([size] * 5 + [1]) for letter, size in sizes.items()}
        texts.append("..." * dots + "".join(letters))
        operands.append(tensor(beside(batch) * dots + [own[letter] for letter in letters], dtype))
    used = sorted(set("".join(texts)) - {"."})
    result = "->" + "".join(random.sample(used, between(0, len(used)))) + "..." * flag()
    return [",".join(texts) + choice([result, result, ""]), operands], {}


def indexers(sizes: list[int]) -> tuple[Any, ...]:
    count = between(1, 3)

    def one(size: int) -> Any:
        ends = [choice([None, between(-5, 5)]) for _ in range(2)]
        return choice([
            between(-size, max(size - 1, 0)), slice(*ends, choice([None, 2, 3])), slice(None), indices([], size),
            [between(-size, max(size - 1, 0)) for _ in range(count)], indices([2, 1], size, -size),
            tensor([size], [torch.bool]),
        ])
    chosen = [one(size) for size in sizes]
    start = between(0, len(chosen))
    chosen[start:between(start, len(chosen))] = [...]
    if random.random() < 0.1:
        chosen = [tensor(sizes[:2], [torch.bool])]
    if flag():
        chosen.insert(between(0, len(chosen)), None)
    return tuple(chosen)


def setitem(x: Tensor, where: tuple[Any, ...], value: Any) -> Tensor:
    x = x.clone()
    x[where] = value
    return x


def assignment() -> Arguments:
    x = tensor(shape(1), NUMBERS)
    where = indexers(list(x.shape))
    try:
        return [x, where, choice([7, tensor(beside(list(x[where].shape)), [x.dtype])])], {}
    except (IndexError, RuntimeError):
        return [x, where, 7], {}


def by_index(kind: str) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        x = tensor([size or 1 for size in shape(1)], NUMBERS)
        axis = between(0, x.dim() - 1)
        sizes = [between(1, size) if kind != "slices" or d == axis else size for d, size in enumerate(x.shape)]
        index = torch.randperm(x.size(axis))[:sizes[axis]] if kind == "slices" else indices(sizes, x.size(axis))
        return [x, axis, index, *([] if kind == "read" else [tensor(sizes, [x.dtype])])], {}
    return draw


def convolution(rank: int, transposed: bool = False) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        groups, inputs, outputs = between(1, 2), between(1, 2), between(1, 2)
        each = lambda least, most: [between(least, most) for _ in range(rank)]
        channels = [inputs * groups, outputs] if transposed else [outputs * groups, inputs]
        x, weight = tensor([2] * flag() + [inputs * groups] + each(3, 6)), tensor(channels + each(1, 3))
        kwargs: dict[str, Any] = dict(stride=each(1, 2), padding=each(0, 2), dilation=each(1, 2), groups=groups)
        if transposed:
            kwargs["output_padding"] = each(0, 1)
        elif random.random() < 0.2:
            kwargs |= dict(padding="same", stride=1)
        return [x, weight, choice([None, tensor([outputs * groups])])], kwargs
    return draw


def pooling(**options: list[Any]) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        pair = lambda least, most: [between(least, most), between(least, most)]
        kwargs = dict(kernel_size=pair(2, 3), stride=choice([[], pair(1, 3)]), padding=pair(0, 1), ceil_mode=flag())
        x = tensor([1] * flag() + [2] + pair(2, 6), NUMBERS, True)
        return [x], kwargs | {name: choice(values) for name, values in options.items()}
    return draw


def attention() -> Arguments:
    queries, keys, width, heads = between(1, 4), between(1, 4), between(1, 4), between(1, 2)
    q, k, v = (tensor([2, *sizes]) for sizes in ([2, queries, width], [heads, keys, width], [heads, keys, 3]))
    mask = tensor(choice([[queries, keys], [2, 1, 1, keys], [2, queries, keys]]), [torch.bool, torch.float32])
    return [q, k, v], choice([dict(is_causal=True), dict(attn_mask=mask), dict(scale=0.3)]) | dict(enable_gqa=True)


def cross_entropy() -> Arguments:
    sizes = choice([[3], [4, 3], [2, 3, 2]])
    target = indices(sizes[:1] * (len(sizes) > 1) + sizes[2:], 3)
    kwargs = dict(reduction=choice(["mean", "sum", "none"]), label_smoothing=choice([0.0, 0.25]))
    kwargs |= choice([{}, dict(weight=tensor([3]).abs() + 1)])
    if flag():
        return [tensor(sizes), target], kwargs | dict(ignore_index=choice([-100, 1]))
    return [tensor(sizes), tensor(sizes).abs() / 4], kwargs


def amounts(sizes: list[int]) -> list[int]:
    return [between(-1, 2) for _ in range(2 * between(1, len(sizes)))]


def distinct() -> Tensor:
    return (torch.randperm(24).reshape(2, 3, 4) - 12).to(choice(NUMBERS))


def each_of(names: str, draw: Callable[[], Arguments]) -> dict[str, Callable[[], Arguments]]:
    return {name: draw for name in names.split()}


OPS: dict[str, Callable[[], Arguments]] = {
    **each_of("sign sqrt rsqrt square reciprocal exp expm1 log log1p log2 sin cos tanh sigmoid erf", unary(ALL)),
    **each_of("isnan isinf isfinite nan_to_num logical_not contiguous clone nonzero t flatten", unary(ALL)),
    **each_of("abs neg floor ceil round trunc F.relu", unary(NUMBERS)),
    **each_of("F.silu F.mish F.hardswish F.hardsigmoid", unary(FLOAT)),
    **each_of("F.leaky_relu F.elu F.softplus", unary(FLOAT, 0.5)),
    "F.gelu": lambda: ([tensor(shape())], dict(approximate=choice(["none", "tanh"]))),
    **each_of("add mul div.no_rounding_mode eq ne lt le gt ge", binary(ALL)),
    **each_of("sub remainder pow", binary(NUMBERS)),
    **each_of("maximum minimum logical_and logical_or", binary(ALL, scalars=False)),
    "div.floor_rounding": binary(NUMBERS, rounding_mode="floor"),
    "clamp": on_shape(0, lambda s: choice([[-1, 1.5], [None, 1], [tensor(beside(s)), tensor(beside(s))]]), NUMBERS),
    "lerp": on_shape(0, lambda s: [tensor(beside(s)), choice([0.25, tensor(beside(s))])], FLOAT),
    "where": on_shape(0, lambda s: [tensor(beside(s), [torch.bool]), tensor(beside(s), ALL, True)]),
    "masked_fill": on_shape(0, lambda s: [tensor(beside(s), [torch.bool]), 1]),
    "masked_select": on_shape(0, lambda s: [tensor(beside(s), [torch.bool])]),
    **each_of("sum amax amin all any logsumexp", reduction(ALL)),
    **each_of("prod max.reduction_with_dim min.reduction_with_dim", reduction(ALL, single=True)),
    **each_of("argmax argmin", reduction(NUMBERS, single=True)),
    "mean": reduction(FLOAT),
    **each_of("var std", reduction(FLOAT, correction=[0, 1, 2])),
    **each_of("cumsum squeeze unsqueeze unbind", on_shape(0, lambda s: [dim(s)])),
    **each_of("softmax log_softmax F.glu", on_shape(1, lambda s: [dim(s)], FLOAT)),
    **each_of("sort argsort", lambda: ([tensor([3, 4], ALL, True)], dict(dim=dim([3, 4]), descending=flag(), stable=True))),
    "topk": lambda: ([distinct(), between(0, 3), dim([0] * 3), flag()], {}),
    "matmul": product("k,k", "ik,k", "k,bkj", "aik,kj", "a1ik,bkj", "ik,abkj", "ik,jk"),
    "mm": product("ik,kj"), "bmm": product("bik,bkj"), "dot": product("k,k"), "outer": product("i,j"),
    "addmm": product("ij,ik,kj", "j,ik,kj"), "baddbmm": product("bij,bik,bkj", "i1,bik,bkj"),
    "F.linear": product("aik,jk,j", "k,jk"),
    "einsum": einsum,
    **each_of("reshape view", on_shape(0, lambda s: [choice([[-1], s[::-1], [2, -1]])])),
    "view_as": on_shape(0, lambda s: [tensor(s[::-1])]),
    "unflatten": on_shape(1, lambda s: [dim(s), choice([[1, -1], [-1, 2]])]),
    "permute": on_shape(0, lambda s: [random.sample(range(len(s)), len(s))]),
    **each_of("transpose movedim", on_shape(0, lambda s: [dim(s), dim(s)])),
    **each_of("expand broadcast_to", on_shape(0, lambda s: [[2] + [3 if n == 1 else choice([n, -1]) for n in s]])),
    "expand_as": on_shape(0, lambda s: [tensor([2] + s)]),
    "narrow": on_shape(1, lambda s: [dim(s), between(-2, 1), between(0, 2)]),
    "select": on_shape(1, lambda s: [dim(s), between(-2, 1)]),
    **each_of("chunk split", on_shape(1, lambda s: [between(1, 3), dim(s)])),
    "split_with_sizes": on_shape(1, lambda s: [[1, 0, s[0] - 1]]),
    **each_of("cat stack", lambda: ([[tensor([2, 3], ALL) for _ in range(choice([1, 2, 10]))], dim([2, 3])], {})),
    "repeat": on_shape(0, lambda s: [[between(0, 2) for _ in range(len(s) + flag())]]),
    "repeat_interleave": on_shape(1, lambda s: choice([[2, dim(s)], [indices(s[:1], 3), 0]])),
    "flip": on_shape(0, lambda s: [dims(s)]),
    "roll": on_shape(1, lambda s: choice([[between(-5, 5)], [[1, -6], [dim(s), dim(s)]]])),
    **each_of("tril triu diag", on_shape(1, lambda s: [between(-3, 3)])),
    "__getitem__": on_shape(1, lambda s: [indexers(s)], NUMBERS),
    "__setitem__": assignment,
    "index_select": on_shape(1, lambda s: [-1, indices([3], s[-1] + flag())]),
    "gather": by_index("read"),
    **each_of("scatter scatter_add", by_index("write")),
    **each_of("index_add index_copy", by_index("slices")),
    "F.embedding": lambda: ([tensor([4, 3]), indices(shape(), 4)], {}),
    "F.one_hot": lambda: ([indices(shape(), 4), choice([-1, 4, 5])], {}),
    "F.normalize": on_shape(1, lambda s: [choice([0.0, 0.5, 1.0, 2.0, 3.0, math.inf]), dim(s)], FLOAT),
    "F.cosine_similarity": on_shape(1, lambda s: [tensor(beside(s)), dim(s)], FLOAT),
    "F.layer_norm": on_shape(1, lambda s: [s[-2:], tensor(s[-2:]), tensor(s[-2:])], FLOAT),
    "F.rms_norm": on_shape(1, lambda s: [s[-1:], tensor(s[-1:])], FLOAT),
    "F.group_norm": lambda: ([tensor([2, 4, 3]), between(1, 4), tensor([4]), tensor([4])], {}),
    "F.scaled_dot_product_attention": attention,
    "F.cross_entropy": cross_entropy,
    "F.mse_loss": lambda: ([tensor([2, 3]), tensor([2, 3])], dict(reduction=choice(["mean", "sum", "none"]))),
    "F.conv1d": convolution(1), "F.conv2d": convolution(2), "F.conv_transpose1d": convolution(1, transposed=True),
    "F.max_pool2d": pooling(dilation=[1, [1, 2]], return_indices=[False, True]),
    "F.avg_pool2d": pooling(count_include_pad=[False, True], divisor_override=[None, None, 3]),
    "F.adaptive_avg_pool2d": lambda: ([tensor([2, 4, 5], special=True), [between(1, 6), between(1, 6)]], {}),
    "F.pad.constant": on_shape(1, lambda s: [amounts(s), "constant", 1.0]),
    "F.pad.reflect": lambda: ([tensor([2, 3, 4], NUMBERS), amounts([3, 4]), "reflect"], {}),
}
SPELLED_OTHERWISE: dict[str, Callable[..., Any]] = {
    "where": lambda x, condition, other: torch.where(condition, x, other),
    "F.embedding": lambda table, ids: F.embedding(ids, table),
    "__setitem__": setitem,
}


def function(name: str) -> Callable[..., Any]:
    if name in SPELLED_OTHERWISE:
        return SPELLED_OTHERWISE[name]
    first, *rest = name.split(".")
    return getattr(F, rest[0]) if first == "F" else getattr(Tensor, first, None) or getattr(torch, first)


def encode(value: Any) -> Any:
    if isinstance(value, Tensor):
        data = [float(f"{x:.7g}") if isinstance(x, float) else x for x in value.flatten().tolist()]
        return dict(dtype=str(value.dtype).removeprefix("torch."), shape=list(value.shape), data=encode(data))
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, slice):
        return dict(slice=[value.start, value.stop, value.step])
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return "..." if value is Ellipsis else value


def case(name: str) -> dict[str, Any]:
    args, kwargs = OPS[name]()
    call = dict(op=name.replace("F.", "nn.functional."), args=encode(args), kwargs=encode(kwargs))
    try:
        return call | dict(out=encode(function(name)(*args, **kwargs)))
    except (RuntimeError, IndexError, ValueError):
        return call | dict(error=True)


def write_cases(path: str, seed: int, counts: dict[str, int], draw: Callable[[str], dict[str, Any]],
                is_answered: Callable[[dict[str, Any]], bool] = lambda drawn: "out" in drawn) -> None:
    """Draws calls of each op until it has its count of answers. Those that fail are written too."""
    warnings.simplefilter("ignore")
    random.seed(seed)
    torch.manual_seed(seed)
    with open(path, "w") as out:
        for name, count in counts.items():
            while count > 0:
                drawn = draw(name)
                count -= is_answered(drawn)
                print(json.dumps(drawn, separators=(",", ":"), allow_nan=False), file=out)


def main(path: str, count: str = "3", seed: str = "0") -> None:
    intricate = ("item__", "einsum", "conv", "pool", "attention", "entropy", "matmul", "pad")
    counts = {name: int(count) * (4 if any(word in name for word in intricate) else 1) for name in OPS}
    write_cases(path, int(seed), counts, case)


if __name__ == "__main__":
    main(*sys.argv[1:])
