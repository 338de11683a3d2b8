#!/usr/bin/env python3
"""Record the results and the gradients of the recurrent ops and of attention, in PyTorch.

Case NAME has the tensors NAME.input.I, NAME.gradient.I, NAME.result.I and NAME.weight.I. The loss is the sum of the
results times their weights.

usage: make_gradients.py OUT.safetensors
needs: torch, transformers, safetensors
"""
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, randn
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

Results = Sequence[Tensor]


def conv(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> Results:
    joined = torch.cat([state, x], 1)
    return F.conv1d(joined.mT, weight[:, None], bias, groups=len(weight)).mT, joined[:, x.shape[1]:]


def delta(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Results:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return torch_recurrent_gated_delta_rule(q, k, v, decay, beta, initial_state=state, output_final_state=True)


def selective(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor) -> Results:
    b, c = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (b, c))
    results = []
    for token, step in enumerate(F.softplus(dt).unbind(1)):
        written = (step[..., None] * x[:, token])[..., None] * b[:, token, :, None]
        state = state * (step * a).exp()[..., None, None] + written
        results.append((state @ c[:, token, :, :, None])[..., 0])
    return torch.stack(results, 1), state


def attention(causal: bool, window: int, alibi: bool) -> Callable[..., Results]:
    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor) -> Results:
        (batch, heads, queries, width), keys = q.shape, k.shape[2]
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        scores = q @ k.mT / width**0.5 + mask
        if alibi:
            scores = scores - back.abs() * 2 ** (-8 * torch.arange(1, heads + 1) / heads)[:, None, None]
        scores = scores.masked_fill((back.abs() >= window) | (causal & (back < 0)), -torch.inf)
        joined = torch.cat([scores, sinks[:, None, None].expand(batch, -1, queries, 1)], -1)
        return [joined.softmax(-1)[..., :-1] @ v]

    return attend


def delta_inputs(batch: int, tokens: int, groups: int, heads: int, dk: int, dv: int) -> list[Tensor]:
    q, k = randn(batch, tokens, groups, dk), F.normalize(randn(batch, tokens, groups, dk), dim=-1)
    decay, beta = -torch.rand(batch, tokens, heads) / 2, torch.rand(batch, tokens, heads)
    return [q, k, randn(batch, tokens, heads, dv), decay, beta, randn(batch, heads, dk, dv)]


def selective_inputs(batch: int, tokens: int, groups: int, heads: int, n: int, width: int) -> list[Tensor]:
    x, dt, a = randn(batch, tokens, heads, width), 2 * randn(batch, tokens, heads), -torch.rand(heads)
    return [x, dt, a, randn(batch, tokens, groups, n), randn(batch, tokens, groups, n), randn(batch, heads, width, n)]


def attention_inputs(queries: int, keys: int) -> list[Tensor]:
    return [randn(1, 2, queries, 3), randn(1, 1, keys, 3), randn(1, 1, keys, 2), randn(2), randn(keys)]


torch.manual_seed(0)
cases: dict[str, tuple[Callable[..., Results], list[Tensor]]] = {
    "conv-long": (conv, [randn(2, 9, 5), randn(5, 4), randn(5), randn(2, 3, 5)]),
    "conv-short": (conv, [randn(2, 2, 5), randn(5, 4), randn(5), randn(2, 3, 5)]),
    "delta-ragged": (delta, delta_inputs(2, 11, 2, 4, 3, 18)),
    "delta-square": (delta, delta_inputs(1, 5, 1, 1, 20, 20)),
    "delta-single": (delta, delta_inputs(2, 1, 1, 2, 4, 4)),
    "selective-ragged": (selective, selective_inputs(2, 11, 2, 4, 3, 5)),
    "selective-wide": (selective, selective_inputs(1, 4, 1, 2, 19, 18)),
    "attention-causal": (attention(True, 10**6, False), attention_inputs(270, 270)),
    "attention-window": (attention(True, 20, True), attention_inputs(270, 330)),
    "attention-around": (attention(False, 20, True), attention_inputs(270, 200)),
}
tensors: dict[str, Tensor] = {}
for name, (op, inputs) in cases.items():
    results = op(*(x.requires_grad_() for x in inputs))
    weights = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, inputs, weights)
    for kind, values in {"input": inputs, "gradient": gradients, "result": results, "weight": weights}.items():
        tensors |= {f"{name}.{kind}.{at}": x.detach().contiguous().clone() for at, x in enumerate(values)}
save_file(tensors, sys.argv[1])
