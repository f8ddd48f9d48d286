"""Paged attention in fp32, a bounded span of keys at a time. Sequences that decode go through it together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.backends.torch.kernels import DeviceBatch, Pages, Run
from stoker.graph.limits import ATTENTION_FLOATS, ATTENTION_QUERIES, rows_within
from stoker.graph.program import Reach

_HIDDEN = -1e30  # finite, so that a span in which a query sees nothing gives no NaN

Bias = Callable[[Tensor, Tensor], Tensor]
"""From rows [member, query] and keys' positions [member, 1, key], terms [member, query, head or 1, key] of scores."""


def attention(
    batch: DeviceBatch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Pages,
    scale: float,
    reach: Reach,
    sinks: Tensor | None,
    bias: Bias | None = None,
) -> Tensor:
    """`sinks` may differ from row to row."""
    out, runs = torch.zeros_like(q), batch.host_runs
    live = sum(run.tokens for run in runs)
    if not live:
        return out
    _store(batch, k[:live], v[:live], pages)

    def attend(members: Sequence[Run], rows: Tensor) -> None:
        """`rows` is [member, query]."""
        queries = q.index_select(0, rows.flatten()).float().mul_(scale).view(*rows.shape, -1)
        mixed = _attend(batch, queries, rows, _pages_seen(members, reach, pages), pages, reach, sinks, bias)
        out.index_copy_(0, rows.flatten(), mixed.flatten(0, 1).to(out.dtype))

    # Those of like length go together, since a group computes as many pages as its longest member.
    decoding = sorted((run for run in runs if run.tokens == 1), key=lambda run: run.position)
    if decoding:
        rows = torch.tensor([[run.row] for run in decoding], device=q.device)
        start = 0
        for stop in range(1, len(decoding) + 1):
            if stop == len(decoding) or decoding[stop].position > 4 * decoding[start].position + 1024:
                attend(decoding[start:stop], rows[start:stop])
                start = stop
    for run in runs:
        for start in range(0, run.tokens if run.tokens > 1 else 0, ATTENTION_QUERIES):
            count = min(ATTENTION_QUERIES, run.tokens - start)
            part = run._replace(position=run.position + start, tokens=count if run.causal else run.tokens - start)
            attend([part], torch.arange(run.row + start, run.row + start + count, device=q.device)[None])
    return out


def _store(batch: DeviceBatch, k: Tensor, v: Tensor, pages: Pages) -> None:
    _, heads, page_tokens, size = pages.keys.shape
    owners, positions = batch.owners[: len(k)].long(), batch.positions[: len(k)].long()
    numbers = batch.tables[pages.group][owners, positions // page_tokens].long()
    for cache, new in ((pages.keys, k), (pages.values, v)):
        cache.transpose(1, 2).index_put_((numbers, positions % page_tokens), new.view(-1, heads, size).to(cache.dtype))


def _pages_seen(runs: Sequence[Run], reach: Reach, pages: Pages) -> int:
    size = pages.keys.shape[2]
    return max((run.position + run.tokens - 1) // size - reach.first_key(run.position) // size + 1 for run in runs)


def _key_ranges(batch: DeviceBatch, rows: Tensor, reach: Reach) -> tuple[Tensor, Tensor]:
    """The first key that each row sees, and the one after its last."""
    positions = batch.positions[rows]
    _, tokens, start, _, _, causal = batch.runs[batch.owners[rows].long()].unbind(-1)
    stops = torch.where(causal > 0, positions + 1, start + tokens)
    if not reach.window:
        return torch.zeros_like(positions), stops
    return positions - positions % reach.window if reach.chunked else (positions - reach.window + 1).clamp(min=0), stops


def _attend(
    batch: DeviceBatch,
    queries: Tensor,
    rows: Tensor,
    count: int,
    pages: Pages,
    reach: Reach,
    sinks: Tensor | None,
    bias: Bias | None,
) -> Tensor:
    """[member, query, width], over `count` pages from each member's first."""
    members, tokens, width = queries.shape
    _, kv_heads, page_tokens, size = pages.keys.shape

    def by_kv_head(x: Tensor) -> Tensor:
        """[member, query, head, any] -> [member, KV head, query and head, any]"""
        return torch.unflatten(x, 2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)

    queries = by_kv_head(queries.view(members, tokens, -1, size))
    firsts, stops = _key_ranges(batch, rows, reach)
    table = batch.tables[pages.group].index_select(0, batch.owners[rows[:, 0]])
    largest = queries.new_full((*queries.shape[:3], 1), _HIDDEN)
    total, mixed = torch.zeros_like(largest), torch.zeros_like(queries)
    span = rows_within(ATTENTION_FLOATS, members * page_tokens * max(kv_heads * size, tokens * width // size))
    for start in range(0, count, span):
        places = firsts[:, :1] // page_tokens + torch.arange(start, min(start + span, count), device=rows.device)
        numbers = table.gather(1, places.clamp(max=table.shape[1] - 1)).clamp(min=0)
        keys_at = (places[..., None] * page_tokens + torch.arange(page_tokens, device=rows.device)).view(members, 1, -1)
        unseen = (keys_at < firsts[..., None]) | (keys_at >= stops[..., None])  # [member, query, key]

        scores = queries @ _gather(pages.keys, numbers).transpose(2, 3)
        if bias:
            scores += by_kv_head(bias(rows, keys_at).expand(-1, -1, width // size, -1))
        scores.unflatten(2, (tokens, -1)).masked_fill_(unseen[:, None, :, None], -torch.inf)
        previous, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        scores.sub_(largest).exp_()
        fading = (previous - largest).exp_()
        total = total * fading + scores.sum(-1, keepdim=True)
        # What was never written may be NaN, which a weight of zero would not cancel.
        values = _gather(pages.values, numbers).masked_fill_(unseen.all(1)[:, None, :, None], 0)
        mixed.mul_(fading).add_(scores @ values)
        del scores, values
    if sinks is not None:
        own = sinks.expand(members, tokens, -1) if sinks.ndim == 1 else sinks[rows].float()
        total += (by_kv_head(own[..., None]) - largest).exp()
    return torch.unflatten(mixed.div_(total), 2, (tokens, -1)).transpose(1, 2).reshape(members, tokens, width)


def _gather(cache: Tensor, numbers: Tensor) -> Tensor:
    """[member, KV head, key, dimension]"""
    taken = cache[numbers.long()].transpose(1, 2)
    return taken.to(torch.float32, memory_format=torch.contiguous_format).flatten(2, 3)
