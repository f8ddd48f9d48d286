"""Routed experts, in each of the ways that checkpoints store them."""

from collections.abc import Sequence

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.graph.ops.experts import Balance
from stoker.graph.program import Projection, Routing, Value
from stoker.models.decoder import MLP_PARTS, Decoder
from stoker.models.module import Module

Experts = list[Sequence[Projection]]
"""The gate, up and down of each."""

ROUTER_KEYS = ("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "scoring_func", "topk_method")


def route(
    decoder: Decoder,
    x: Value,
    router: Module,
    count: int,
    routing: Routing | Balance,
    *,
    bias: bool = False,
    scales: Floats | None = None,
) -> Value:
    chosen = decoder.config.integer("num_experts_per_tok")
    if chosen > count:
        raise ModelError(f"the config routes each token to {chosen} experts of {count}")
    logits = decoder.ops.linear(x, router.projection(count, decoder.width, bias=bias, sensitive=True))
    return decoder.ops.route(logits, chosen, routing, scales)


def balanced_route(decoder: Decoder, x: Value, router: Module, biases: Floats, epsilon: float = 1e-20) -> Value:
    """DeepSeek V3's router, which most newer mixtures have. It honours `ROUTER_KEYS`."""
    config, count = decoder.config, len(biases)
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    groups, kept = config.integer("n_group", 1), config.integer("topk_group", 1)
    few = groups > 1 and (count < 2 * groups or count // groups * kept < config.integer("num_experts_per_tok"))
    if count % groups or kept > groups or few:
        raise ModelError(f"a token's experts cannot come from topk_group {kept} of n_group {groups} groups of {count}")
    balance = Balance(biases, groups, kept, epsilon if config.flag("norm_topk_prob", True) else None)
    scale = config.number("routed_scaling_factor", 1.0)
    return route(decoder, x, router, count, balance, scales=None if scale == 1 else np.full(count, scale, np.float32))


def shared_mixture(decoder: Decoder, x: Value, module: Module) -> Value:
    """DeepSeek's and GLM's: balanced experts, beside some that every token uses."""
    config = decoder.config
    count, inner = config.integer("n_routed_experts"), config.integer("moe_intermediate_size")
    routes = balanced_route(decoder, x, module / "gate", module.floats("gate.e_score_correction_bias", count))
    routed = decoder.ops.experts(
        x, routes, read_experts(module / "experts", count, decoder.width, inner), decoder.gating
    )
    return decoder.ops.add(
        routed, decoder.mlp(x, module / "shared_experts", inner * config.integer("n_shared_experts"))
    )


def read_experts(
    module: Module, count: int, width: int, inner: int, *, parts: Sequence[str] = MLP_PARTS, transposed: bool = False
) -> Experts:
    """`parts` names an expert's matrices where they are stored one by one. `transposed` is true of a fused stack."""
    if "gate_proj" in module:
        return separate_stacks(module, count, width, inner)
    if "gate_up_proj" in module:
        return fused_stacks(module, "gate_up_proj", "down_proj", count, width, inner, transposed=transposed)
    shapes = list(zip(parts, _shapes(width, inner), strict=True))
    return [[(module / f"{index}.{part}").projection(*shape) for part, shape in shapes] for index in range(count)]


def ungated_experts(module: Module, count: int, width: int, inner: int) -> Experts:
    """Each one's up is its gate too."""
    shapes = list(zip(MLP_PARTS, _shapes(width, inner), strict=True))[1:]
    if "up_proj" in module:
        ups, downs = (module.stack(part, count, *shape) for part, shape in shapes)
    else:
        ups, downs = ([(module / f"{i}.{part}").projection(*shape) for i in range(count)] for part, shape in shapes)
    return list(zip(ups, ups, downs, strict=True))


def alternating(gate_ups: Sequence[Projection], downs: Sequence[Projection]) -> Experts:
    """From matrices whose rows are a gate's and an up's in turn."""
    even = np.arange(0, gate_ups[0].weight.rows, 2)
    return [(each.take(even), each.take(even + 1), down) for each, down in zip(gate_ups, downs, strict=True)]


def separate_stacks(module: Module, count: int, width: int, inner: int, *, bias: bool = False) -> Experts:
    """As GGUF stores them."""
    stacks = (
        module.stack(part, count, *shape, bias=f"{part}_bias" if bias else None)
        for part, shape in zip(MLP_PARTS, _shapes(width, inner), strict=True)
    )
    return list(zip(*stacks, strict=True))


def fused_stacks(
    module: Module, gate_up: str, down: str, count: int, width: int, inner: int, *, transposed: bool = False
) -> Experts:
    """Each expert's gate, then its up, in one stack."""
    halves = module.stack(gate_up, count, 2 * inner, width, pieces=2, transposed=transposed)
    downs = module.stack(down, count, width, inner, transposed=transposed)
    return list(zip(halves[::2], halves[1::2], downs, strict=True))


def _shapes(width: int, inner: int) -> list[tuple[int, int]]:
    return [(inner, width), (inner, width), (width, inner)]
