#!/usr/bin/env python3
"""Export the samples of PyTorch's own operator tests (OpInfo) with PyTorch's answers.

One JSON object a line: op, args, kwargs, then `out`, or `error` where PyTorch refuses.
A tensor is {dtype, shape, data}, row-major, with "nan", "inf" and "-inf" as strings.
The second argument of __getitem__ lists one indexer per axis: a number, {slice}, "...", null, a list or a tensor.
A complex tensor is a real one with pairs in a last dimension.
Where the op is differentiable, `cotangent` is the output's gradient and `grads` holds one
gradient for each float tensor in args then kwargs, depth first (null where there is none).

needs: torch, expecttest
"""
import argparse
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput
from torch.utils._pytree import tree_leaves, tree_map

Case = dict[str, Any]

OPS = """
abs neg sign sqrt rsqrt square reciprocal exp expm1 log log1p log2 sin cos tanh sigmoid erf floor ceil round trunc
isnan isinf isfinite nan_to_num add sub mul div.no_rounding_mode div.floor_rounding remainder pow maximum minimum
clamp lerp eq ne lt le gt ge logical_and logical_or logical_not where masked_fill
log10 exp2 tan asin acos atan atan2 sinh cosh asinh acosh atanh fmod div.trunc_rounding logaddexp logical_xor
bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
linspace meshgrid.variadic_tensors diff cumprod diagonal tile bucketize searchsorted isin cdist masked_scatter
scatter_reduce.sum scatter_reduce.prod scatter_reduce.mean scatter_reduce.amax scatter_reduce.amin
linalg.solve_triangular fft.rfft fft.irfft stft istft
sum mean prod amax amin argmax argmin var std all any logsumexp cumsum softmax log_softmax
max.reduction_with_dim min.reduction_with_dim topk sort argsort
matmul mm bmm addmm baddbmm dot outer einsum
reshape view view_as flatten unflatten squeeze unsqueeze permute transpose t movedim expand expand_as broadcast_to
contiguous clone narrow select chunk split split_with_sizes unbind cat stack repeat repeat_interleave flip roll
tril triu diag __getitem__ index_select gather scatter scatter_add index_add index_copy masked_select nonzero
unfold
""".split() + ["nn.functional." + name for name in """
relu leaky_relu elu gelu silu mish softplus hardswish hardsigmoid glu linear embedding one_hot normalize
relu6 hardtanh logsigmoid nll_loss binary_cross_entropy binary_cross_entropy_with_logits l1_loss smooth_l1_loss
huber_loss kl_div
layer_norm rms_norm group_norm scaled_dot_product_attention cosine_similarity cross_entropy mse_loss
conv1d conv2d conv_transpose1d max_pool2d avg_pool2d adaptive_avg_pool2d pad.constant pad.reflect
conv3d conv_transpose2d conv_transpose3d max_pool1d max_pool3d avg_pool1d avg_pool3d adaptive_avg_pool1d
adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d pad.replicate pad.replicate_negative pad.circular
interpolate.nearest interpolate.nearest-exact interpolate.linear interpolate.bilinear interpolate.bicubic
interpolate.trilinear interpolate.area grid_sample pixel_shuffle pixel_unshuffle unfold instance_norm prelu
""".split()]
MAX_ELEMENTS = 700
# Their samples are signals, which are longer.
MAX_ELEMENTS_OF = {"stft": 8000, "istft": 8000}
TAKE_COMPLEX = ("fft.irfft", "istft")
MAX_PER_DTYPE = {torch.float32: 40, torch.int64: 8, torch.bool: 4}
SPECIAL_VALUES = {
    "ties": [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0],
    "extreme": [1e20, -1e20, 100.0, -100.0, 1e-20, 1e-40, 0.0],
    "nonfinite": [math.nan, math.inf, -math.inf, 0.0],
}


class Unportable(Exception):
    """The sample uses something outside the library's scope, such as a complex dtype."""


def number(x: object) -> object:
    return x if not isinstance(x, float) or math.isfinite(x) else str(x)


def encode(value: object, most: int = MAX_ELEMENTS) -> Any:
    if isinstance(value, torch.Tensor):
        if value.dtype not in MAX_PER_DTYPE or value.numel() > most or value.layout != torch.strided:
            raise Unportable
        data = value.detach().flatten().tolist()
        if value.is_floating_point():
            data = [number(float(f"{x:.9g}")) for x in data]
        return dict(dtype=str(value.dtype).removeprefix("torch."), shape=list(value.shape), data=data)
    if isinstance(value, (list, tuple)):
        return [encode(v, most) for v in value]
    if isinstance(value, dict):
        return {k: encode(v, most) for k, v in value.items()}
    if isinstance(value, slice):
        return dict(slice=[value.start, value.stop, value.step])
    if value is Ellipsis:
        return "..."
    if value is None or isinstance(value, (bool, int, float, str)):
        return number(value)
    raise Unportable


def is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def gradients(op: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], most: int) -> Case:
    args, kwargs = tree_map(lambda t: t.detach().clone().requires_grad_() if is_float(t) else t, (args, kwargs))
    inputs = [t for t in tree_leaves((args, kwargs)) if is_float(t)]
    try:
        out = op(*args, **kwargs)
        cotangent = torch.randint(-8, 9, out.shape) / 4
        grads = torch.autograd.grad(out, inputs, cotangent, allow_unused=True)
        return encode(dict(cotangent=cotangent, grads=grads), most)
    except (RuntimeError, AttributeError, ValueError):
        return {}


