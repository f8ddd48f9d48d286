"""Attention for a long run of a prompt, on PyTorch's FlashAttention. It reads the host's runs, so no graph holds it."""

import torch
from torch import Tensor

from stoker.backends.torch.kernels import Pages, Run
from stoker.graph.limits import GATHERED_KEYS, rows_within


def attend(out: Tensor, inputs: tuple[Tensor, ...], run: Run, table: Tensor, pages: Pages, scale: float) -> None:
    """Fills the run's rows of `out`: from its own keys, and then from those in the cache, a bounded span at a time."""
    _, kv_heads, page_tokens, size = pages.keys.shape
    target, q, k, v = (
        x[run.row : run.row + run.tokens].unflatten(1, (-1, size)).transpose(0, 1) for x in (out, *inputs)
    )
    mixed, log_sum = _flash(q, k, v, run.causal, scale)
    mixed = mixed.float() if run.position else mixed
    span = page_tokens * rows_within(GATHERED_KEYS, kv_heads * page_tokens * size)
    for start in range(0, run.position, span):
        count = min(span, run.position - start)
        numbers = table[start // page_tokens : -(-(start + count) // page_tokens)]
        k, v = (_gathered(cache, numbers, q.dtype)[:, :count] for cache in (pages.keys, pages.values))
        more, own_log_sum = _flash(q, k, v, False, scale)
        share = (own_log_sum - log_sum).sigmoid()[..., None]
        mixed.mul_(1 - share).addcmul_(more, share)
        log_sum = torch.logaddexp(log_sum, own_log_sum)
        del k, v, more
    target.copy_(mixed)


def _gathered(cache: Tensor, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """[KV head, key, dimension]"""
    return cache.index_select(0, numbers).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The public function does not give the logarithm of each query's sum, with which spans are joined."""
    aten = torch.ops.aten
    kernel = aten._scaled_dot_product_flash_attention_for_cpu if q.is_cpu else aten._scaled_dot_product_flash_attention
    mixed, log_sum, *_ = kernel(q[None], k[None], v[None], is_causal=bool(causal), scale=scale)
    return mixed[0], log_sum[0]
