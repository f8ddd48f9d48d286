"""One reply to a request: how its next token is drawn, what text that shows, and when it ends."""

import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from stoker.backends.runner import Adjustments, Reading, Readout, Sampling
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.request import Event, Generated, Logprob, Request
from stoker.engine.scheduler import Sequence
from stoker.engine.stopping import StopStrings


class Task:
    """A request in the engine, with the model's defaults filled in. It shares nothing with the caller's objects."""

    def __init__(
        self,
        request: Request,
        sink: Callable[[Event], None],
        defaults: Mapping[str, Any],
        tokenizer: Tokenizer,
        context: int,
    ) -> None:
        given = request.params
        params = replace(given, **{name: value for name, value in defaults.items() if getattr(given, name) is None})
        self.id, self.sink, self.params, self.tokenizer = request.id, sink, params, tokenizer
        self.prompt = [int(token) for token in request.prompt]
        self.adapter, self.marks = int(request.adapter), frozenset(map(int, request.marks))
        self.shown_ids = frozenset(map(int, request.shown_ids))
        room = context - len(self.prompt)
        self.max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.stops = (params.stop,) if isinstance(params.stop, str) else tuple(params.stop)
        self.stop_ids = frozenset(map(int, params.stop_token_ids))
        self.ending_ids = self.stop_ids if params.ignore_eos else self.stop_ids | tokenizer.stop_ids
        self.bias = {int(token): float(bias) for token, bias in (params.logit_bias or {}).items()}
        self.filters = (
            1.0 if params.temperature is None else float(params.temperature),
            max(0, int(params.top_k or 0)),
            1.0 if params.top_p is None else float(params.top_p),
            float(params.min_p or 0),
        )
        self.prompt_logprobs: list[Logprob] = []
        self.prefilled = False
        self.submitted_at = time.perf_counter()
        self.started_at: float | None = None
        self.prefilled_at = 0.0
        self.choices: list[Choice] = []  # those in the scheduler


class Choice(Sequence):
    def __init__(self, task: Task, index: int) -> None:
        super().__init__(list(task.prompt), task.adapter)
        self.task, self.index = task, index
        self._text = task.tokenizer.stream(
            task.prompt, skip_special_tokens=task.params.skip_special_tokens, shown=task.shown_ids
        )
        self._stops = StopStrings(task.stops)
        self._counts: Counter[int] = Counter()
        self._seen = set(task.prompt) if task.params.repetition_penalty not in (None, 1) else None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.task.prompt)

    def readout(self, row: int, vocab_size: int) -> Readout:
        task, params = self.task, self.task.params
        # The draw depends on nothing but these, so batching and preemption cannot change it.
        digest = hashlib.blake2b(f"{task.seed} {self.index} {self.generated}".encode(), digest_size=8).digest()
        sampling = Sampling(*task.filters, (int.from_bytes(digest) >> 11) / 2**53)
        penalties: dict[int, float] = {}
        if params.presence_penalty or params.frequency_penalty:
            penalties = {t: -params.presence_penalty - params.frequency_penalty * n for t, n in self._counts.items()}
        if self.generated < params.min_tokens:
            penalties |= {token: -math.inf for token in task.ending_ids if token < vocab_size}
        adjusted = task.bias or penalties or self._seen
        adjustments = (
            Adjustments(task.bias, params.repetition_penalty or 1, list(self._seen or ()), penalties)
            if adjusted
            else None
        )
        return Readout(row, sampling, params.logprobs, adjustments)

    def accept(self, reading: Reading, now: float) -> Generated:
        task, token = self.task, reading.token
        self.tokens.append(token)
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)

        finish: Literal["stop", "length"] | None = None
        reason: str | int | None = None
        if token in task.ending_ids:
            finish, reason, text = "stop", token if token in task.stop_ids else None, ""
        else:
            finish, text = "length" if self.generated == task.max_tokens else None, self._text.push(token)
        if finish:
            text += self._text.flush()
        if self.generated > task.params.min_tokens:
            text, stop = self._stops.push(text)
            if stop is not None:
                finish, reason = "stop", stop
        if finish:
            text += self._stops.flush()
        logprob = None if task.params.logprobs is None else Logprob(*reading)
        return Generated(self.index, token, text, logprob, finish, reason, 0, now - task.prefilled_at)
