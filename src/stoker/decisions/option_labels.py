"""How a question's options are listed, and the tokens by which a reply picks one."""

from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from weakref import WeakKeyDictionary

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.decisions.questions import Question
from stoker.decisions.rendering import option_names, option_texts
from stoker.engine.cache.prefix_tree import common_length
from stoker.errors import RequestError

Label = tuple[int, ...]

OPENING = "The best option is"
_PAIRS = ["".join(pair) for pair in product(ascii_uppercase, repeat=2)]
# Tokenising all 702 would take longer than a short prompt does on a GPU.
_LETTERS: WeakKeyDictionary[Tokenizer, tuple[list[int], dict[str, Label]]] = WeakKeyDictionary()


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
