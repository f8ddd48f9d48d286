"""The pass behind `--lora`: low-rank updates after the linear operations that adapters touch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from stoker.checkpoint.adapter import Adapter, Update, place_of
from stoker.checkpoint.files import model_error
from stoker.checkpoint.weight import Weight
from stoker.graph.ops.products import Embed, GatedLinear, Linear, LowRank
from stoker.graph.program import Op, Program, Projection

_ROWS_COMPARED = 1024


def adapter_indexes(adapters: Iterable[Adapter]) -> dict[str, int]:
    """By digest, so that adapters with the same content share their weights and their cached prefixes."""
    return {digest: index for index, digest in enumerate(dict.fromkeys(each.digest for each in adapters))}


def adapt_program(program: Program, adapters: Sequence[Adapter]) -> Program:
    """A row of the batch takes the adapter that `adapter_indexes` numbers. Other rows keep their exact results."""
    for adapter in adapters:
        _check_updates(program, adapter)
        _check_copies(program, adapter)
    distinct = {adapter.digest: adapter for adapter in adapters}.values()

    def adapt(op: Op) -> list[Op]:
        if not isinstance(op, Linear | GatedLinear):
            return [op]
        pairs = [
            tuple(_pair(adapter.updates.get(place_of(projection.name)), projection) for adapter in distinct)
            for projection in op.projections
        ]
        if not any(map(any, pairs)):
            return [op]
        linear, *rest = op.unfused() if isinstance(op, GatedLinear) else (op,)
        outputs = zip(linear.outputs, pairs, strict=True)
        return [linear, *(LowRank((op.inputs[0], out), (out,), each) for out, each in outputs if any(each)), *rest]

    return program.rewrite(adapt) if adapters else program


def _pair(update: Update | None, base: Projection) -> tuple[Projection, Projection] | None:
    if update is None:
        return None
    scaled = replace(update.up, row_scales=np.full(update.up.rows, update.scaling, np.float32))
    up = Projection(update.up.name, scaled)
    return Projection(update.down.name, update.down), up if base.source_rows is None else up.take(base.source_rows)


def _check_updates(program: Program, adapter: Adapter) -> None:
    products = (op for op in program.ops if isinstance(op, Linear | GatedLinear))
    linears = dict.fromkeys(each for op in products for each in op.projections)  # a layer may run several times
    by_place = {place_of(each.name): each for each in linears}
    rows: Counter[str] = Counter()
    for each in linears:  # a fused module is split among several
        rows[place_of(each.name)] += each.weight.rows

    for place, update in adapter.updates.items():
        if place not in by_place:
            what = f"matches nothing in this model, starting with {update.module}"
            if ".experts" in place:
                what = f"changes {update.module}, but adapters on routed experts are not supported"
            elif by_place.keys() & adapter.updates.keys():
                what = f"changes {update.module}, which is no linear layer of this model"
            kinds = ", ".join(sorted({known.rpartition(".")[2] for known in by_place}))
            raise model_error(adapter.name, f"{what}; an adapter can change {kinds}")
        shape, expected = [update.up.rows, update.down.columns], [rows[place], by_place[place].weight.columns]
        if shape != expected:
            cause = f"was made for another model: its {update.module} has shape {shape}, and this model's {expected}"
            raise model_error(adapter.name, cause)
    for place, projection in by_place.items():
        if place not in adapter.updates and not projection.sensitive and adapter.targets(place):
            raise model_error(adapter.name, f"has no tensors for {place}, which its config targets in this model")


def _check_copies(program: Program, adapter: Adapter) -> None:
    own = {place_of(p.name): p.weight for op in program.ops if isinstance(op, Embed | Linear) for p in op.projections}
    for place, copy in adapter.copies.items():
        if not _same_but_for_rounding(copy, own[place]):
            cause = f"its {copy.name} is not the base's; an adapter that replaces or resizes {place} is not supported"
            raise model_error(adapter.name, cause)


def _same_but_for_rounding(copy: Weight, base: Weight) -> bool:
    if copy.shape != base.shape:
        return False
    # BF16 moves a row by under 0.4% of its length, and a two-bit format by about a third.
    tolerance = 0.004 if base.nbytes >= 2 * base.rows * base.columns else 0.5
    for start in range(0, base.rows, _ROWS_COMPARED):
        ours, theirs = (each.float_rows(start, min(start + _ROWS_COMPARED, base.rows)) for each in (base, copy))
        if not np.all(np.linalg.norm(ours - theirs, axis=1) <= tolerance * np.linalg.norm(ours, axis=1) + 1e-4):
            return False
    return True
