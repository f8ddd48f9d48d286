"""Inputs to embed or score as tokens, and the job that reads their hidden states."""

import re
from collections.abc import Sequence
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple

from stoker.chat.prompter import SAMPLE_CHARACTERS
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Floats
from stoker.engine.request import Probe, Request, SamplingParams
from stoker.errors import ModelError, RequestError
from stoker.llm.job import Job
from stoker.llm.model import Model

Pair = tuple[str, str]
Input = str | Pair | list[int]
_NOTHING = SamplingParams(max_tokens=0)


class Text(NamedTuple):
    """`types` tell the two of a pair apart."""

    tokens: list[int]
    types: Sequence[int] = ()
    truncated: bool = False


def read_inputs(given: Any, name: str, *, pairs: bool = False) -> tuple[list[Input], bool]:
    """With whether `given` was one input, and not a list of them."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    def is_tokens(value: Any) -> bool:
        whole = (type(each) is int or (isinstance(each, Integral) and not isinstance(each, bool)) for each in value)
        return isinstance(value, list | tuple) and all(whole)

    def read(value: Any) -> Input:
        if isinstance(value, str):
            return value
        if isinstance(value, list | tuple):
            if is_tokens(value):
                return list(value)
            if pairs and len(value) == 2 and all(isinstance(each, str) for each in value):
                return value[0], value[1]
        also = " or of pairs of strings" * pairs
        raise RequestError(f"{name} must be a string, a list of token ids, or a list of those{also}", name)

    given = plain(given)
    single = not isinstance(given, list | tuple) or (bool(given) and is_tokens(given))
    return [read(plain(each)) for each in ([given] if single else given)], single


class _Piece(NamedTuple):
    """A run of special tokens or, if it has a `slot`, the place of the first or second text."""

    tokens: list[int]
    type: int
    slot: int | None


class Fitter:
    """Inputs of at most `limit` tokens. If asked to `truncate`, it keeps their starts and the special tokens.

    With `keep_ends` it keeps the ends of texts, and the first of a pair gives way first.
    """

    def __init__(self, tokenizer: Tokenizer, limit: int, truncate: bool, name: str, keep_ends: bool = False) -> None:
        self._keep_ends = keep_ends
        self._tokenizer, self._limit, self._truncate, self._name = tokenizer, limit, truncate, name
        self._frames: dict[int, list[_Piece]] = {}

    def fit(self, inputs: Sequence[Input]) -> list[Text]:
        parts = [() if isinstance(each, list) else (each,) if isinstance(each, str) else each for each in inputs]
        encoded = self._encode(list({text: None for texts in parts for text in texts}))
        return [
            self.fit_tokens(each, index)
            if isinstance(each, list)
            else self._framed([encoded[text] for text in texts], index)
            for index, (each, texts) in enumerate(zip(inputs, parts, strict=True))
        ]

    def fit_tokens(self, tokens: list[int], index: int, ending: int = 0) -> Text:
        """Nothing is added to them. The last `ending` of them survive a cut."""
        if not self._is_over(len(tokens), index, ending):
            return Text(tokens)
        return Text(tokens[: self._limit - ending] + tokens[len(tokens) - ending :], truncated=True)

    def _encode(self, texts: list[str]) -> dict[str, list[int]]:
        sample = slice(-SAMPLE_CHARACTERS, None) if self._keep_ends else slice(SAMPLE_CHARACTERS)
        starts = self._tokenizer.encode_all([text[sample] for text in texts])
        return {
            text: start
            if len(text) <= SAMPLE_CHARACTERS or len(start) > 2 * self._limit
            else self._tokenizer.encode(text, add_special_tokens=False)
            for text, start in zip(texts, starts, strict=True)
        }

    def _framed(self, parts: list[list[int]], index: int) -> Text:
        frame = self._frame(len(parts))
        special = sum(len(piece.tokens) for piece in frame if piece.slot is None)
        if truncated := self._is_over(special + sum(map(len, parts)), index, special):
            parts = (_ends if self._keep_ends else _shortened)(parts, self._limit - special)
        tokens: list[int] = []
        types: list[int] = []
        for piece in frame:
            tokens += (own := piece.tokens if piece.slot is None else parts[piece.slot])
            types += [piece.type] * len(own)
        return Text(tokens, types if any(types) else (), truncated)

    def _is_over(self, count: int, index: int, kept: int) -> bool:
        if not count:
            raise RequestError(f"{self._name}[{index}] is empty", self._name)
        if count > self._limit and not (self._truncate and kept < self._limit):
            hint = "" if self._truncate else "; set truncate to true to keep its start"
            message = f"{self._name}[{index}] is too long: {count} tokens > {self._limit}{hint}"
            raise RequestError(message, self._name, "context_length_exceeded")
        return count > self._limit

    def _frame(self, count: int) -> list[_Piece]:
        """Learnt from a sample. The library's own truncation is a setting that all threads would share."""
        if count not in self._frames:
            sample = self._tokenizer.backend.encode("a", "a" if count == 2 else None)
            runs = groupby(zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True), lambda each: each[1:])
            frame = [_Piece([each[0] for each in run], *key) for key, run in runs]
            if [piece.slot for piece in frame if piece.slot is not None] != list(range(count)):
                raise ModelError("the tokenizer's template does not hold each text once, in order")
            self._frames[count] = frame
        return self._frames[count]


def _ends(parts: list[list[int]], room: int) -> list[list[int]]:
    last = parts[-1][-room:]
    return [*(first[len(first) + len(last) - room :] for first in parts[:-1]), last]


def _shortened(parts: list[list[int]], room: int) -> list[list[int]]:
    """The longer of two gives way first, as in transformers."""
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return [first[:kept], second[: room - kept]]


class ReadingJob(Job):
    """`name` is what the caller calls the texts."""

    def __init__(self, model: Model, texts: Sequence[Text], probes: Sequence[Probe], name: str) -> None:
        self.texts, self._scale = texts, model.heads.scale
        requests = [reading_request(model, *each) for each in zip(texts, probes, strict=True)]
        try:
            super().__init__(model.engine, requests)
        except RequestError as error:
            raise RequestError(re.sub("^prompt", name, str(error)), name, error.code) from None

    @property
    def token_count(self) -> int:
        return sum(len(text.tokens) for text in self.texts)

    def states(self) -> list[Floats]:
        return [each.hidden * self._scale for each in self.probed() if each.hidden is not None]


def reading_request(model: Model, text: Text, probe: Probe) -> Request:
    return Request("", text.tokens, _NOTHING, model.adapter, probe=probe, token_types=text.types)
