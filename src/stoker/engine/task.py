"""A request in the engine."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar.compiler import Rules
from stoker.engine.media import PromptMedia
from stoker.engine.probing import Probing
from stoker.engine.request import Event, Logprob, Request

if TYPE_CHECKING:
    from stoker.engine.choice import Choice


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
        self.choices: list[Choice] = []  # those in the scheduler
        self.rules, self.group, self.salt, self.turn = rules, request.group, request.salt, request.turn
        self.probing = Probing(request.probe, len(self.prompt)) if request.probe else None
        self.token_types = tuple(request.token_types)
        self.media = PromptMedia(request.media, self.prompt) if request.media else None
