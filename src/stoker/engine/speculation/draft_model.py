"""Guesses from a smaller model. It draws with the request's own settings and uniforms, so it tends to draw alike."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from stoker.backends.runner import Batch, Chunk, Readout, Runner
from stoker.engine.cache.blocks import Cache
from stoker.engine.choice import Choice
from stoker.engine.speculation.costs import Median
from stoker.engine.speculation.draft_cache import DraftCache
from stoker.engine.speculation.drafter import Rate
from stoker.errors import EngineError

log = logging.getLogger("stoker")

_PRIOR = 0.8
_HORIZON = 256  # tokens of a reply, at most, over which catching up must pay for itself
# Only drafting shows whether drafting pays. A trial is of about so many guesses, and gets this share of the time.
_TRIAL_ROUNDS, _TRIAL_SHARE = 8, 0.01


class DraftModel:
    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        context: int,
        step_tokens: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.runner, self.shadows = runner, DraftCache(cache, runner.vocab_size)
        self._context, self._step_tokens, self._clock = context, step_tokens, clock
        self._rate = Rate()
        self._rates: defaultdict[Choice, Rate] = defaultdict(Rate)
        self._step_seconds: defaultdict[int, Median] = defaultdict(Median)  # by bit length of the sequences' number
        self._token_seconds = Median()
        self._credit = 0.0
        self._failed = False

    def chances(self, choice: Choice, most: int) -> list[float]:
        self._learn(choice)
        if choice in self.shadows.refused:
            return []
        return [self._rates[choice].given(self._rate.given(_PRIOR))] * min(most, self._context - len(choice.tokens))

    def round_seconds(self, choices: list[Choice]) -> float:
        seconds = self._step_seconds[len(choices).bit_length()].value
        for choice in choices:  # a round is worth about two tokens
            horizon = min(_HORIZON, choice.task.max_tokens - choice.generated)
            seconds += 2 * self._token_seconds.value * (self.shadows.behind(choice) - 1) / horizon
        return seconds

    def draft(self, counts: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        try:
            self._guess(counts)
        except EngineError:
            raise
        except Exception as error:  # guesses are never needed
            log.log(logging.DEBUG if self._failed else logging.WARNING, "The draft model failed to run: %r", error)
            self._failed = True
            for choice in counts:
                self.shadows.close(choice, reusable=False)
                self.shadows.refused.add(choice)
        return {choice: choice.retract() for choice in counts}

    def passed_over(self, choices: list[Choice], seconds: float) -> None:
        self._credit += _TRIAL_SHARE * seconds
        trial = _TRIAL_ROUNDS * (self._step_seconds[len(choices).bit_length()].value + seconds / 4)
        if self._credit >= trial and self._credit >= trial + self._token_seconds.value * sum(
            map(self.shadows.behind, choices)
        ):
            self._credit, self._rate = 0.0, Rate()
            self._rates.clear()
            self._step_seconds.clear()

    def forget(self, choice: Choice) -> None:
        self._learn(choice)
        self._rates.pop(choice, None)
        if choice not in self.shadows.refused:
            self.shadows.refused.clear()
        self.shadows.close(choice)

    def flush_cache(self) -> None:
        self.shadows.cache.flush()

    def _learn(self, choice: Choice) -> None:
        for hit in self.shadows.settle(choice):
            self._rates[choice].record(hit)
            self._rate.record(hit)

    def _guess(self, counts: Mapping[Choice, int]) -> None:
        """Leaves the guesses in each choice. A long prompt takes several calls to catch up with."""
        chunks: dict[Choice, Chunk] = {}
        budget = self._step_tokens
        for choice in sorted(counts, key=self.shadows.behind):
            if budget and (chunk := self.shadows.catch_up(choice, budget)):
                chunks[choice] = chunk
                budget -= len(chunk.tokens)
        while chunks:
            guessed = [choice for choice in self._step(chunks) if len(choice.guesses) < counts[choice]]
            chunks = {choice: chunk for choice in guessed if (chunk := self.shadows.go_on(choice))}

    def _step(self, chunks: Mapping[Choice, Chunk]) -> list[Choice]:
        """Returns those that have one more guess."""
        began, drawing, readouts, rows = self._clock(), [], [], 0
        for choice, chunk in chunks.items():
            rows += len(chunk.tokens)
            if chunk.position + len(chunk.tokens) >= len(choice.tokens):
                drawing.append(choice)
                readouts.append(self._fit(choice.readout(rows - 1, self.runner.vocab_size)))
        readings = self.runner.step(Batch(list(chunks.values()), readouts))
        for choice, chunk in chunks.items():
            self.shadows.advance(choice, len(chunk.tokens))
        guessed = []
        for choice, readout, reading in zip(drawing, readouts, readings, strict=True):
            if reading.token >= 0:
                self.shadows.guess(choice, reading.token)
                if choice.suppose(reading.token, readout):
                    guessed.append(choice)
        seconds, size = self._clock() - began, len(chunks).bit_length()
        if rows <= 2 * len(chunks):
            self._step_seconds[size].add(seconds)
        elif rows >= 16:
            self._token_seconds.add(seconds / rows)
        return guessed

    def _fit(self, readout: Readout) -> Readout:
        """The same draw, over a vocabulary with other padding."""
        size, allowed = self.runner.vocab_size, readout.allowed
        bias = readout.bias and {token: term for token, term in readout.bias.items() if token < size}
        if allowed is not None and len(allowed) != (words := -(-size // 32)):
            allowed = np.pad(allowed[:words], (0, max(0, words - len(allowed))))
        return replace(readout, top=None, bias=bias, allowed=allowed)
