"""The prompts and readouts of decision models that are published in GGUF, each with a template of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np

from stoker.chat import renderer
from stoker.chat.quoting import Quoter
from stoker.checkpoint.declared_decisions import DeclaredDecisions
from stoker.checkpoint.pointer_head import PointerHead
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.answers import Floats, log_softmax
from stoker.decisions.pointer_prompt import KEV_DELIMITERS, PointerPrompt, escaped
from stoker.decisions.questions import Content, Question, render
from stoker.decisions.reading import Reading, read_pointer
from stoker.engine.request import Prefilled, Probe
from stoker.errors import RequestError

Labels = list[tuple[str, list[int]]]
"""For each option, its code in the prompt, and the tokens whose largest logit is its score."""

_PAIRS = ["".join(pair) for pair in product(ascii_uppercase, repeat=2)]
_D1_SPARE_CODES = [
    *ascii_uppercase,
    *(f"{number:02}" for number in range(100)),
    *ascii_lowercase,
    *(f"#{number}" for number in range(200)),
    *_PAIRS,
]
_RATINGS = 9  # lev answers a noul on a scale, from certainly no to certainly yes
_PROMPTERS: WeakKeyDictionary[Tokenizer, "TemplatePrompter"] = WeakKeyDictionary()


def template_prompter(
    tokenizer: Tokenizer, declared: DeclaredDecisions, head: PointerHead | None
) -> "TemplatePrompter":
    """Kept, since finding the labels' tokens would take longer than a short prompt does on a GPU."""
    if tokenizer not in _PROMPTERS:
        _PROMPTERS[tokenizer] = TemplatePrompter(proxy(tokenizer), declared, head)
    return _PROMPTERS[tokenizer]


