"""The chat prompt after which a model's next token is an option's label.

Tuned adapters and fitted temperatures depend on every character, so a change needs a new version of their settings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from string import ascii_uppercase
from weakref import WeakKeyDictionary

from stoker.chat.conversation import Conversation, Message
from stoker.chat.reply_plan import start_of
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.decision_settings import Layout
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decide.questions import Content, Question
from stoker.decide.rendering import option_names, option_texts, render
from stoker.engine.prefix_tree import common_length
from stoker.errors import RequestError

# Without a system message, many templates write a longer one that holds today's date.
_SYSTEM = "Read the text and answer the question about it."
_TEXT, _QUESTION, _ANSWER = "Text:", "Question:", "Answer:"
_OPENING = "The best option is ("
_THINK = f'\n\nThink step by step, briefly. Then end with "{_ANSWER}" and the option.'

Label = tuple[int, ...]

# The tokens of the opening with each label. There are 702, which would take longer than a short prompt on a GPU.
_OPENED: WeakKeyDictionary[Tokenizer, dict[str, list[int]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class LabelPrompt:
    """`labels` has the tokens that would follow for each option: one each, unless the vocabulary is very small.

    The first `shared` tokens are the same for every question about this state or, with the question first, the reverse.
    """

    tokens: list[int]
    labels: list[Label]
    shared: int


class LabelPrompter:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, layout: Layout = "state_first") -> None:
        self._tokenizer, self._template, self._layout = tokenizer, template, layout
        self._reasoning = template.abilities.reasoning
        self._encode_shared = lru_cache(2)(self._encode)
        self._opened = _OPENED.setdefault(tokenizer, {})
        # A tokenizer may join the opening's end to the label.
        self._stem = self._open("")[:]
        for letter in ascii_uppercase:
            del self._stem[common_length(self._stem, self._open(letter)) :]

    @property
    def chain_end(self) -> str:
        """The text at which reasoning is over."""
        return self._reasoning.end if self._reasoning else _ANSWER

    def prompt(self, state: Content, question: Question) -> LabelPrompt:
        """For the answer at once."""
        text, within = self._render(state, question, thinking=False)
        if within:
            text += f"\n{self.chain_end}\n\n"
        if self._reasoning and not text.rstrip().endswith(self._reasoning.answer):
            text += self._reasoning.answer
        tokens, shared = self._tokens(f"{text}{_OPENING}A")
        return LabelPrompt(self._without_label(tokens), self._labels(question), shared)

    def thinking_prompt(self, state: Content, question: Question) -> LabelPrompt:
        """For reasoning, which `after_chain` closes."""
        text, within = self._render(state, question, thinking=True)
        if self._reasoning and not within:
            text += self._reasoning.start + ("" if self._reasoning.channels else "\n")
        elif not self._reasoning:
            text += "Reasoning:"  # or a small model answers at once
        tokens, shared = self._tokens(text)
        return LabelPrompt(tokens, self._labels(question), shared)

    def after_chain(self, thinking: LabelPrompt, chain: Sequence[int]) -> LabelPrompt:
        """`chain` is reasoning without `chain_end`."""
        return LabelPrompt([*thinking.tokens, *chain, *self.closing], thinking.labels, thinking.shared)

    @cached_property
    def closing(self) -> list[int]:
        form = self._reasoning
        text = "\n\n" if not form else form.end + form.answer if form.answer else f"\n{form.end}\n\n"
        # After a letter, so that no tokenizer takes it for the start of a text and adds a space.
        tokens = self._without_label(self._encode(f"A{text}{_OPENING}A"))
        return tokens[common_length(tokens, self._encode("A")) :]

    def _render(self, state: Content, question: Question, *, thinking: bool) -> tuple[str, bool]:
        """With whether the template has opened reasoning."""
        if self._name_labels(question):
            described = zip(option_names(question), map(render, question.descriptions), strict=True)
        else:
            described = zip(self._letters(question), option_texts(question), strict=True)
        options = (f"({name}) {text}".rstrip() for name, text in described)
        parts = [
            f'{_TEXT} "{render(state)}"',
            "\n".join((f"{_QUESTION} {render(question.instructions) or 'Which fits best?'}", *options)),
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

    def _name_labels(self, question: Question) -> list[Label]:
        """The first token of each name, if no two are alike. Small models pick a name far better than its letter."""
        names = option_names(question)
        if question.type == "score" or not all(name[:1].isalnum() for name in names):
            return []
        labels = [self._past_stem(self._encode(_OPENING + name))[:1] for name in names]
        return labels if all(labels) and len(set(labels)) == len(labels) else []

    def _letters(self, question: Question) -> Sequence[str]:
        count = len(question.keys)
        if count <= len(ascii_uppercase):
            return ascii_uppercase[:count]
        pairs = ["".join(pair) for pair in product(ascii_uppercase, repeat=2)]
        single = [name for name in (*ascii_uppercase, *pairs) if len(self._label(name)) == 1]
        # Of one length, no label is the start of another.
        return (single if len(single) >= count else pairs)[:count]

    def _labels(self, question: Question) -> list[Label]:
        labels = self._name_labels(question) or [self._label(name) for name in self._letters(question)]
        if not all(labels) or len(set(labels)) < len(labels):
            raise RequestError("this model's tokenizer cannot tell capital letters apart, so it cannot label options")
        return labels

    def _open(self, name: str) -> list[int]:
        if name not in self._opened:
            self._opened[name] = self._encode(_OPENING + name)
        return self._opened[name]

    def _label(self, name: str) -> Label:
        return self._past_stem(self._open(name))

    def _past_stem(self, tokens: list[int]) -> Label:
        return tuple(tokens[len(self._stem) :]) if tokens[: len(self._stem)] == self._stem else ()

    def _without_label(self, tokens: list[int]) -> list[int]:
        return tokens[: len(tokens) - len(self._label("A"))]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