def arguments(name: str, sample: SampleInput) -> tuple[list[Any], dict[str, Any]]:
    args = [sample.input, *sample.args]
    if name == "__getitem__" and not isinstance(args[1], tuple):
        if isinstance(args[1], list) and not all(isinstance(i, int) for i in args[1]):
            raise Unportable  # Python's deprecated reading of a list as a tuple.
        args[1] = (args[1],)
    kwargs = dict(sample.kwargs)
    if kwargs.pop("out_int32", False):
        raise Unportable  # It only narrows the result.
    if name == "linspace":
        kwargs.pop("device", None)
        takes_tensors = any(isinstance(arg, torch.Tensor) for arg in args)
        if kwargs.pop("dtype", None) not in (None, torch.float32) or takes_tensors:
            raise Unportable
    return (args[::-1] if name == "einsum" else args), kwargs


def in_pairs(value: Any) -> Any:
    """A complex tensor as the library has it, with its two parts in a last dimension."""
    return torch.view_as_real(value) if isinstance(value, torch.Tensor) and value.is_complex() else value


def function(name: str, op: OpInfo) -> Callable[..., Any]:
    if name in TAKE_COMPLEX:
        return lambda x, *args, **kwargs: op(torch.view_as_complex(x.contiguous()), *args, **kwargs)
    return torch.einsum if name == "einsum" else lambda *args, **kwargs: in_pairs(op(*args, **kwargs))


def answered(name: str, op: OpInfo, sample: SampleInput) -> Case:
    if sample.kwargs.get("dropout_p") or {"out", "max_norm", "sparse", "scale_grad_by_freq"} & set(sample.kwargs):
        raise Unportable
    if name == "topk" and (has_ties(sample.input) or sample.args[3:] == (False,)):
        raise Unportable  # PyTorch leaves the order of ties, and of an unsorted result, unspecified.
    args, kwargs = arguments(name, sample)
    call, most = function(name, op), MAX_ELEMENTS_OF.get(name, MAX_ELEMENTS)
    case = dict(op=name, args=encode(args, most), kwargs=encode(kwargs, most))
    try:
        case["out"] = encode(call(*args, **kwargs), most)
    except RuntimeError as error:
        raise Unportable from error
    if op.supports_autograd:
        case |= gradients(call, args, kwargs, most)
    return case


def has_ties(tensor: torch.Tensor) -> bool:
    return tensor.unique().numel() < tensor.numel() or int(tensor.isnan().sum()) > 1


def refused(name: str, op: OpInfo, error_input: ErrorInput) -> Case:
    """Only refusals about shapes, dimensions and indices: the rest cannot be typed in Rust."""
    sample = error_input.sample_input
    args, kwargs = arguments(name, sample)
    case = dict(op=name, args=encode(args), kwargs=encode(kwargs))
    try:
        op(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        about_shapes = any(word in str(error).lower() for word in ("dim", "size", "shape", "range", "bound"))
        if about_shapes and "out" not in kwargs:
            return case | dict(error=True)
    except TypeError:
        pass
    raise Unportable


def sprinkled(value: Any, specials: list[float]) -> Any:
    """A float tensor with about a fifth of its elements replaced by `specials`."""
    if not is_float(value) or value.layout != torch.strided or value.numel() > MAX_ELEMENTS:
        return value
    choices = torch.tensor(specials, dtype=value.dtype)[torch.randint(len(specials), value.shape)]
    return torch.where(torch.rand(value.shape) < 0.2, choices, value)


def samples_of(op: OpInfo, dtype: torch.dtype, options: argparse.Namespace) -> Iterator[SampleInput]:
    source = op.reference_inputs if options.reference else op.sample_inputs
    for sample in source("cpu", dtype, set_seed=False):
        if dtype.is_complex:
            kwargs = {k: v.real if isinstance(v, torch.Tensor) else v for k, v in sample.kwargs.items()}
            kwargs.pop("return_complex", None)
            sample = SampleInput(in_pairs(sample.input), args=sample.args, kwargs=kwargs)
        if options.special:
            parts = (sample.input, sample.args, sample.kwargs)
            first, args, kwargs = tree_map(lambda value: sprinkled(value, SPECIAL_VALUES[options.special]), parts)
            sample = SampleInput(first, args=args, kwargs=kwargs)
        yield sample


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for op in op_db:
        name = op.name + ("." + op.variant_test_name if op.variant_test_name else "")
        if name not in (options.only or OPS):
            continue
        if options.special == "nonfinite" and name.endswith("grid_sample"):
            continue  # It crashes PyTorch.
        limits = {torch.complex64: MAX_PER_DTYPE[torch.float32]} if name in TAKE_COMPLEX else MAX_PER_DTYPE
        groups: list[tuple[Callable[..., Case], Iterable[Any], int]] = [
            (answered, samples_of(op, dtype, options), limit)
            for dtype, limit in limits.items() if op.supports_dtype(dtype, "cpu")]
        if op.error_inputs_func and name not in TAKE_COMPLEX:
            groups.append((refused, op.error_inputs("cpu"), 10))
        for export, samples, limit in groups:
            kept = []
            for sample in samples:
                try:
                    kept.append(export(name, op, sample))
                except Unportable:
                    continue
            yield from kept[::math.ceil(len(kept) / (limit * options.scale)) or 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", help="the .jsonl file to write")
    parser.add_argument("--only", nargs="+", choices=OPS, metavar="OP", help="export these ops alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=int, default=1, help="keep this many times more samples of each op")
    parser.add_argument("--reference", action="store_true", help="take OpInfo's larger set, with extreme values")
    parser.add_argument("--special", choices=SPECIAL_VALUES, help="put such values into every float tensor")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(options.seed)
    with open(options.out, "w") as out:
        for case in cases(options):
            print(json.dumps(case, separators=(",", ":"), allow_nan=False), file=out)


if __name__ == "__main__":
    main()
