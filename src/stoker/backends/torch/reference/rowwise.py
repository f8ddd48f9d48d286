"""Norms, activations and rope. Each computes in fp32 and rounds once."""

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels import Norm
from stoker.graph.program import Gating


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """As fp32."""
    runs: Tensor = x.float().unflatten(1, (-1, len(weight)))
    scales = runs.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (runs * scales).mul_(weight).flatten(1)


def gate(gates: Tensor, x: Tensor, gating: Gating) -> Tensor:
    active, up = gates.float(), x
    match gating.activation:
        case "silu":
            active = functional.silu(active)
        case "gelu":
            active = active * torch.special.ndtr(active)
        case "gelu_tanh":
            active = functional.gelu(active, approximate="tanh")
        case "sigmoid":
            active = active.sigmoid()
        case "clamped_swiglu":
            active = active.clamp(max=gating.limit)
            active *= (active * 1.702).sigmoid_()
            up = x.float().clamp(-gating.limit, gating.limit).add_(1)
    active = active * up
    return active.to(x.dtype)


def rope(x: Tensor, angles: Tensor, head_size: int, interleaved: bool, norm: Norm | None = None) -> Tensor:
    if norm:
        return rope(rms_norm(x, *norm), angles, head_size, interleaved).to(x.dtype)
    pairs = angles.shape[1] // 2
    cosines, sines = angles[:, None, :pairs], angles[:, None, pairs:]
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    heads: Tensor = x.unflatten(1, (-1, head_size))
    first, second = (heads[..., half] for half in halves)
    out = heads.clone()
    out[..., halves[0]] = torch.addcmul(first * cosines, second, sines, value=-1)
    out[..., halves[1]] = torch.addcmul(second * cosines, first, sines)
    return out.flatten(1)
