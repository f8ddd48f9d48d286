"""Validates a finished reply, since a grammar cannot hold every keyword of a schema."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from stoker.chat.conversation import Tool
from stoker.chat.formats.tool_schema import enforced_schema
from stoker.engine.grammar.schema import normalise, source_of
from stoker.engine.grammar.schema_validator import problem, time_limit, validator
from stoker.engine.request import ToolCall

if TYPE_CHECKING:
    from jsonschema_rs import Draft202012Validator

# For all of a request's replies. Other requests wait meanwhile, and the usual schema needs a thousandth of this.
_SECONDS, _SECONDS_A_CHARACTER = 1.0, 2e-5


class ReplyCheck:
    """The schemas must have compiled. Its methods say what is wrong, or give an empty string."""

    def __init__(
        self, answer: Mapping[str, Any] | None, tools: Sequence[Tool] = (), *, must_call: bool = False
    ) -> None:
        self._must_call = must_call
        self._answer = None if answer is None else _validator_of(source_of(answer))
        self._tools = {tool.name: validator(enforced_schema(tool)) for tool in tools if tool.strict}
        self._seconds = _SECONDS

    def of_answer(self, text: str) -> str:
        """For a reply that has ended without a call."""
        if self._must_call:
            return "the model's reply holds no whole call, though one is required"
        return self._problem(self._answer, text, "the model's answer") if self._answer else ""

    def of_calls(self, calls: Sequence[ToolCall]) -> str:
        for call in calls:
            check = self._tools.get(call.name)
            if check and (found := self._problem(check, call.arguments, f"the model's call of {call.name!r:.80}")):
                return found
        return ""

    def _problem(self, check: "Draft202012Validator", text: str, what: str) -> str:
        self._seconds += _SECONDS_A_CHARACTER * len(text)
        began = time.thread_time()
        try:
            with time_limit(self._seconds):
                found = problem(check, json.loads(text))
        except TimeoutError as error:
            return f"{what} cannot be checked against its schema: {error}"
        except (ValueError, RecursionError) as error:
            return f"{what} cannot be read as JSON: {error}"
        finally:
            self._seconds -= time.thread_time() - began
        return found and f"{what} breaks its schema: {found}"


@lru_cache(32)
def _validator_of(source: str) -> "Draft202012Validator":
    return validator(normalise(json.loads(source)))
