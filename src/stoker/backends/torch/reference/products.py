"""Matrix products, on weights that are unpacked a run of panels at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stoker._native import PANEL_ROWS
from stoker.backends.matrix import MatrixLayout
from stoker.backends.torch.kernels import Dense, DeviceBatch, ExpertWeights, Weights
from stoker.backends.torch.reference.rowwise import gate
from stoker.graph.limits import UNPACKED_WEIGHTS, rows_within
from stoker.graph.program import Gating, Routing

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_CODEBOOKS = {
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # doubled
    "non_linear": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


# From packed panels to plain rows. `native/weights/layout.h` describes the bytes.


def unpack(weights: Weights, first: int, last: int, dtype: torch.dtype) -> Tensor:
    """The rows of panels `first` to `last`, with their row scales: [row, column]."""
    packed = weights.packed
    start, stop = first * PANEL_ROWS, min(last * PANEL_ROWS, packed.rows)
    panels = _decode(weights, _panels(weights)[first:last])
    if packed.scales_at is None:  # floats are converted and transposed in one pass
        return panels.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)[: stop - start]
    return (panels.flatten(0, 1)[: stop - start] * row_terms(weights, packed.scales_at)[start:stop, None]).to(dtype)


def panel_runs(weights: Weights) -> Iterator[tuple[int, int]]:
    """Runs that cover the matrix, each small enough to unpack."""
    panels = -(-weights.packed.rows // PANEL_ROWS)
    run = rows_within(UNPACKED_WEIGHTS, PANEL_ROWS * weights.packed.columns)
    return ((first, min(first + run, panels)) for first in range(0, panels, run))


def take_rows(weights: Weights, rows: Tensor) -> Tensor:
    """As fp32. Each row's whole panel is decoded."""
    packed, rows = weights.packed, rows.long()
    panels = _decode(weights, _panels(weights).index_select(0, rows // PANEL_ROWS))
    taken = panels.gather(1, (rows % PANEL_ROWS)[:, None, None].expand(-1, 1, packed.columns))[:, 0].float()
    if packed.scales_at is not None:
        taken *= row_terms(weights, packed.scales_at).index_select(0, rows)[:, None]
    return taken


def row_terms(weights: Weights, at: int) -> Tensor:
    """The row scales or the biases."""
    return weights.memory[at : at + 4 * weights.packed.rows].view(torch.float32)


def _panels(weights: Weights) -> Tensor:
    packed = weights.packed
    return weights.memory[packed.panels_at : packed.grid_at].view(-1, packed.panel_bytes)


def _decode(weights: Weights, panels: Tensor) -> Tensor:
    """[panel, byte] -> [panel, row, column]"""
    layout, count = weights.packed.layout, len(panels)
    if layout.element in _FLOATS:
        return panels.view(_FLOATS[layout.element]).view(count, -1, PANEL_ROWS).transpose(1, 2)
    if layout.block == 1:
        return _e4m3(panels.view(count, -1, PANEL_ROWS).transpose(1, 2).contiguous())
    blocks = panels.view(count, -1, layout.block_bytes)
    header, body = blocks[..., : layout.header_bytes], blocks[..., layout.header_bytes :]
    if layout.element == "f8":
        values = _e4m3(body.unflatten(2, (-1, PANEL_ROWS)).permute(0, 3, 1, 2).contiguous())
        return values.mul_(header.contiguous().view(torch.float32).transpose(1, 2)[..., None]).flatten(2)
    if layout.entry:
        codes = _grid_codes(weights, header, body)
    else:
        codes = _trits(header, body) if layout.trits else _codes(layout, body)
    values = _values(layout, codes).view(count, PANEL_ROWS, blocks.shape[1], -1, layout.group)
    scales, offsets = _scales(layout, header)
    values *= scales.permute(0, 3, 1, 2)[..., None]
    if offsets is not None:
        values += offsets.permute(0, 3, 1, 2)[..., None]
    return values.flatten(2)


def _e4m3(codes: Tensor) -> Tensor:
    """Its bits, moved into an fp16, are the value over 256. Old cards and MPS have no fp8."""
    bits = codes.view(torch.int8).to(torch.int16)
    bits <<= 7
    bits &= ~0x4000
    return bits.view(torch.float16).float().mul_(256)


def _codes(layout: MatrixLayout, body: Tensor) -> Tensor:
    """[panel, block, byte] -> [panel, row, block, strip, step, 4 columns]"""
    vectors = _vectors(body, layout.bits)
    if layout.bits == 8:
        return vectors.contiguous().view(torch.int8)
    if layout.bits == 6:
        a, b, c = vectors.contiguous().view(torch.int32).unflatten(-2, (2, 3)).unbind(-2)
        return torch.stack([a, b, c, a >> 2 ^ b >> 4 ^ c >> 6], -2).flatten(-3, -2).view(torch.uint8) & 63
    low = layout.low_bits
    codes = _plane(vectors[..., :low, :], low)
    if layout.bits > low:
        codes |= _plane(vectors[..., low:, :], layout.bits - low) << low
    return codes << 1 if layout.bits == 1 else codes


def _trits(header: Tensor, body: Tensor) -> Tensor:
    """As `_codes` gives them."""
    fractions = _vectors(body, 1).int() ^ 128
    early = torch.cat([(fractions * 3**step & 255) * 3 >> 8 for step in range(5)], -2)
    late = _plane(_vectors(header[..., 2 * PANEL_ROWS :], 3), 2).unflatten(-2, (3, 4)).transpose(-3, -2)
    return torch.cat([early.byte(), late.flatten(3, 4)], -2)


def _grid_codes(weights: Weights, header: Tensor, body: Tensor) -> Tensor:
    """As `_codes` gives them."""
    layout, at = weights.packed.layout, weights.packed.grid_at
    split, count = layout.plain_strips * 16 * PANEL_ROWS, 8 // layout.entry
    vectors = _vectors(body[..., split:], layout.bits)
    indices = vectors[..., :count, :].int().flatten(3)
    if layout.high_bits:
        fields = header.unflatten(2, (-1, PANEL_ROWS))[:, :, 2 * layout.halves + layout.scale_bytes :]
        indices |= _plane(fields.permute(0, 3, 1, 2)[..., None], layout.high_bits)[..., 0].int() << 8
    grid = weights.memory[at : at + layout.grid_bytes].view(-1, 4)
    entries = grid.index_select(0, indices.flatten()).view(*vectors.shape[:4], -1, 4)
    codes = _plane(entries, 4) if layout.entry == 8 else entries
    if layout.bits > count:
        signs = _plane(vectors[..., count:, :], 1).unflatten(-2, (2, 4)).transpose(-3, -2).flatten(-3, -2)
        codes |= signs << 3
    return torch.cat([_plane(_vectors(body[..., :split], 4), 4), codes], 3) if split else codes


def _vectors(strips: Tensor, count: int) -> Tensor:
    """[panel, block, byte] -> [panel, row, block, strip, vector, 4]"""
    vectors: Tensor = strips.unflatten(2, (-1, count, PANEL_ROWS, 4))
    return vectors.permute(0, 4, 1, 2, 3, 5)


def _plane(vectors: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=vectors.device)[:, None]
    codes = vectors.contiguous().unsqueeze(-2) >> shifts
    codes &= (1 << bits) - 1
    return codes.flatten(-3, -2)


def _values(layout: MatrixLayout, codes: Tensor) -> Tensor:
    if layout.codebook != "none":
        signed = [sign * magnitude for sign in (1, -1) for magnitude in layout.magnitudes.to_bytes(8, "little")]
        book = torch.tensor(_CODEBOOKS.get(layout.codebook, signed), dtype=torch.float32)
        return book.to(codes.device, non_blocking=codes.is_cuda).index_select(0, codes.flatten().int())
    # Where there are offsets, the bias only serves the CPU's integer sums.
    return codes.float() if layout.offsets or not layout.bias else codes.float().sub_(layout.bias)


def _scales(layout: MatrixLayout, header: Tensor) -> tuple[Tensor, Tensor | None]:
    """Scales and offsets, each [panel, block, group or 1, row]."""
    split = 2 * PANEL_ROWS * layout.halves
    fields = header[..., split:].unflatten(2, (layout.bytes, PANEL_ROWS))
    if layout.scales == "e8m0":
        return (fields.int() << 23).view(torch.float32) * 0.5, None
    if layout.scales == "e4m3":
        return _e4m3(fields.contiguous()) * 0.5, None
    halves = header[..., :split].contiguous().view(torch.float16).float().unflatten(2, (layout.halves, PANEL_ROWS))
    first, second = halves[:, :, :1], halves[:, :, 1:]
    match layout.scales:
        case "half_offset":
            return first, second
        case "half_zero":
            return first, -first * fields
        case "signed":
            return first * fields.contiguous().view(torch.int8), None
        case "nibbles":
            return first * (fields & 15), -second * (fields >> 4)
        case "odd":
            return first * (2 * _plane(fields[:, :, : layout.scale_bytes], 4) + 1) / layout.divisor, None
        case "six_bit":
            scales, least, low = fields.split(4, dim=2)
            scales = torch.cat([scales & 63, (low & 15) | (scales >> 2 & 48)], 2)
            least = torch.cat([least & 63, (low >> 4) | (least >> 2 & 48)], 2)
            return first * scales, -second * least
    return first, None


def embed(batch: DeviceBatch, table: Weights | Dense, scale: float, out: Tensor) -> None:
    run = rows_within(UNPACKED_WEIGHTS, PANEL_ROWS * out.shape[1])
    for tokens, rows in zip(batch.tokens.split(run), out.split(run), strict=True):
        known = tokens.clamp(min=0)
        taken = table.matrix.index_select(0, known).float() if isinstance(table, Dense) else take_rows(table, known)
        rows.copy_(torch.where(tokens[:, None] < 0, rows, taken * scale))


def dense_linear(x: Tensor, weights: Dense, fp32: bool) -> Tensor:
    matrix, bias = weights
    if not fp32 and x.dtype == matrix.dtype:
        return functional.linear(x, matrix, bias)
    if not (x.is_cpu or x.is_mps) and x.dtype == matrix.dtype:  # only cuBLAS gives fp32 sums of narrower inputs
        out = torch.mm(x, matrix.T, out_dtype=torch.float32)
    else:
        out, x = x.new_empty((len(x), len(matrix)), dtype=torch.float32), x.float()
        run = rows_within(UNPACKED_WEIGHTS, matrix.shape[1])
        for part, rows in zip(out.split(run, 1), matrix.split(run), strict=True):
            part.copy_(x @ rows.float().T)
    return out if bias is None else out.add_(bias)


def linear(x: Tensor, weights: Weights | Dense, fp32: bool = False) -> Tensor:
    if isinstance(weights, Dense):
        return dense_linear(x, weights, fp32)
    out = x.new_empty((len(x), weights.packed.rows), dtype=torch.float32 if fp32 else x.dtype)
    if not x.is_cuda:  # only cuBLAS gives fp32 sums of narrower inputs
        x = x.to(out.dtype)
    for first, last in panel_runs(weights):
        out[:, first * PANEL_ROWS : last * PANEL_ROWS] = _product(x, weights, first, last, out.dtype)
    return out


def gated_linear(x: Tensor, gates: Weights, up: Weights, gating: Gating) -> Tensor:
    out = x.new_empty((len(x), gates.packed.rows))
    for first, last in panel_runs(gates):
        halves = (_product(x, each, first, last, x.dtype) for each in (gates, up))
        out[:, first * PANEL_ROWS : last * PANEL_ROWS] = gate(next(halves), next(halves), gating)
    return out


def _product(x: Tensor, weights: Weights, first: int, last: int, dtype: torch.dtype) -> Tensor:
    """The outputs of panels `first` to `last`."""
    columns = unpack(weights, first, last, x.dtype).T
    sums = torch.mm(x, columns) if dtype == x.dtype else torch.mm(x, columns, out_dtype=dtype)
    if weights.packed.biases_at is not None:
        sums += row_terms(weights, weights.packed.biases_at)[first * PANEL_ROWS : last * PANEL_ROWS]
    return sums


def route(logits: Tensor, count: int, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    # Unlike topk, a stable sort gives a tie to the lower index.
    best, chosen = (each[:, :count] for each in logits.sort(dim=-1, descending=True, stable=True))
    if routing == "sigmoid":
        shares = best.sigmoid()
    elif routing == "softmax_of_all":
        shares = (best - logits.logsumexp(-1, keepdim=True)).exp()
    else:
        shares = best.softmax(-1)
    return chosen.int().contiguous(), shares.contiguous()


def experts(
    x: Tensor, slots: Tensor, shares: Tensor, weights: ExpertWeights, gating: Gating, weigh_inputs: bool
) -> Tensor:
    """Waits for the device once, to learn which experts are used."""
    out = torch.zeros_like(x, dtype=torch.float32)
    ordered, uses = slots.flatten().sort(stable=True)
    used, starts, counts = np.unique(ordered.tolist(), return_index=True, return_counts=True)
    all_rows, all_shares = uses // slots.shape[1], shares.flatten().index_select(0, uses)[:, None]
    for slot, start, count in zip(used.tolist(), starts.tolist(), counts.tolist(), strict=True):
        if slot < 0:
            continue
        rows, share = all_rows[start : start + count], all_shares[start : start + count]
        gates, up, down = (Weights(part, weights.blobs[slot]) for part in (weights.gate, weights.up, weights.down))
        inputs = x.index_select(0, rows)
        if weigh_inputs:
            inputs = (inputs * share).to(x.dtype)
        results = linear(gated_linear(inputs, gates, up, gating), down, fp32=True)
        out.index_add_(0, rows, results if weigh_inputs else results.mul_(share))
    return out
