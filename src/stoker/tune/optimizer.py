"""One step: gradients accumulated over passes and processes, clipped, and applied by AdamW."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stoker.tune.learner import Learner
from stoker.tune.losses import passes
from stoker.tune.settings import TuneSettings
from stoker.tune.team import Team
from stoker.tune.terms import Encoded

_TERMS = ("readout", "chain", "after_chain", "reply")


@dataclass(frozen=True)
class Gradient:
    """`parts` has the mean loss of each kind of term. Of the lines' `tokens`, those that they share count once in
    `computed`.
    """

    loss: float
    norm: float
    parts: dict[str, float]
    tokens: int
    computed: int


class Optimizer:
    def __init__(self, learner: Learner, settings: TuneSettings, team: Team, budget: int) -> None:
        self._learner, self._settings, self._team, self._budget = learner, settings, team, budget
        parameters = list(learner.trained.values())
        self._adam = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
        # All gradients are views of one vector, so adding them over processes, and clipping, are single operations.
        sizes = [each.numel() for each in parameters]
        self._gradient = torch.zeros(sum(sizes), device=learner.device)
        for parameter, view in zip(parameters, self._gradient.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)

    def gradient(self, lines: Sequence[Encoded]) -> Gradient:
        """Every process passes the whole step's lines."""
        self._gradient.zero_()
        mass, computed, records = sum(each.mass for each in lines), 0, []
        own = self._team.share(sorted(lines, key=lambda each: each.terms[0].tokens))
        with self._learner.without_casts():
            for scored, size in passes(self._learner, own, self._budget):
                losses = torch.stack([each.loss for each in scored])
                (losses @ losses.new_tensor([each.term.weight / mass for each in scored])).backward()
                values = zip(scored, losses.tolist(), strict=True)
                records += [(each.term.name, loss, each.term.weight, each.count) for each, loss in values]
                computed += size
        self._team.add_up(self._gradient)
        norm = torch.linalg.vector_norm(self._gradient).item()
        records, computed = self._team.gather(records), sum(self._team.gather([computed]))
        grouped = {name: [(loss, count) for its, loss, _, count in records if its == name] for name in _TERMS}
        parts = {name: sum(x for x, _ in each) / sum(n for _, n in each) for name, each in grouped.items() if each}
        tokens = sum(len(sequence) for each in lines for sequence in each.sequences)
        return Gradient(sum(loss * weight for _, loss, weight, _ in records) / mass, norm, parts, tokens, computed)

    def apply(self, gradient: Gradient, rate: float) -> None:
        if gradient.norm > self._settings.max_grad_norm:
            self._gradient.mul_(self._settings.max_grad_norm / gradient.norm)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()

    def state(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
