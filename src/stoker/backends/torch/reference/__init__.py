"""Every kernel in plain PyTorch, for any device. They consult the host, so no CUDA graph can hold them."""

import torch
from torch import Tensor

from stoker.backends.torch.kernels import Norm, Weights
from stoker.backends.torch.reference import attention as _attention
from stoker.backends.torch.reference import products, recurrent, rowwise, sampling
from stoker.graph.program import Gating


class ReferenceKernels:
    """`Kernels` for activations of type `dtype`."""

    capturable = False

    embed = staticmethod(products.embed)
    linear = staticmethod(products.linear)
    route = staticmethod(products.route)
    experts = staticmethod(products.experts)
    gate = staticmethod(rowwise.gate)
    rope = staticmethod(rowwise.rope)
    attention = staticmethod(_attention.attention)
    causal_conv = staticmethod(recurrent.causal_conv)
    delta_rule = staticmethod(recurrent.linear_attention)
    selective_scan = staticmethod(recurrent.linear_attention)
    adjust = staticmethod(sampling.adjust)
    draw = staticmethod(sampling.draw)

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype

    def gated_linear(self, x: Tensor, gate: Weights, up: Weights, gating: Gating) -> Tensor:
        return products.gated_linear(x, gate, up, gating)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(x, weight, epsilon).to(self.dtype)

    def add_rms_norm(self, a: Tensor, b: Tensor, scale: float, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        total = torch.add(a, b, alpha=scale)
        return total, self.rms_norm(total, weight, epsilon)

    def gated_norm(self, gates: Tensor, x: Tensor, norm: Norm, gating: Gating) -> Tensor:
        return rowwise.gate(gates, self.rms_norm(x, *norm), gating)
