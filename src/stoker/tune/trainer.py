"""The training loop, with its dev passes and checkpoints."""

import io
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from stoker.errors import ConfigError
from stoker.tune.data import Dataset
from stoker.tune.dev import DevResult, score_dev
from stoker.tune.errors import NotFiniteError
from stoker.tune.learner import Learner, passes
from stoker.tune.meter import Show, duration, training_meter
from stoker.tune.output import CHECKPOINT, Output
from stoker.tune.saving import save_torch
from stoker.tune.schedule import Clock, lines_of_step, planned_steps, rate_factor
from stoker.tune.settings import TuneSettings
from stoker.tune.team import Team
from stoker.tune.terms import Encoded

_TERMS = ("readout", "chain", "after_chain", "reply")
logger = logging.getLogger("stoker")
_SAVE_SECONDS = 60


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


@dataclass
class Tally:
    seconds: float = 0.0
    tokens: int = 0
    computed_tokens: int = 0
    log_length: int = 0


@dataclass(frozen=True)
class Best:
    step: int
    weights: dict[str, torch.Tensor]
    dev: DevResult | None


class Trainer:
    """Every process runs the same loop on the leader's clock, and only the leader writes."""

    def __init__(
        self, learner: Learner, settings: TuneSettings, team: Team, train: Dataset, dev: Dataset | None, output: Output
    ) -> None:
        self._learner, self._settings, self._team, self._output = learner, settings, team, output
        self._train, self._dev = train, dev
        self._budget = settings.batch_tokens or (1024 if learner.device.type == "cpu" else 2048)
        self._optimizer = Optimizer(learner, settings, team, self._budget)
        self.clock, self.tally = Clock(planned_steps(settings, len(train)), settings.dev_passes), Tally()
        self._best: Best | None = None
        self._saved_at, self._lap_start = -math.inf, time.monotonic()

    def run(self) -> Best:
        """The weights that did best on the dev data, or without any the last."""
        if not self._restore():
            self._score_dev()
            if self._settings.minutes:
                self.clock.fit_to(self._settings.minutes)
        elif self._team.leads:
            logger.info("Resuming after step %d", self.clock.step)
        if self._team.leads:
            self._output.rewind_log(self.tally.log_length)
        with training_meter(self.clock.progress(), shown=self._team.leads) as show:
            while not self.clock.finished:
                self._step(show)
                if self.clock.dev_is_due:
                    self._score_dev()
                    self.clock.dev_done += 1
        if not self._dev:  # nothing has tried the last step's weights
            self._require_finite(self._optimizer.gradient([self._train.encode(0)]).loss)
        return self._best_or_current()

    def last_good(self) -> Best | None:
        """After a loss that is not finite: the best so far on the dev data, or else the checkpoint's."""
        return self._best_or_current() if self._best or self._restore() else None

    def _best_or_current(self) -> Best:
        return self._best or Best(self.clock.step, self._learner.weights(), None)

    def _restore(self) -> bool:
        """Goes back to the checkpoint, if there is one."""
        path = self._output.folder / CHECKPOINT
        data = self._team.from_leader(path.read_bytes() if self._team.leads and path.exists() else None)
        if data is None:
            if self._team.leads:
                self._output.rewind_log(0)
            return False
        try:
            state = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception as error:  # the reader's errors have no common class
            raise ConfigError(f"{path} is corrupt ({type(error).__name__}); remove it to start again") from None
        self._learner.load(state["weights"])
        self._optimizer.load(state["optimizer"])
        self.clock, self.tally = Clock(**state["clock"]), Tally(**state["tally"])
        best = state["best"]
        self._best = Best(best["step"], best["weights"], DevResult(**best["dev"])) if best else None
        self._saved_at, self._lap_start = self.tally.seconds, time.monotonic()
        return True

    def _step(self, show: Show) -> None:
        clock, settings, tally = self.clock, self._settings, self.tally
        epoch, indexes = lines_of_step(settings, len(self._train), clock.step)
        gradient = self._optimizer.gradient([self._train.encode(index, epoch) for index in indexes])
        self._require_finite(gradient.loss + gradient.norm)
        # Only now are these weights known to be good.
        every = settings.save_every
        if clock.step % every == 0 if every else tally.seconds - self._saved_at >= _SAVE_SECONDS:
            self._save()
        assert settings.learning_rate
        rate = settings.learning_rate * rate_factor(clock.progress(0.5), settings.warmup)
        self._optimizer.apply(gradient, rate)
        clock.step += 1
        clock.step_seconds += self._lap()
        self._report(gradient, epoch, rate, show)

    def _report(self, gradient: Gradient, epoch: int, rate: float, show: Show) -> None:
        clock, tally = self.clock, self.tally
        tally.tokens += gradient.tokens
        tally.computed_tokens += gradient.computed
        parts = {f"{name}_loss": loss for name, loss in gradient.parts.items() if self._settings.objective == "joint"}
        counts = {"tokens": tally.tokens, "computed_tokens": tally.computed_tokens}
        self._log(
            "step", epoch=epoch, loss=gradient.loss, **parts, learning_rate=rate, grad_norm=gradient.norm, **counts
        )
        speed = tally.tokens / clock.step_seconds
        status = (
            f"step {clock.step}, loss {gradient.loss:.3f}, {speed:,.0f} tokens/s, {duration(clock.seconds_left)} left"
        )
        show(1.0 if clock.finished else clock.progress(), status)

    def _score_dev(self) -> None:
        if not self._dev:
            return
        result = score_dev(self._learner, self._dev, self._team, self._budget)
        self._require_finite(result.metrics["nll"])
        self.clock.dev_seconds = self._lap()
        self._log("dev", **result.metrics)
        if self._team.leads:
            shown = ", ".join(f"{name} {each:.3f}" for name, each in result.metrics.items() if "_" not in name)
            logger.info("Dev at step %d: %s", self.clock.step, shown)
        best = self._best and self._best.dev
        if self.clock.step and (not best or result.metrics["nll"] < best.metrics["nll"]):
            self._best = Best(self.clock.step, self._learner.weights(), result)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise NotFiniteError(f"the loss is not finite after step {self.clock.step}")

    def _save(self) -> None:
        self._saved_at = self.tally.seconds
        if self._team.leads:
            best = self._best
            state = {
                "weights": self._learner.weights(),
                "optimizer": self._optimizer.state(),
                "clock": asdict(self.clock),
                "tally": asdict(self.tally),
                "best": best and vars(best) | {"dev": vars(best.dev)},
            }
            save_torch(self._output.folder / CHECKPOINT, state)

    def _log(self, event: str, **fields: Any) -> None:
        if self._team.leads:
            line = {"event": event, "step": self.clock.step, **fields, "seconds": round(self.tally.seconds, 3)}
            self.tally.log_length = self._output.log(line)

    def _lap(self) -> float:
        before, self._lap_start = self._lap_start, time.monotonic()
        seconds = self._team.from_leader(self._lap_start - before)
        self.tally.seconds += seconds
        return seconds
