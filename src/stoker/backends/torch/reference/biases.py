"""The terms that relative and sparse attention add to their scores, and the index that chooses the latter's blocks."""

import torch
from torch import Tensor

from stoker._native import PAGE_TOKENS
from stoker.backends.torch.kernels import DeviceBatch
from stoker.backends.torch.reference.attention import Bias
from stoker.graph.limits import ATTENTION_FLOATS, rows_within


def by_distance(batch: DeviceBatch, weights: Tensor, table: Tensor) -> Bias:
    """`table` is [weight, distance]."""
    count, extent = table.shape

    def bias(rows: Tensor, keys: Tensor) -> Tensor:
        distances = (batch.positions[rows][..., None] - keys)[:, :, None]
        terms = torch.unflatten(weights[rows].float(), 2, (-1, count)) @ table
        taken = terms.gather(3, distances.clamp(0, extent - 1).expand(-1, -1, terms.shape[2], -1))
        return taken.masked_fill_(distances >= extent, 0)

    return bias


def only_blocks(batch: DeviceBatch, chosen: Tensor, block: int) -> Bias:
    def bias(rows: Tensor, keys: Tensor) -> Tensor:
        own, blocks = chosen[rows], (keys // block).float().expand(-1, rows.shape[1], -1).contiguous()
        found = own.gather(2, torch.searchsorted(own, blocks).clamp_(max=own.shape[2] - 1))
        seen = (found == blocks) | (blocks >= ((batch.positions[rows] + 1) // block)[..., None])
        return torch.where(seen, 0.0, -torch.inf)[:, :, None]

    return bias


def choose_blocks(batch: DeviceBatch, q: Tensor, k: Tensor, cached: Tensor, group: int, count: int) -> Tensor:
    """`cached` is [page, block, dimension]."""
    each, size = cached.shape[1:]
    block, out = PAGE_TOKENS // each, q.new_full((len(q), count), torch.inf, dtype=torch.float32)
    for run, table in zip(batch.host_runs, batch.tables[group].long(), strict=False):
        blocks = torch.arange((run.position + run.tokens) // block, device=q.device)
        new = blocks[run.position // block :]
        cached[table[new // each], new % each] = k[(new + 1) * block - 1 + run.row - run.position].float()
        queries = rows_within(ATTENTION_FLOATS, max(1, len(blocks)) * q.shape[1] // size)
        for first in range(run.row, run.row + run.tokens, queries) if len(blocks) else ():
            rows = slice(first, min(first + queries, run.row + run.tokens))
            heads: Tensor = q[rows].float().unflatten(1, (-1, size))
            spans = blocks.split(rows_within(ATTENTION_FLOATS, size))
            scores = torch.cat([(heads @ cached[table[at // each], at % each].T).relu_().sum(1) for at in spans], 1)
            scores.masked_fill_(blocks >= (batch.positions[rows, None] + 1) // block, -1)
            # Unlike topk, a stable sort gives a tie to the earlier block.
            best, chosen = (x[:, :count] for x in scores.sort(descending=True, stable=True))
            out[rows, : chosen.shape[1]] = chosen.float().masked_fill_(best < 0, torch.inf).sort().values
    return out
