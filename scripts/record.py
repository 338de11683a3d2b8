"""Records what a torch.nn.Module and its submodules take and give, for ggml_torch::nn::compare.

    from record import record
    record(model, "recording.safetensors", input_ids=ids, attention_mask=mask)

The file's keys are `@argument.NAME` for the model's tensor arguments, and `PATH.@input.CALL` and
`PATH.@output.CALL` for the first tensor that goes into and comes out of each call of a module.
"""

import inspect
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


class _Recorder:
    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.calls: Counter[str] = Counter()
        self.running: list[tuple[str, Tensor | None]] = []
        self.paths: defaultdict[nn.Module, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)

    def enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        # A shared module has several paths: take the one inside its caller.
        caller = self.running[-1][0].split(".") if self.running else []
        path = max(
            self.paths[module],
            key=lambda path: len(os.path.commonprefix([path.split("."), caller])),
        )
        self.running.append((path, _first_tensor((args, kwargs))))

    def leave(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        self.add(*self.running.pop(), _first_tensor(output))

    def add(self, path: str, taken: Tensor | None, given: Tensor | None) -> None:
        prefix = f"{path}." if path else ""
        for what, tensor in (("input", taken), ("output", given)):
            if tensor is not None:
                self.tensors[f"{prefix}@{what}.{self.calls[path]}"] = tensor
        self.calls[path] += 1


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def _first_tensor(value: object) -> Tensor | None:
    """A copy, since later ops may work in place. Complex values become pairs of floats."""
    if isinstance(value, Tensor):
        real = torch.view_as_real(value) if value.is_complex() else value
        return real.detach().cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return next((found for found in map(_first_tensor, value) if found is not None), None)
    return None


def named(name: str, tensor: Tensor) -> Tensor:
    """Records `tensor` for the port's `Tensor::named(name)`. Outside `record` it does nothing."""
    if recorder := _recorder.get():
        recorder.add(name, None, _first_tensor(tensor))
    return tensor


def record(
    model: nn.Module, file: str | os.PathLike[str], /, *args: object, **kwargs: object
) -> object:
    """Calls `model(*args, **kwargs)` in evaluation mode, writes `file` and returns the result."""
    recorder = _Recorder(model)
    signature = inspect.signature(model.forward)
    arguments: dict[str, object] = {}
    for name, value in signature.bind_partial(*args).arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}.{position}": item for position, item in enumerate(value)}
        else:
            arguments[name] = value
    for name, value in (arguments | kwargs).items():
        if isinstance(value, Tensor) and (copy := _first_tensor(value)) is not None:
            recorder.tensors[f"@argument.{name}"] = copy

    with ExitStack() as undo, torch.no_grad():
        undo.callback(_recorder.reset, _recorder.set(recorder))
        for module in recorder.paths:
            undo.callback(setattr, module, "training", module.training)
            undo.enter_context(module.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(recorder.leave))
        result = model.eval()(*args, **kwargs)
    save_file(recorder.tensors, os.fspath(file))
    return result
