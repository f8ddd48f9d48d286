"""The chat prompt after which a model's next token is an option's label.

Tuned adapters and fitted temperatures depend on every character, so a change needs a new version of their settings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from string import ascii_uppercase
from weakref import WeakKeyDictionary

from stoker.chat.conversation import Conversation, Message
from stoker.chat.reply_plan import start_of
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.decision_settings import PromptOrder
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.questions import Content, Question, option_names, option_texts, render
from stoker.engine.cache.prefix_tree import common_length
from stoker.errors import RequestError

Label = tuple[int, ...]
OPENING = "The best option is"
_PAIRS = ["".join(pair) for pair in product(ascii_uppercase, repeat=2)]
# Tokenising all 702 would take longer than a short prompt does on a GPU.
_LETTERS: WeakKeyDictionary[Tokenizer, tuple[list[int], dict[str, Label]]] = WeakKeyDictionary()
# Without a system message, many templates write a longer one that holds today's date.
_SYSTEM = "Read the text and answer the question about it."
_TEXT, _QUESTION, _ANSWER = "Text:", "Question:", "Answer:"
_THINK = f'\n\nThink step by step, briefly. Then end with "{_ANSWER}" and the option.'


@dataclass(frozen=True)
class OptionLabels:
    """`text` lists the options. A reply is `OPENING`, the tokens of `opener`, and one of `labels`."""

    text: str
    opener: list[int]
    labels: list[Label]


def label_options(tokenizer: Tokenizer, question: Question) -> OptionLabels:
    """Small models pick a name far better than the letter that stands for it, so letters are the fallback."""
    return _by_name(tokenizer, question) or _by_letter(tokenizer, question)


def _by_name(tokenizer: Tokenizer, question: Question) -> OptionLabels | None:
    """If the first token tells the names apart."""
    names = option_names(question)
    if question.type == "score" or not all(name[:1].isalnum() for name in names):
        return None
    opener, rests = _spell(tokenizer, ' "', list(names))
    labels = [rest[:1] for rest in rests]
    text = "\n".join(("Options:", *(f"- {each}" for each in option_texts(question))))
    return OptionLabels(text, opener, labels) if _distinct(labels) else None


def _by_letter(tokenizer: Tokenizer, question: Question) -> OptionLabels:
    if tokenizer not in _LETTERS:
        opener, rests = _spell(tokenizer, " (", names := [*ascii_uppercase, *_PAIRS])
        _LETTERS[tokenizer] = opener, dict(zip(names, rests, strict=True))
    (opener, spelt), count = _LETTERS[tokenizer], len(question.keys)
    names = [name for name, label in spelt.items() if len(label) == 1 or len(name) == 1]
    # Among names of one length, none is the start of another.
    names = (names if len(names) >= count else _PAIRS)[:count]
    if not _distinct(labels := [spelt[name] for name in names]):
        raise RequestError("this model's tokenizer cannot tell capital letters apart, so it cannot label options")
    text = "\n".join(f"({name}) {each}" for name, each in zip(names, option_texts(question), strict=True))
    return OptionLabels(text, opener, labels)


def _spell(tokenizer: Tokenizer, mark: str, names: list[str]) -> tuple[list[int], list[Label]]:
    """The tokens of `mark` after the opening, as far as no name is joined to them; and what follows, for each name."""
    opening, stem, *spelt = (
        tokenizer.encode(OPENING + each, add_special_tokens=False) for each in ("", mark, *(mark + n for n in names))
    )
    common = min(common_length(stem, each) for each in spelt)
    return stem[len(opening) : common], [tuple(each[common:]) if common >= len(opening) else () for each in spelt]


def _distinct(labels: list[Label]) -> bool:
    return all(labels) and len(set(labels)) == len(labels)


@dataclass(frozen=True)
class LabelPrompt:
    """`labels` has the tokens that would follow for each option: one each, unless the vocabulary is very small.

    The first `shared` tokens are the same for every question about this state or, with the question first, the reverse.
    `closing` is what must still come between a chain and the labels.
    """

    tokens: list[int]
    labels: list[Label]
    shared: int
    closing: Sequence[int] = ()


class LabelPrompter:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, layout: PromptOrder = "state_first") -> None:
        self._tokenizer, self._template, self._layout = tokenizer, template, layout
        self._reasoning = template.abilities.reasoning
        self._encode_shared = lru_cache(2)(self._encode)

    @property
    def chain_end(self) -> str:
        """The text at which reasoning is over."""
        return self._reasoning.end if self._reasoning else _ANSWER

    def prompt(self, state: Content, question: Question) -> LabelPrompt:
        """For the answer at once."""
        options = label_options(self._tokenizer, question)
        text, within = self._render(state, question, options, thinking=False)
        if within:
            text += f"\n{self.chain_end}\n\n"
        if self._reasoning and not text.rstrip().endswith(self._reasoning.answer):
            text += self._reasoning.answer
        tokens, shared = self._tokens(text + OPENING)
        return LabelPrompt(tokens + options.opener, options.labels, shared)

    def thinking_prompt(self, state: Content, question: Question) -> LabelPrompt:
        """For reasoning, which `after_chain` closes."""
        options = label_options(self._tokenizer, question)
        text, within = self._render(state, question, options, thinking=True)
        if not self._reasoning:
            text += "Reasoning:"  # or a small model answers at once
        elif not within:
            text += self._reasoning.start + ("" if self._reasoning.channels else "\n")
        tokens, shared = self._tokens(text)
        return LabelPrompt(tokens, options.labels, shared, self._closing + options.opener)

    def after_chain(self, thinking: LabelPrompt, chain: Sequence[int]) -> LabelPrompt:
        """`chain` is reasoning without `chain_end`."""
        return replace(thinking, tokens=[*thinking.tokens, *chain, *thinking.closing], closing=())

    @cached_property
    def _closing(self) -> list[int]:
        form = self._reasoning
        text = f"\n\n{_ANSWER} " if not form else form.end + form.answer if form.answer else f"\n{form.end}\n\n"
        # After a letter, so that no tokenizer takes it for the start of a text and adds a space.
        tokens = self._encode(f"A{text}{OPENING}")
        return tokens[common_length(tokens, self._encode("A")) :]

    def _render(self, state: Content, question: Question, options: OptionLabels, *, thinking: bool) -> tuple[str, bool]:
        """With whether the template has opened reasoning."""
        parts = [
            f'{_TEXT} "{render(state)}"',
            f"{_QUESTION} {render(question.instructions) or 'Which fits best?'}\n{options.text}",
        ]
        content = "\n\n".join(parts if self._layout == "state_first" else parts[::-1])
        if thinking and not self._reasoning:
            content += _THINK
        conversation = Conversation((Message("system", _SYSTEM), Message("user", content)), thinking=thinking)
        text = self._template.render(conversation)
        return text, start_of(self._reasoning, conversation, text) == "within"

    def _tokens(self, text: str) -> tuple[list[int], int]:
        """What prompts share is tokenised once. It ends in a word and a colon, which no tokenizer joins to more."""
        heading = _QUESTION if self._layout == "state_first" else _TEXT
        before, found, after = text.rpartition(f"\n\n{heading} ")
        lead, rest = self._encode(heading), self._encode(f"{heading} {after}")
        if not found or rest[: len(lead)] != lead:
            return self._encode(text), 0
        shared = self._encode_shared(f"{before}\n\n{heading}")
        return shared + rest[len(lead) :], len(shared)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
