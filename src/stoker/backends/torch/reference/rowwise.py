"""Norms, activations and rope. Each computes in fp32 and rounds once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels import Norm
from stoker.graph.program import Activation, Gating


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """As fp32."""
    runs: Tensor = x.float().unflatten(1, (-1, len(weight)))
    scales = runs.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (runs * scales).mul_(weight).flatten(1)


def activate(x: Tensor, activation: Activation, limit: float = 0.0) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(x)
        case "gelu":  # on some CPUs, PyTorch's fused kernel takes a coarser error function
            return x * torch.special.ndtr(x) if x.is_cpu and x.dtype == torch.float32 else functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "sigmoid":
            return x.sigmoid()
        case "relu":
            return x.relu()
        case "identity":
            return x
        case "tanh":
            return (x / limit).tanh_().mul_(limit)
        case "signed_sqrt":
            return x.abs().clamp_(min=1e-6).sqrt_().mul_(x.sign())


def gate(gates: Tensor, x: Tensor, gating: Gating) -> Tensor:
    active, up = gates.float(), x
    if gating.activation == "clamped_swiglu":
        active = active.clamp(max=gating.limit)
        active *= (active * 1.702).sigmoid_()
        up = x.float().clamp(-gating.limit, gating.limit).add_(1)
    elif gating.activation == "capped_swiglu":
        active = activate(active, "tanh", gating.limit).mul_(active.sigmoid())
        up = activate(x.float(), "tanh", gating.up_limit)
    else:
        active = activate(active, gating.activation, gating.limit)
    active = active * up
    return active.to(x.dtype)


def clip_length(x: Tensor, size: int, limit: float) -> Tensor:
    runs: Tensor = x.float().unflatten(1, (-1, size))
    factors: Tensor = (limit / (runs.norm(dim=-1, keepdim=True) + 1e-6)).clamp_(max=1)
    return (runs * factors).flatten(1).to(x.dtype)


def softmax_mix(inputs: Sequence[Tensor], query: Tensor) -> Tensor:
    stacked = torch.stack(list(inputs), 1).float()
    return ((stacked @ query).softmax(-1)[:, None] @ stacked)[:, 0]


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
