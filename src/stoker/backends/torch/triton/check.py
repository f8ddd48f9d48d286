"""Every kernel against its reference in fp32, on a real card or in Triton's interpreter.

Most shapes are small and awkward: they end in part of a tile, and reach each choice in `tiles.py`. The large ones are
real models', and too slow to interpret.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from stoker import _native
from stoker.backends.matrix import MatrixLayout
from stoker.backends.torch.kernels import Kernels, Norm, Pages
from stoker.backends.torch.reference import ReferenceKernels
from stoker.backends.torch.triton.samples import PAGE_TOKENS, Samples
from stoker.checkpoint.formats import FORMATS
from stoker.graph.program import Gating, Reach, Routing

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# One format for each layout.
LAYOUTS = sorted(
    {MatrixLayout(**_native.Matrix(name, 16, 256, False, False).layout): name for name in FORMATS}.values()
)

_GATINGS = Gating("silu"), Gating("gelu_tanh"), Gating("sigmoid"), Gating("clamped_swiglu", 0.7), Gating("gelu")
# Each is (position, tokens) for every run.
_DECODING, _DRAFTED, _MIXED = [(300, 1), (0, 1), (63, 1)], [(270, 5), (2, 2)], [(5, 1), (115, 27), (0, 2), (0, 6)]

# Draws its inputs, and gives results. The dtype is that of the kernels' activations.
Case = Callable[[Kernels, Samples, torch.dtype], Sequence[Tensor]]


def case_names(large: bool = False) -> list[str]:
    """None starts with another, so each is a prefix that picks one case."""
    return [name for name, _ in (_large_cases() if large else _cases())]


def check_kernels(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, prefix: str | tuple[str, ...] = ""
) -> dict[str, float]:
    """Each case's worst error, as a share of its largest result. It passes if that is within `TOLERANCES[dtype]`.

    `prefix` keeps only the cases whose names start with it. A large case runs only if that is its whole name.
    """
    errors = {}
    for name, case in (*_cases(), *(each for each in _large_cases() if each[0] == prefix)):
        if name.startswith(prefix):
            results = case(kernels, Samples(device, dtype), dtype)
            expected = case(ReferenceKernels(torch.float32), Samples(device, dtype), torch.float32)
            errors[name] = max(map(_error, results, expected))
    return errors


def _error(result: Tensor, expected: Tensor) -> float:
    if result.shape != expected.shape or not torch.equal(result.isfinite(), expected.isfinite()):
        return float("inf")
    result, expected = (each.float().nan_to_num(0, 0, 0) for each in (result, expected))
    return float((result - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


def _cases() -> Iterator[tuple[str, Case]]:
    for index, format in enumerate(LAYOUTS):
        yield f"embed {format}, 3 rows", partial(_embed, format)
        for rows, columns in [(1, 512), (13, 256)]:
            yield f"linear {format}, {rows} rows", partial(_linear, format, rows, 37, columns, index % 2 == 0)
    for format, rows, columns in [
        ("BF16", 2, 7),
        ("Q5_K", 9, 1024),
        ("F16", 70, 1030),
        ("Q4_K", 260, 0),
        ("NVFP4", 2, 2048),
    ]:
        yield f"linear {format}, {rows} long rows", partial(_linear, format, rows, 141, columns, True)
    for rows, gating in zip((2, 9, 70, 260, 9), _GATINGS, strict=True):
        yield f"gated_linear {gating.activation}, {rows} rows", partial(_gated_linear, rows, gating)
        yield f"gate {gating.activation} alone", partial(_gate, gating)
    for gating in (Gating("identity"), Gating("relu"), Gating("tanh", 1.0), Gating("capped_swiglu", 4.0, 0.5)):
        yield f"gate {gating.activation} alone", partial(_gate, gating)
    for routing in get_args(Routing):
        yield f"route {routing}", partial(_route, routing)
    for rows, weigh_inputs in [(1, False), (2, True), (67, True), (258, False)]:
        yield f"experts, {rows} rows", partial(_experts, rows, weigh_inputs)
    yield "dense", partial(_dense, 5, 48, 72)
    yield "sampling", partial(_sampling, 5003)
    yield "rms_norm", _norms
    yield "rope", _rope
    for name, spans, heads, size, reach, sinks, causal in [
        ("decode, wide heads", _DECODING, 8, 256, Reach(), False, True),
        ("decode, window and sinks", _DECODING, 2, 80, Reach(150), True, True),
        ("decode, latent", _DECODING[:2], 8, 576, Reach(), False, True),
        ("drafts, chunked", _DRAFTED, 14, 64, Reach(272, chunked=True), False, True),
        ("mixed, sinks", _MIXED, 6, 96, Reach(), True, True),
        ("mixed, window", _MIXED, 2, 256, Reach(7), False, True),
        ("long", [(3, 2), (70, 512), (40, 1)], 4, 16, Reach(), False, True),
        ("mixed, not causal", _MIXED, 2, 128, Reach(), False, False),
    ]:
        yield f"attention {name}", partial(_attention, spans, heads, size, reach, sinks, causal)
    for name, spans, saved in [("decode", _DECODING, [0]), ("mixed", [(9, 1), (4, 7), (0, 2), (0, 5)], [1, 5, 9, 14])]:
        snapshots = [(row, len(spans) + index) for index, row in enumerate(saved)]
        yield f"causal_conv {name}", partial(_causal_conv, spans, snapshots)
        yield f"delta_rule {name}", partial(_delta_rule, spans, snapshots, (2, 4, 96, 24))
        yield f"selective_scan {name}", partial(_delta_rule, spans, snapshots, (1, 2, 16, 16), recalls=False)
    spans, snapshots = [(7, 150), (3, 1), (0, 17)], [(69, 3), (70, 4), (167, 5)]
    yield "causal_conv prompts", partial(_causal_conv, spans, snapshots)
    yield "delta_rule prompts", partial(_delta_rule, spans, snapshots, (1, 2, 48, 40))


def _large_cases() -> Iterator[tuple[str, Case]]:
    """At the shapes of Qwen3.5-2B, of Qwen3.6-35B-A3B and of a Llama."""
    prompts, decoding = [(1500, 2000), (900, 1), (0, 47)], [(7 * index, 1) for index in range(256)]
    for rows in (1, 16, 200, 2048):
        yield f"large dense, {rows} rows", partial(_dense, rows, 8224, 2048)
        for format in ("NVFP4_PAIRS", "F8_E4M3", "Q4_K"):
            yield f"large linear {format}, {rows} rows", partial(_linear, format, rows, 4096, 4096, False)
        yield f"large experts, {rows} rows", partial(_large_experts, rows)
    yield "large sampling", partial(_sampling, 248320)
    for name, spans in (("prompts", prompts), ("decode", decoding), ("one long", [(30000, 1)])):
        for heads, size in ((8, 256), (16, 256), (8, 128), (6, 64)):
            case = partial(_attention, spans, heads, size, Reach(), False, True)
            yield f"large attention {name}, {heads} heads of {size}", case
    for name, spans, saved in (("prompts", prompts, [35, 547, 1998]), ("decode", decoding, [5])):
        snapshots = [(row, len(spans) + index) for index, row in enumerate(saved)]
        yield f"large causal_conv {name}", partial(_causal_conv, spans, snapshots, widths=(6144, 8192))
        for heads in (16, 32):
            case = partial(_delta_rule, spans, snapshots, (16, heads, 128, 128))
            yield f"large delta_rule {name}, {heads} heads", case


def _embed(format: str, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    tokens = torch.tensor([36, -1, 2], dtype=torch.int32, device=draw.device)
    out = draw.floats(3, 256) / 10
    kernels.embed(replace(draw.batch([(0, 3)]), tokens=tokens), draw.weights(format, 37, 256), 3.0, out)
    return [out]


def _linear(
    format: str, rows: int, outputs: int, columns: int, plain: bool, kernels: Kernels, draw: Samples, dtype: torch.dtype
) -> Sequence[Tensor]:
    columns += FORMATS[format].block_size
    weights = draw.weights(format, outputs, columns, scaled=not plain, biased=not plain)
    return [kernels.linear(draw.activations(rows, columns).to(dtype), weights, fp32=plain)]


def _dense(
    rows: int, outputs: int, columns: int, kernels: Kernels, draw: Samples, dtype: torch.dtype
) -> Sequence[Tensor]:
    weights, x = draw.dense(outputs, columns, biased=True), draw.activations(rows, columns).to(dtype)
    batch, out = draw.batch([(0, rows)]), draw.floats(rows, columns)
    kernels.embed(replace(batch, tokens=draw.integers(-1, outputs, rows)), weights, 3.0, out)
    return [kernels.linear(x, weights), kernels.linear(x, weights._replace(bias=None), fp32=True), out]


def _sampling(vocabulary: int, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    logits, edits, draws = draw.sampling(vocabulary)
    kernels.adjust(logits, edits)
    return [logits, torch.nn.functional.one_hot(kernels.draw(logits, draws).long(), vocabulary)]


def _gated_linear(rows: int, gating: Gating, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    gate, up = draw.weights("Q4_0", 70, 160, biased=True), draw.weights("Q8_0", 70, 160, biased=True)
    return [kernels.gated_linear(draw.activations(rows, 160).to(dtype), gate, up, gating)]


def _gate(gating: Gating, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    x = draw.activations(2, 1120).to(dtype)[:, 16:1116]
    return [kernels.gate(4 * draw.activations(2, width).to(dtype), x, gating) for width in (1, 1100)]


def _route(routing: Routing, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    chosen, shares = kernels.route(draw.floats(4, 40), 6, routing)
    return [torch.nn.functional.one_hot(chosen.long(), 40), shares]


def _experts(rows: int, weigh_inputs: bool, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    weights = draw.experts(("NVFP4_PAIRS", "NVFP4_PAIRS", "Q5_0"), 5, 96, 32, biased=weigh_inputs)
    slots = draw.floats(rows, 6).argsort(1)[:, :3].int().contiguous() - 1
    slots[slots == 2] = -1
    slots[0, 0] = 2  # a group of one
    x, shares = draw.activations(rows, 96).to(dtype), draw.floats(rows, 3).sigmoid()
    return [kernels.experts(x, slots, shares, weights, _GATINGS[3 * weigh_inputs], weigh_inputs)]


def _large_experts(rows: int, kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    weights = draw.experts(["NVFP4_PAIRS"] * 3, 24, 2048, 512, biased=False)
    slots, shares = draw.floats(rows, 24).argsort(1)[:, :8].int().contiguous(), draw.floats(rows, 8).sigmoid()
    return [kernels.experts(draw.activations(rows, 2048).to(dtype), slots, shares, weights, _GATINGS[0], False)]


def _norms(kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    x, residual = draw.activations(3, 1200).to(dtype), 1e5 * draw.floats(3, 1200)
    fused = kernels.add_rms_norm(draw.floats(3, 1200), x, 0.25, draw.floats(1200), 1e-6)
    gated = kernels.gated_norm(x[:, 16:176], x[:, 800:960], Norm(draw.floats(80), 0.1), _GATINGS[0])
    return [
        gated,
        kernels.rms_norm(x, draw.floats(80), 0.1),
        kernels.rms_norm(residual, draw.floats(1200), 1e-6),
        *fused,
    ]


def _rope(kernels: Kernels, draw: Samples, dtype: torch.dtype) -> Sequence[Tensor]:
    x = draw.activations(2, 14 * 80).to(dtype)
    normed = kernels.rope(x[:, 80:], draw.floats(2, 20), 80, False, Norm(draw.floats(80), 0.1))
    return [normed, *(kernels.rope(x, draw.floats(2, size), 80, mixed) for size in (20, 80) for mixed in (False, True))]


def _attention(
    spans: Sequence[tuple[int, int]],
    heads: int,
    size: int,
    reach: Reach,
    sinks: bool,
    causal: bool,
    kernels: Kernels,
    draw: Samples,
    dtype: torch.dtype,
) -> Sequence[Tensor]:
    batch = draw.batch(spans, padding=2, causal=causal)
    stored = torch.float32 if draw.dtype == torch.float32 else torch.float16
    pool = torch.full((batch.tables.numel(), 3, 2, PAGE_TOKENS, size), torch.nan, dtype=stored, device=draw.device)
    for table, (position, _) in zip(batch.tables[0], spans, strict=False):
        seen = torch.arange(reach.first_key(position), position, device=draw.device)
        pool[table[seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS] = draw.floats(len(seen), 3, 2, size).to(stored)
        table[: reach.first_key(position) // PAGE_TOKENS] = -1
    widths = [count * size for count in (heads, 2, 2)]
    q, k, v = draw.activations(len(batch.owners), sum(widths)).to(dtype).split(widths, 1)
    logits = 4 + draw.floats(heads) if sinks else None
    out = kernels.attention(batch, q, k, v, Pages(pool[:, 2], pool[:, 0], 0), 2 * size**-0.5, reach, logits)
    return [out[:-2], out[-2:].isfinite(), pool]


def _states(spans: Sequence[tuple[int, int]], floats: int, draw: Samples) -> tuple[Tensor, Tensor]:
    """A pool, and a layer's part of it. A new sequence's slot holds NaN."""
    pool = draw.floats(2 * len(spans), floats + 32)
    pool[[index for index, (position, _) in enumerate(spans) if position == 0]] = torch.nan
    return pool, pool[:, 16:-16]


def _causal_conv(
    spans: Sequence[tuple[int, int]],
    snapshots: Sequence[tuple[int, int]],
    kernels: Kernels,
    draw: Samples,
    dtype: torch.dtype,
    widths: tuple[int, int] = (160, 40),
) -> Sequence[Tensor]:
    batch, results = draw.batch(spans, 1, snapshots), list[Tensor]()
    for taps, width, head in zip((4, 3), widths, (32 if widths[0] < 1024 else 128, 0), strict=True):
        pool, states = _states(spans, (taps - 1) * width, draw)
        x = draw.activations(len(batch.owners), width).to(dtype)
        norm = Norm(draw.floats(width // 3 * 2 // head * head), 0.01) if head else None
        bias = None if head else draw.floats(width)
        out = kernels.causal_conv(batch, x, draw.floats(taps, width), states, norm, head, bias, bool(head))
        results += out[:-1], out[-1:].isfinite(), pool
    return results


def _delta_rule(
    spans: Sequence[tuple[int, int]],
    snapshots: Sequence[tuple[int, int]],
    shape: tuple[int, int, int, int],
    kernels: Kernels,
    draw: Samples,
    dtype: torch.dtype,
    recalls: bool = True,
) -> Sequence[Tensor]:
    batch, (key_heads, heads, key_size, value_size) = draw.batch(spans, 1, snapshots), shape
    pool, states = _states(spans, heads * key_size * value_size, draw)
    widths = key_heads * key_size, key_heads * key_size, heads * value_size, heads, heads
    q, k, v, a, b = (draw.activations(len(batch.owners), width).to(dtype) for width in widths)
    rates, biases = -draw.floats(heads).exp(), 2 * draw.floats(heads) - 3
    inputs = [q / 8, k / (8 if key_size < 64 else 16), v, a, *[b] * recalls]
    out = (kernels.delta_rule if recalls else kernels.selective_scan)(batch, inputs, key_size, rates, biases, states)
    return [out[:-1], out[-1:].isfinite(), pool]
