"""The pass behind `--quant`: weights are converted as the back end reads them."""

import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from stoker.checkpoint.formats import FORMATS, Format
from stoker.checkpoint.quantize import Target, nvfp4_scale, quantized
from stoker.checkpoint.weight import Weight
from stoker.graph.mixes import FOR_NARROW_ROWS, mixed_types, role
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.lookup import Lookup
from stoker.graph.ops.products import Embed
from stoker.graph.program import Program, Projection, Weighted

log = logging.getLogger("stoker")
_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")
_FOR_NARROW_ROWS = {"Q4_K": "Q4_0", "Q5_K": "Q5_0", "Q6_K": "Q8_0", "NVFP4": "Q4_0"}


def choose_formats(program: Program, target: Target) -> dict[str, Format]:
    """By projection name. Routers are left out, and in stoker's own mixes so are rows that no block divides.

    A table that stays on disk goes by its first shard's name, and is treated as the embeddings are.
    """
    formats = {}
    narrower = FOR_NARROW_ROWS if target.follows_llama_cpp else _FOR_NARROW_ROWS
    last_resort = ["F16"] if target.follows_llama_cpp else []
    chosen = list(_wanted(program, target))
    tables = [Projection(op.shards[0].name, op.shards[0]) for op in program.body if isinstance(op, Lookup)]
    for projection, wanted in chosen + [(table, chosen[0][1]) for table in tables]:
        candidates = (FORMATS[name] for name in (wanted, narrower.get(wanted, wanted), *last_resort))
        fitting = [format for format in candidates if projection.weight.columns % format.block_size == 0]
        if fitting:
            formats[projection.name] = fitting[0]
    return formats


def shrinks(weight: Weight, format: Format) -> bool:
    return format.row_bytes(weight.columns) < weight.format.row_bytes(weight.columns)


def report_formats(program: Program, target: Target, formats: Mapping[str, Format], rounded: Container[str]) -> None:
    """A line for each way in which the result is not what the target's name suggests. `rounded` has names."""
    narrow: dict[str, str] = {}
    converted: list[Weight] = []
    for projection, wanted in _wanted(program, target):
        weight, format = projection.weight, formats.get(projection.name)
        if format is None:
            narrow[projection.name] = f"from {wanted} to {weight.format.name}"
        elif projection.name in rounded:
            converted.append(weight)
            if format.name != wanted:
                narrow[projection.name] = f"from {wanted} to {format.name}"
    as_asked = (each.name in rounded or each.weight.format == target.format for each, _ in _wanted(program, target))
    if not target.format.quantized and all(as_asked):
        return
    if not converted:
        log.warning("No tensor would be smaller as %s, so nothing was quantised.", target.name)
    elif narrow:
        counts = ", ".join(f"{count} {change}" for change, count in Counter(narrow.values()).most_common())
        log.warning("Some tensors' rows are not whole blocks of their format, and fall back: %s.", counts)
    if again := sorted({weight.format.name for weight in converted if weight.format.quantized}):
        log.warning(
            "Quantising %s again adds to its error; the original weights give a better result.", ", ".join(again)
        )


def _wanted(program: Program, target: Target) -> Iterator[tuple[Projection, str]]:
    return mixed_types(program, target) if target.follows_llama_cpp else _own_mix(program, target.name)


def _own_mix(program: Program, target: str) -> Iterator[tuple[Projection, str]]:
    head = program.projections()[-1].weight if program.head else None
    mixtures = [op for op in program.body if isinstance(op, Experts)]
    finer = _K_QUANTS[min(_K_QUANTS.index(target) + 1, 2)] if target in _K_QUANTS else target
    for op in program.ops:
        if not isinstance(op, Weighted):
            continue
        for index, projection in enumerate(op.projections):
            if projection.sensitive:
                continue
            if projection.weight is head:
                yield projection, "Q8_0" if target == "Q8_0" else "Q6_K"
            elif isinstance(op, Embed):  # llama.cpp has no tensor scale for it
                yield projection, "Q4_K" if target == "NVFP4" else target
            elif isinstance(op, Experts):
                yield projection, finer if index % 3 == 2 and op in mixtures[len(mixtures) // 2 :] else target
            elif mixtures:  # every token passes through these few weights
                yield projection, "Q6_K" if target in _K_QUANTS else target
            else:
                yield projection, finer if role(projection) in ("values", "down") else target


def quantize_program(
    program: Program, target: Target, threads: int, *, report: bool = True, sizes_only: bool = False
) -> Program:
    """Weights that would not shrink stay as they are, and a tied head stays tied."""
    formats = choose_formats(program, target)
    rounded = [
        each for each in program.projections() if each.name in formats and shrinks(each.weight, formats[each.name])
    ]
    if report:
        report_formats(program, target, formats, {each.name for each in rounded})
    changes = {each.weight: formats[each.name] for each in rounded}
    scaled = [weight for weight, format in changes.items() if format.name == "NVFP4"]
    with ThreadPoolExecutor(threads) as pool:
        scales = dict(zip(scaled, [1.0] * len(scaled) if sizes_only else pool.map(nvfp4_scale, scaled), strict=True))
    converted = {weight: quantized(weight, format, scale=scales.get(weight)) for weight, format in changes.items()}

    def change(projection: Projection) -> Projection:
        return replace(projection, weight=converted.get(projection.weight, projection.weight))

    return program.rewrite(lambda op: [op.map(change) if isinstance(op, Weighted) else op])
