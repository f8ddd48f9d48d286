"""kev's encoding: delimiters around the state and each option, whose hidden states a pointer head compares."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.questions import Content, Question, option_texts, render
from stoker.errors import ModelError

KEV_DELIMITERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
_SPECIAL = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


@dataclass(frozen=True)
class PointerPrompt:
    """`positions` are those of each option's closing delimiter, then of the last token. The state takes `shared`."""

    tokens: list[int]
    positions: list[int]
    shared: int


class PointerPrompter:
    """`delimiters` are five ids: before the state, before the question, around an option, and at the end."""

    def __init__(self, tokenizer: Tokenizer, delimiters: Sequence[int] | None = None) -> None:
        self._tokenizer = tokenizer
        if delimiters is None:
            if missing := [each for each in KEV_DELIMITERS if each not in tokenizer.added_tokens]:
                raise ModelError(f"the tokenizer has no {missing[0]}, and head.pt names no delimiters in its place")
            delimiters = [tokenizer.added_tokens[each] for each in KEV_DELIMITERS]
        self._state, self._question, self._open, self._close, self._decide = delimiters

    def prompt(self, state: Content, question: Question) -> PointerPrompt:
        return self.branch(self.prefix(state), question)

    def prefix(self, state: Content) -> list[int]:
        return [self._state, *self._encode(render(state))]

    def branch(self, prefix: Sequence[int], question: Question) -> PointerPrompt:
        tokens, positions = [*prefix, self._question, *self._encode(render(question.instructions))], []
        for option in option_texts(question):
            tokens += self._open, *self._encode(option), self._close
            positions.append(len(tokens) - 1)
        return PointerPrompt([*tokens, self._decide], [*positions, len(tokens)], len(prefix))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(escaped(text), add_special_tokens=False)


def escaped(text: str) -> str:
    """So that it holds no delimiter."""
    return _SPECIAL.sub("<\N{BROKEN BAR}\\1\N{BROKEN BAR}>", text)
