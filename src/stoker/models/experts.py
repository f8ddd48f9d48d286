"""Routed experts, in each of the ways that checkpoints store them."""

from collections.abc import Sequence

from stoker.errors import ModelError
from stoker.graph.program import Projection, Routing, Value
from stoker.models.decoder import Decoder
from stoker.models.module import Module

Experts = list[Sequence[Projection]]
"""The gate, up and down of each."""

PARTS = ("gate_proj", "up_proj", "down_proj")


def route(decoder: Decoder, x: Value, router: Module, count: int, routing: Routing, *, bias: bool = False) -> Value:
    chosen = decoder.config.integer("num_experts_per_tok")
    if chosen > count:
        raise ModelError(f"the config routes each token to {chosen} experts of {count}")
    logits = decoder.ops.linear(x, router.projection(count, decoder.width, bias=bias, sensitive=True))
    return decoder.ops.route(logits, chosen, routing)


def read_experts(
    module: Module, count: int, width: int, inner: int, *, parts: Sequence[str] = PARTS, transposed: bool = False
) -> Experts:
    """`parts` names an expert's matrices where they are stored one by one. `transposed` is true of a fused stack."""
    if "gate_proj" in module:
        return separate_stacks(module, count, width, inner)
    if "gate_up_proj" in module:
        return fused_stacks(module, "gate_up_proj", "down_proj", count, width, inner, transposed=transposed)
    shapes = list(zip(parts, _shapes(width, inner), strict=True))
    return [[(module / f"{index}.{part}").projection(*shape) for part, shape in shapes] for index in range(count)]


def separate_stacks(module: Module, count: int, width: int, inner: int, *, bias: bool = False) -> Experts:
    """As GGUF stores them."""
    stacks = (
        module.stack(part, count, *shape, bias=f"{part}_bias" if bias else None)
        for part, shape in zip(PARTS, _shapes(width, inner), strict=True)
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
