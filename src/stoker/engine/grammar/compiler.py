"""From a request's constraint to a matcher. This runs on the caller's thread, and imports llguidance on first use."""

import json
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar.json_grammar import COMPILE_SECONDS, json_value
from stoker.engine.grammar.lark import Lark
from stoker.engine.grammar.markers import Markers
from stoker.engine.grammar.schema import normalise
from stoker.engine.grammar.schema_validator import time_limit
from stoker.engine.request import CONSTRAINTS, Reasoning, Request, SamplingParams
from stoker.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary

MAX_SOURCE = 2**21  # characters
_KEPT = 32
_LONGEST_CAUSE = 500


@dataclass(frozen=True)
class Rules:
    """What shapes a reply. `matcher` is at its start; each choice works on a copy."""

    matcher: "LLMatcher | None"
    markers: Markers | None
    vocab_size: int


class Grammars:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._matcher = lru_cache(_KEPT)(self._new_matcher)
        self._markers = lru_cache(_KEPT)(self._new_markers)

    def compile(self, request: Request) -> Rules | None:
        """None for a request with no constraint and no reasoning. Its fields must have been checked."""
        field = next((name for name in CONSTRAINTS if getattr(request.params, name) is not None), None)
        if not field and not request.reasoning:
            return None
        matcher = self._matcher(field, _source(field, request.params)) if field else None
        markers = self._markers(request.reasoning, bool(field)) if request.reasoning else None
        return Rules(matcher, markers, self._vocab_size)

    def _load_vocabulary(self) -> "Vocabulary":
        from stoker.engine.grammar.vocabulary import Vocabulary

        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._vocab_size)
            return self._vocabulary

    def _new_markers(self, reasoning: Reasoning, constrained: bool) -> Markers:
        markers = Markers(reasoning, self._tokenizer, self._vocab_size)
        if constrained:
            vocabulary = self._load_vocabulary()
            markers.prepare_masks(vocabulary.tokens, vocabulary.endings)
        return markers

    def _new_matcher(self, field: str, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        trie = self._load_vocabulary().trie
        try:
            grammar = _translate(field, source)
        except (TypeError, ValueError, RecursionError, TimeoutError) as error:
            raise _refusal(field, str(error)) from None
        # Each property that may come next is an item in a row and a lexeme, and the defaults allow only hundreds.
        fuel = max(LLParserLimits().step_lexer_fuel, 2 * len(grammar))
        limits = LLParserLimits(
            max_items_in_row=100_000, step_max_items=500_000, step_lexer_fuel=fuel, verbose_errors=False
        )
        matcher = LLMatcher(trie, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        if matcher.is_error():
            raise _refusal(field, matcher.get_error())
        return matcher


def explain(error: str) -> str:
    """llguidance's message, on one line."""
    if error.startswith("NoExtensionBias"):
        return "no text can satisfy it"
    if "grammar.symbols.len()" in error:
        return "it has more than 65,000 symbols, of which a property takes two"
    return " ".join(error.partition("<backtrace>")[0].replace("<non-verbose/>", "").split())[:_LONGEST_CAUSE]


def _refusal(field: str, error: str) -> RequestError:
    return RequestError(f"{field} cannot be used: {explain(error)}", field)


def _source(field: str, params: SamplingParams) -> str:
    value = getattr(params, field)
    try:
        text = value if isinstance(value, str) else json.dumps(value, default=dict, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(field, str(error)) from None
    if len(text) > MAX_SOURCE:
        raise _refusal(field, f"it has {len(text)} characters, over the limit of {MAX_SOURCE}")
    return text


def _translate(field: str, source: str) -> str:
    from llguidance import LLMatcher, grammar_from

    if field == "json_schema":
        lark = Lark({})
        with time_limit(COMPILE_SECONDS):
            return LLMatcher.grammar_from_lark(lark.finish(json_value(lark, normalise(json.loads(source)))))
    if field == "choices":  # as one lexeme, since a rule may have only so many alternatives
        literals = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(source))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
    return grammar_from("regex" if field == "regex" else "grammar", source)