class TemplatePrompter:
    """As llama-server asks these models, except that a special token's text in a request always stays text."""

    def __init__(self, tokenizer: Tokenizer, declared: DeclaredDecisions, head: PointerHead | None) -> None:
        self._tokenizer, self._declared, self._head = tokenizer, declared, head
        self._quoter = Quoter(tokenizer.special_ids, ())
        self._known: dict[str, list[int]] = {}

    def reading(self, state: Content, name: str, question: Question) -> Reading:
        kind = self._declared.kind
        if self._head:
            reading = read_pointer(self._head, self._pointed(state, name, question))
        elif kind == "lev":
            return self._lev(state, name, question)
        else:
            shown = question.reordered([1, 0]) if question.type == "noul" else question
            labels = self._d1_labels(shown) if kind == "lfm2-d1" else self._lettered(len(shown.keys))
            tokens = self._prompt(state, name, shown, labels if kind == "lfm2-d1" else [])
            groups = [group for _, group in (labels[::-1] if question.type == "noul" else labels)]
            starts = np.cumsum([0, *map(len, groups[:-1])])
            probe = Probe(token_ids=[token for group in groups for token in group])
            reading = Reading([(tokens, probe)], 0, lambda results: np.maximum.reduceat(_logits(results[0]), starts))
        return replace(reading, logprobs=lambda results: log_softmax(reading.logprobs(results) + self._bias(question)))

    def _pointed(self, state: Content, name: str, question: Question) -> PointerPrompt:
        def text(content: object) -> str:
            return escaped(render(content))

        descriptions = tuple(None if each is None else text(each) for each in question.descriptions)
        flat = Question(question.type, text(question.instructions), tuple(map(text, question.keys)), descriptions)
        tokens, close = self._prompt(text(state), name, flat, []), self._tokenizer.added_tokens.get(KEV_DELIMITERS[3])
        if len(positions := [at for at, token in enumerate(tokens) if token == close]) != len(question.keys):
            raise RequestError(f"this model's template does not end each option with {KEV_DELIMITERS[3]}", "model")
        return PointerPrompt(tokens, [*positions, len(tokens) - 1], 0)

    def _lev(self, state: Content, name: str, question: Question) -> Reading:
        """Probabilities are averaged after the temperature, over a choice's options in order and in reverse."""
        count = len(question.keys)
        labels = self._lettered(_RATINGS if question.type == "noul" else count)
        steps = (1, -1) if question.type == "choice" and count > 1 else (1,)
        shown = (question.reordered(list(range(count))[::step]) for step in steps)
        probe = Probe(token_ids=[tokens[0] for _, tokens in labels])
        temperature, bias = self._declared.temperature(question.type, count), self._bias(question)

        def logprobs(results: Sequence[Prefilled]) -> Floats:
            scaled = (log_softmax((_logits(each) + bias) / temperature) for each in results)
            p = np.mean([np.exp(each)[::step] for each, step in zip(scaled, steps, strict=True)], 0)
            if question.type == "noul":
                yes = np.linspace(0, 1, _RATINGS)
                p = np.array([p @ (1 - yes), p @ yes])
            return np.asarray(np.log(np.maximum(p, 1e-300)))

        return Reading([(self._prompt(state, name, each, labels[:count]), probe) for each in shown], 0, logprobs)

    def _bias(self, question: Question) -> Floats | float:
        biases, count = self._declared.score_bias, len(question.keys)
        return np.array([biases.get(f"{count}.{key}", 0.0) for key in question.keys]) if question.type == "score" else 0

    def _prompt(self, state: Content, name: str, question: Question, labels: Labels) -> list[int]:
        options = [
            {"key": key, "description": each} for key, each in zip(question.keys, question.descriptions, strict=True)
        ]
        for option, (code, _) in zip(options, labels, strict=False):
            option["label"] = code
        given = {"id": name, "type": question.type, "state": state, "options": options, "images": []}
        given["instructions"] = "" if question.instructions is None else question.instructions
        variables = self._quoter.data(_sorted(given) if self._declared.kind == "lev" else given)
        assert self._declared.template
        try:
            rendered, text = renderer.render(self._declared.template, variables)
        except renderer.Overrun as error:
            rendered, text = False, str(error)
        if not rendered:
            raise RequestError(f"this model's template cannot ask the question {name!r:.80}: {text:.300}", "questions")
        return self._tokenizer.encode(self._quoter.restore(text), add_special_tokens=False)

    def _lettered(self, count: int) -> Labels:
        if count > len(self._letters):
            raise RequestError(f"this model takes at most {len(self._letters)} options, not {count}", "questions")
        return self._letters[:count]

    @cached_property
    def _letters(self) -> Labels:
        codes = (*ascii_uppercase, *(_PAIRS if self._declared.kind == "lev" else ascii_lowercase))
        return [(code, tokens) for code in codes if (tokens := self._single(code))]

    def _d1_labels(self, question: Question) -> Labels:
        if question.type == "choice":
            labels = list(self._d1_codes(question.keys))
        else:
            spellings = {"true": ("yes", "Yes", "YES"), "false": ("no", "No", "NO")}
            labels = [(key, self._single(*spellings.get(key, [key]))) for key in question.keys]
        if not all(tokens for _, tokens in labels):
            raise RequestError(f"this model has no one-token labels for {len(labels)} such options", "questions")
        return labels

    def _d1_codes(self, keys: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
        """A code that is not one token, or is taken, gives way to the first spare one."""
        if not all(len(key) == 1 and key in ascii_letters for key in keys):
            keys = ascii_uppercase[: len(keys)] if len(keys) <= 26 else [f"{at:02}" for at in range(len(keys))]
        used: set[int] = set()
        for wanted in keys:
            free = (each for each in chain([wanted], _D1_SPARE_CODES) if not used.issuperset(self._single(each)))
            code = next(free, "")
            used.update(self._single(code))
            yield code, self._single(code, f" {code}") if code else []

    def _single(self, *texts: str) -> list[int]:
        """The tokens of those that are one token."""
        for text in (each for each in texts if each not in self._known):
            self._known[text] = self._tokenizer.encode(text, add_special_tokens=False)
        return list(dict.fromkeys(self._known[text][0] for text in texts if len(self._known[text]) == 1))


def _logits(result: Prefilled) -> Floats:
    return np.asarray(result.logits, np.float64)


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(each) for each in value] if isinstance(value, list | tuple) else value
