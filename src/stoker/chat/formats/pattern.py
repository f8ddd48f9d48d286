"""The terms in which a format is described. One description drives its parser, its writer and its grammar.

A pattern is a sequence of literals and slots. Whitespace at a literal's edges is written, but never demanded.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Literal, NamedTuple

from stoker.chat.conversation import Tool


class Slot(Enum):
    NAME = auto()
    NUMBER = auto()  # a call's number or id, which is not passed on
    KEY = auto()
    KIND = auto()  # a word for a value's type
    OBJECT = auto()  # the name and the arguments in one JSON object
    JSON = auto()  # arguments: {"a": "b"}
    GEMMA = auto()  # arguments: {a:<|"|>b<|"|>}
    PYTHON = auto()  # arguments: (a="b")


GEMMA_QUOTE = '<|"|>'


class Either:
    """Alternatives, told apart by their first literals. The first is the one that is written."""

    def __init__(self, *options: "Pattern") -> None:
        self.options = options


@dataclass(frozen=True)
class Tags:
    """Arguments as `opening`, a bare value between two `pad`s, and `closing`; then `end`.

    `kinds` has the word for each JSON type. Without it, only the tool's schema tells "1" from 1.
    `key_escapes` are characters and their spellings within a key, in the order in which they are applied.
    """

    opening: "Pattern"
    closing: str
    end: str
    pad: str = ""
    kinds: Mapping[str, str] = field(default_factory=dict)
    key_escapes: tuple[tuple[str, str], ...] = ()

    def escape(self, key: str) -> str:
        for character, spelling in self.key_escapes:
            key = key.replace(character, spelling)
        return key

    def unescape(self, key: str) -> str:
        for character, spelling in reversed(self.key_escapes):
            key = key.replace(spelling, character)
        return key


Pattern = tuple[str | Slot | Either | Tags, ...]


class Frame(NamedTuple):
    """A message is `start`, a header up to one of `bodies`, its text, and `end`. Reasoning's header holds `thought`."""

    start: str
    bodies: tuple[str, ...]
    end: str
    thought: str


@dataclass(frozen=True)
class ReasoningFormat:
    """`answer` must come before an answer. `wrappers` surround the answer, its opening first, and are not shown."""

    start: str
    end: str
    answer: str = ""
    wrappers: tuple[str, ...] = ()
    channels: bool = False  # a reply is a series of messages with headers
    frame: Frame | None = None  # of those messages, unless they are gpt-oss's
    answer_end: str = ""  # closes an answer before the turn ends
    kept_in_content: bool = False  # the template has no field for it, yet the model expects it back


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, each `call` with `separator` between them, and `closing`.

    A template that holds all of `signs` has this format. `padding` is the whitespace that parts text from a call.
    A reply that starts with `bare` may be a call that has no marker. With a `header`, each call is a message.
    """

    signs: tuple[str, ...]
    call: Pattern
    opening: Pattern = ()
    closing: Pattern = ()
    separator: str = ""
    padding: str = ""
    bare: str = ""
    arguments_key: str = "arguments"
    inner_quotes: bool = False  # a string in single quotes may hold others, unescaped
    space: str = " "  # after the colons and the comma of an `OBJECT`
    header: Pattern = ()
    tools_in_system: bool = False  # the template reads them from a field of the system message
    call_id: str = ""  # the form that ids must have in a prompt
    preamble: tuple[str, str] = ("", "")  # surrounds text that comes before calls

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The markers that start a call anywhere in a reply."""
        return tuple(each for each in first_literals(self.opening or self.call) if each != self.bare)

    @cached_property
    def written(self) -> "ToolFormat":
        """As the model writes it, with any header."""
        call = self.header + self.opening + self.call + self.closing
        return replace(self, call=call, opening=(), closing=(), header=()) if self.header else self

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return *literals(self.header + self.opening + self.call + self.closing), self.separator


def first_literals(pattern: Pattern) -> tuple[str, ...]:
    match pattern:
        case [str(literal), *_]:
            return (literal.strip(),)
        case [Either(options=options), *rest]:
            return tuple(each for option in options for each in first_literals((*option, *rest)))
    return ()


def has_tags(pattern: Pattern) -> bool:
    """Whether values are written bare, so that nothing but a tag ends one."""
    options = (option for item in pattern if isinstance(item, Either) for option in item.options)
    return any(isinstance(item, Tags) for item in pattern) or any(map(has_tags, options))


def literals(pattern: Pattern) -> Iterator[str]:
    for item in pattern:
        match item:
            case str():
                yield item
            case Slot.GEMMA:
                yield GEMMA_QUOTE
            case Either():
                yield from literals(sum(item.options, ()))
            case Tags():
                yield from literals((*item.opening, item.closing, item.end))


# Where the prompt leaves off: before any reasoning, within it, just after it, or within the answer.
Start = Literal["before", "within", "after", "answer"]


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold. Calls are looked for only if there are `tools`.

    A `constrained` answer is never taken for a call that has slipped out of its format.
    """

    form: ToolFormat
    tools: Sequence[Tool] = ()
    reasoning: ReasoningFormat | None = None
    start: Start = "before"
    parallel_calls: bool = True
    constrained: bool = False
