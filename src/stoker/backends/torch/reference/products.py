"""Matrix products, on weights that are unpacked a run of panels at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stoker._native import PANEL_ROWS
from stoker.backends.torch.kernels import Dense, DeviceBatch, ExpertWeights, Weights
from stoker.backends.torch.reference.rowwise import gate
from stoker.backends.torch.reference.unpack import panel_runs, row_terms, take_rows, unpack
from stoker.graph.program import Gating, Routing
from stoker.planning.limits import UNPACKED_WEIGHTS, rows_within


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
