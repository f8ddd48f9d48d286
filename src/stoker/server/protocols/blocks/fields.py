"""Reading the parts of a request that both protocols have."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import ClassVar

import msgspec

from stoker.chat.conversation import Conversation
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, T, convert
from stoker.server.http.known import warn_once
from stoker.server.protocols.openai.fields import Constraint, GenerationRequest

# Chat Completions has these, and one reply in blocks has no place for what they ask.
CHAT_ONLY = ("echo", "enable_thinking", "logprobs", "prompt_logprobs", "reasoning_effort", "continue_final_message")
NO_EDITS = {"context_management": "context_management has no effect: a conversation that is too long is refused"}
_SEAL = "stoker1:"


class ReplyRequest(GenerationRequest, kw_only=True):
    """Takes the sampling fields of Chat Completions too, so that none of them is ignored."""

    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    logprobs: ClassVar[None] = None  # not a field here

    def own_constraints(self) -> list[Constraint]:
        """What the protocol's own field for structured output asks."""
        return []

    def constraints(self) -> list[Constraint]:
        given = self.own_constraints() + super().constraints()
        if len(given) > 1:
            raise RequestError(f"{given[0].sent_as} cannot be used with {given[1].sent_as}", given[1].sent_as)
        return given

    def check(self) -> None:
        if self.n != 1:
            raise RequestError("n is not supported: this route gives one reply", "n", "unsupported_parameter")


def count_tokens(model: Model, conversation: Conversation) -> int:
    """Counts past the context too: that is how an agent learns that it must compact."""
    return model.tokenizer.count(model.render(conversation))


def read(item: Json, schema: type[T], where: str) -> T:
    """`convert`, for an object inside the body."""
    try:
        return convert(item, schema)
    except RequestError as error:
        raise RequestError(f"{where}.{error}", f"{where}.{error.param}") from None


def placed(items: Sequence[Json], where: str) -> Iterator[tuple[Json, str]]:
    return ((item, f"{where}[{index}]") for index, item in enumerate(items))


def unsupported(where: str, value: object, hint: str) -> RequestError:
    return RequestError(f"{where} {value!r:.60} is not supported: {hint}", where, "unsupported_value")


def skip_tool(kind: object) -> None:
    warn_once(f"tools of type {kind!r:.60} are left out of the prompt: they need the vendor's own servers or models")


def is_called_directly(tool: Json) -> bool:
    callers = tool.get("allowed_callers")
    if isinstance(callers, list) and callers and "direct" not in callers:
        warn_once(f"the tool {tool.get('name')!r:.60} is left out of the prompt: its allowed_callers lack direct")
        return False
    return True


def seal(reasoning: str) -> str:
    """Reasoning in a field that clients hand back unread. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    if sealed.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""
