"""A request in the engine, and its replies: how each one's next token is drawn, what it shows, and when it ends."""

import hashlib
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from stoker.backends.runner import History, Penalties, Reading, Readout, Sampling
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar.compiler import Rules
from stoker.engine.grammar.guide import Guide, Phase
from stoker.engine.grammar.masks import allows
from stoker.engine.media import PromptMedia
from stoker.engine.probing import Probing
from stoker.engine.request import LOOP, Delta, Event, Logprob, Request
from stoker.engine.scheduler import Sequence
from stoker.engine.stopping import StopStrings, has_looped


class Task:
    """It has the model's defaults filled in, and shares nothing with the caller's objects."""

    def __init__(
        self,
        request: Request,
        sink: Callable[[Event], None],
        defaults: Mapping[str, Any],
        tokenizer: Tokenizer,
        context: int,
        rules: Rules | None = None,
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
        # Special tokens that a stop string spells, and whose text the reply would leave out.
        spelt = "\0".join(self.stops) if params.skip_special_tokens else ""
        self.unshown = {
            token: text
            for text, token in (tokenizer.special_ids.items() if spelt else ())
            if text in spelt and token not in self.shown_ids and token not in self.ending_ids
        }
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
        self.choices: list[ChoiceState] = []  # those in the scheduler
        self.rules, self.group, self.salt = rules, request.group, request.salt
        self.prompt_index = request.prompt_index
        self.probing = Probing(request.probe, len(self.prompt)) if request.probe else None
        self.token_types = tuple(request.token_types)
        self.media = PromptMedia(request.media, self.prompt) if request.media else None


class ChoiceState(Sequence):
    def __init__(self, task: Task, index: int) -> None:
        super().__init__(list(task.media.tokens if task.media else task.prompt), task.adapter, salt=task.salt)
        self.task, self.index = task, index
        self.bidirectional = task.media.bidirectional if task.media else []
        self.guesses: list[int] = []  # supposed to follow `tokens`, until they are retracted
        self.guide = Guide(task.rules, task.params.thinking_budget) if task.rules else None
        skip = task.params.skip_special_tokens
        self._text = task.tokenizer.stream(task.prompt, skip_special_tokens=skip, shown=task.shown_ids)
        self._stops = StopStrings(task.stops)
        self._undecided = ""
        self._penalties = _penalties_of(task)
        self._seed = f"{task.seed} {index} ".encode()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.task.prompt)

    @property
    def decoding(self) -> bool:
        """Whether its next step is just its newest token, and nothing is to be saved from it."""
        block_table = self.block_table
        return self.task.prefilled and block_table is not None and self.pending == 1 and not block_table.snapshots

    def sampling(self, ahead: int) -> Sampling:
        """For the token `ahead` places after the next. Batching, preemption and speculation cannot change it."""
        place = len(self.tokens) - len(self.task.prompt) + ahead
        digest = hashlib.blake2b(b"%b%d" % (self._seed, place), digest_size=8).digest()
        return tuple.__new__(Sampling, (*self.task.filters, (int.from_bytes(digest) >> 11) * 2**-53))  # skips a call

    def readout(self, row: int, vocab_size: int) -> Readout:
        """How to draw the token that follows `tokens` and `guesses`."""
        task, guesses, bias, penalties = self.task, self.guesses, self.task.bias, self._penalties
        generated = len(self.tokens) - len(task.prompt) + len(guesses)
        if generated < task.params.min_tokens:
            bias = bias | {token: -math.inf for token in task.ending_ids if token < vocab_size}
        if penalties and guesses:
            penalties = penalties._replace(guesses=tuple(guesses))
        allowed = self.guide.allowed() if self.guide else None
        return Readout(row, self.sampling(len(guesses)), task.params.logprobs, bias, penalties, allowed)

    def suppose(self, token: int, readout: Readout) -> bool:
        """Adds a guess at what `readout` will draw, unless it cannot be drawn or the reply would end with it.

        After a refusal, the only thing to do is `retract`.
        """
        if token in self.task.ending_ids or (readout.allowed is not None and not allows(readout.allowed, token)):
            return False
        if self.guide and (token in self.task.tokenizer.stop_ids or not self.guide.try_push(token)):
            return False
        self.guesses.append(token)
        return True

    def retract(self) -> list[int]:
        guesses, self.guesses = self.guesses, []
        if self.guide:
            self.guide.retract()
        return guesses

    def accept(self, reading: Reading, now: float) -> Delta:
        task, token, guide = self.task, reading.token, self.guide
        self.tokens.append(token)
        generated = len(self.tokens) - len(task.prompt)
        if self._penalties:
            self._penalties.history.reply.append(token)

        finish: Literal["stop", "length"] | None = None
        reason: str | int | None = None
        before = guide.place.phase if guide else None
        if token in task.ending_ids:
            finish, reason, text = "stop", token if token in task.stop_ids else None, ""
        else:
            text = self._text.push(token)
            if guide:
                guide.push(token)
            if guide and guide.complete:
                finish = "stop"
            elif generated == task.max_tokens:
                finish = "length"
            elif task.params.stop_on_loop and has_looped(self.tokens, generated):
                finish, reason = "length", LOOP
        if finish:
            text += self._text.flush()
        reasoning = ""
        if task.stops and before is not None and before is not Phase.ANSWER:
            reasoning, text = self._split(text, before, bool(finish))
        if task.stops and generated > task.params.min_tokens:
            answering = task.unshown and (not guide or guide.place.phase is Phase.ANSWER)
            text, stop = self._stops.push(text, task.unshown.get(token, "") if answering else "")
            if stop is not None:
                finish, reason = "stop", stop
        if finish:
            text += self._stops.flush()
            if reason is not None and task.params.json_schema is not None:
                finish = "length"  # clients take "stop" to mean that the JSON is whole
        logprob = None if task.params.logprobs is None else Logprob(*reading)
        thought = guide.place.reasoning_tokens if guide else 0
        seconds = now - task.prefilled_at
        return Delta(self.index, token, reasoning + text, logprob, finish, reason, thought, seconds, task.prompt_index)

    def _split(self, text: str, before: Phase, last: bool) -> tuple[str, str]:
        """The newest text as reasoning and answer, since stop strings apply only to the answer."""
        assert self.guide
        place = self.guide.place
        text, self._undecided = self._undecided + text, ""
        if place.phase is Phase.OPENING and not last:
            self._undecided = text
            return "", ""
        if place.phase in (Phase.THINKING, Phase.GAP):
            return text, ""
        start = max(0, len(text) - len(place.held.decode(errors="ignore"))) if before is Phase.THINKING else 0
        return text[:start], text[start:]


def _penalties_of(task: Task) -> Penalties | None:
    params = task.params
    terms = params.presence_penalty or 0, params.frequency_penalty or 0, params.repetition_penalty or 1
    if terms == (0, 0, 1) or params.penalty_window == 0:
        return None
    if window := int(params.penalty_window or 0):
        return Penalties(*terms, History(np.empty(0, np.int32), task.prompt[-window:], window))
    return Penalties(*terms, History(np.unique(np.array(task.prompt if terms[2] != 1 else [], np.int32)), []))
