"""The short convolution and linear attention. Sequences that decode go together, and prompts go in chunks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.kernels import DeviceBatch, Norm, Run
from stoker.backends.torch.reference.rowwise import rms_norm
from stoker.graph.limits import DELTA_STATE_FLOATS, DELTA_TOKENS, rows_within


class _Decoding:
    """Runs of one token."""

    def __init__(self, batch: DeviceBatch, runs: Sequence[Run]) -> None:
        device, index_of = batch.tokens.device, {run.row: index for index, run in enumerate(runs)}
        described = torch.tensor([(run.row, run.state, run.position) for run in runs], device=device)
        self.rows, self._slots, self._positions = described.T.contiguous()
        self._snapshots = [(index_of[row], slot) for row, slot in batch.host_snapshots if row in index_of]

    def load(self, states: Tensor) -> Tensor:
        return states[self._slots].masked_fill_(self._positions[:, None] == 0, 0)

    def save(self, states: Tensor, new: Tensor) -> None:
        states.index_put_((self._slots,), new)
        for index, slot in self._snapshots:
            states[slot].copy_(new[index])


def _decoding(batch: DeviceBatch, states: Tensor) -> Iterator[_Decoding]:
    runs = [run for run in batch.host_runs if run.tokens == 1]
    most = rows_within(DELTA_STATE_FLOATS, max(1, states.shape[1]))
    return (_Decoding(batch, runs[start : start + most]) for start in range(0, len(runs), most))


def resumed_runs(
    batch: DeviceBatch, states: Tensor, shortest: int
) -> Iterator[tuple[Run, Tensor, list[tuple[int, int]]]]:
    """Each run of at least `shortest` tokens, a copy of its state, and the (row, slot) of every state to save.

    The last of those is its own, after its last row.
    """
    for run in batch.host_runs:
        if run.tokens >= shortest:
            last, state = run.row + run.tokens - 1, states[run.state]
            saves = [(row, slot) for row, slot in batch.host_snapshots if run.row <= row <= last]
            yield run, state.clone() if run.position else torch.zeros_like(state), [*saves, (last, run.state)]


def causal_conv(
    batch: DeviceBatch,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    norm: Norm | None = None,
    head_size: int = 0,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    out, kept, width = torch.zeros_like(x), len(taps) - 1, x.shape[1]

    def finish(total: Tensor) -> Tensor:
        total = total if bias is None else total.add_(bias)
        return functional.silu(total, inplace=True) if silu else total

    for group in _decoding(batch, states):
        earlier = group.load(states).view(len(group.rows), kept, width)
        window = torch.cat([earlier, x.index_select(0, group.rows).float()[:, None]], 1)
        out.index_copy_(0, group.rows, finish((window * taps).sum(1)).to(x.dtype))
        group.save(states, window[:, 1:].flatten(1))
    for run, state, saves in resumed_runs(batch, states, shortest=2):
        inputs = torch.cat([state.view(kept, width), x[run.row : run.row + run.tokens].float()])
        total = inputs[kept:] * taps[kept]
        for tap in range(kept):
            total.addcmul_(inputs[tap : tap + run.tokens], taps[tap])
        out[run.row : run.row + run.tokens].copy_(finish(total))
        for row, slot in saves:
            states[slot].copy_(inputs[row + 1 - run.row :][:kept].flatten())
        del inputs, total
    if norm:
        heads = out[:, : len(norm.weight)]
        heads.copy_(rms_norm(heads, norm.weight.new_ones(head_size), norm.epsilon).mul_(norm.weight))
    return out


def linear_attention(
    batch: DeviceBatch, inputs: Sequence[Tensor], key_size: int, rates: Tensor, biases: Tensor, states: Tensor
) -> Tensor:
    """The gated delta rule or, with no b, the selective scan, which writes without first recalling."""
    q, k, v, a, *b = inputs
    out, heads = torch.zeros_like(v), len(rates)
    times, recalls = functional.softplus(a.float() + biases), bool(b)
    decays, betas = rates * times, b[0].float().sigmoid() if recalls else times

    def by_head(rows: Tensor | slice) -> tuple[Tensor, ...]:
        """q, k and v as [row, value head, dimension], then the logs of the decays and the betas."""
        shared = (each[rows].float().unflatten(1, (-1, 1, key_size)) for each in (q, k))
        own = (each.expand(-1, -1, heads // each.shape[1], -1).flatten(1, 2) for each in shared)
        return *own, v[rows].float().unflatten(1, (heads, -1)), decays[rows, :, None], betas[rows, :, None]

    for group in _decoding(batch, states):
        state = group.load(states).unflatten(1, (heads, key_size, -1))
        out.index_copy_(0, group.rows, _one_token(recalls, state, *by_head(group.rows)).flatten(1).to(out.dtype))
        group.save(states, state.flatten(1))
    for run, state, saves in resumed_runs(batch, states, shortest=2):
        state, start = state.view(heads, key_size, -1), run.row
        for row, slot in saves:
            for first in range(start, row + 1, DELTA_TOKENS):
                rows = slice(first, min(first + DELTA_TOKENS, row + 1))
                mixed = _chunk(recalls, state, *(each.transpose(0, 1) for each in by_head(rows)))
                out[rows].copy_(mixed.transpose(0, 1).flatten(1))
            states[slot].copy_(state.flatten())
            start = row + 1
    return out


def _one_token(recalls: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
    state *= decays.exp()[..., None]
    change = (v - (k[:, :, None] @ state)[:, :, 0] if recalls else v) * betas
    state.addcmul_(k[..., None], change[:, :, None])
    return (q[:, :, None] @ state)[:, :, 0]


def _chunk(recalls: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
    """Inputs are [head, token, dimension]. Each token's change to the state is linear in the earlier tokens'."""
    # Summing each stretch by itself, as a difference of two long sums would lose a small one beside a large.
    between = decays.expand(-1, -1, decays.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = decays.cumsum(1).exp()
    changes = (v - k @ state * since_start if recalls else v) * betas
    if recalls:
        overlaps = (k @ k.mT * between * betas).tril(-1)
        changes = torch.linalg.solve_triangular(overlaps, changes, upper=False, unitriangular=True)
    mixed = q @ state * since_start + (q @ k.mT * between) @ changes
    state.mul_(since_start[:, -1:]).add_((k * between[:, -1, :, None]).mT @ changes)
    return mixed
