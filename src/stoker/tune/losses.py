"""Runs lines through the model, and computes logits only where they have a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from stoker.tune.learner import Learner
from stoker.tune.packing import pack
from stoker.tune.terms import Encoded, Readout, Term

_LOGIT_ROWS = 256  # at 250,000 words, a quarter of a gigabyte


@dataclass(frozen=True)
class Scored:
    """`loss` is not yet weighted, and is summed over `count` predictions. Only a readout has `logits`."""

    line: int
    term: Term
    loss: Tensor
    count: int
    logits: Tensor | None = None


def passes(learner: Learner, lines: Sequence[Encoded], budget: int) -> Iterator[tuple[list[Scored], int]]:
    """Each forward pass's terms, and how many tokens it computed."""
    terms = [(each.line, term) for each in lines for term in each.terms]
    for packed in pack((term.tokens for _, term in terms), budget, learner.longest_in_tree):
        held = [(line, term) for line, term in terms if term.tokens in packed.places]
        places = [packed.places[term.tokens][list(term.positions)] for _, term in held]
        wanted = torch.as_tensor(np.concatenate(places), device=learner.device)
        states = learner.hidden_states(packed).index_select(0, wanted).split([len(each) for each in places])
        yield [_score(learner, *each, hidden) for each, hidden in zip(held, states, strict=True)], packed.tokens.size


def _score(learner: Learner, line: int, term: Term, hidden: Tensor) -> Scored:
    if isinstance(term, Readout):
        if term.label_ids is None:
            logits = learner.pointer_logits(hidden)
        else:
            logits = learner.label_logits(hidden, torch.tensor(term.label_ids, device=learner.device))
        return Scored(line, term, cross_entropy(logits, logits.new_tensor(term.target)), 1, logits)

    def loss(rows: Tensor, following: Tensor) -> Tensor:
        return cross_entropy(learner.token_logits(rows), following, reduction="sum")

    following = torch.tensor([term.tokens[each + 1] for each in term.positions], device=learner.device)
    if len(following) <= _LOGIT_ROWS:
        return Scored(line, term, loss(hidden, following), len(following))
    blocks = zip(hidden.split(_LOGIT_ROWS), following.split(_LOGIT_ROWS), strict=True)
    losses = [checkpoint(loss, *block, use_reentrant=False) for block in blocks]
    return Scored(line, term, torch.stack(losses).sum(), len(following))
