"""What a template can render, found by rendering small conversations and looking for their words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from stoker.chat.conversation import EFFORTS, Effort
from stoker.chat.formats.pattern import ReasoningFormat, ToolFormat
from stoker.chat.formats.table import HERMES, reasoning_format_of, tool_format_of
from stoker.errors import RequestError

Data = dict[str, Any]
Render = Callable[[list[Data], Mapping[str, object]], str]

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Zlisted", "parameters": _SCHEMA}}]


@dataclass(frozen=True)
class ToolAbilities:
    """The defaults are those of a template that knows nothing of tools."""

    form: ToolFormat = HERMES
    lists_tools: bool = False
    has_tool_role: bool = False
    writes_calls: bool = False
    parallel_calls: bool = True
    text_before_calls: bool = True
    needs_question: bool = False  # it takes the first message for a user's, and lists the tools there
    any_id: bool = True
    object_arguments: bool = True
    no_content: str | None = ""  # what to give as the content of a message that has only calls


@dataclass(frozen=True)
class Abilities:
    """`efforts` are the values of `reasoning_effort` that the template knows."""

    reasoning: ReasoningFormat | None
    efforts: tuple[Effort, ...]
    system: bool
    system_without_question: bool
    later_system: bool
    repeated_roles: bool


def probe(source: str, render: Render) -> Abilities:
    shows = _Prober(render).shows
    system, user, assistant = _say("system", "Zsystem"), _say("user", "Zuser"), _say("assistant", "Zassistant")
    later, again = _say("system", "Zlater"), _say("user", "Zagain")
    # A template may print whatever effort it is given, so the rarer ones must also be named in it.
    named = [each for each in EFFORTS if each in ("low", "medium", "high") or f"'{each}'" in source.replace('"', "'")]
    efforts = (each for each in named if "reasoning_effort" in source and shows([user], reasoning_effort=each))
    return Abilities(
        reasoning=reasoning_format_of(source),
        efforts=tuple(efforts),
        system=shows([system, user]),
        system_without_question=shows([system]),
        later_system=shows([system, user, assistant, later, again]) and shows([system, user, later]),
        repeated_roles=shows([user, again]) and shows([assistant, user]),
    )


def probe_tools(source: str, render: Render) -> ToolAbilities:
    form = tool_format_of(source)
    if form is None:
        return ToolAbilities()
    prober, user = _Prober(render, tools=_TOOLS), _say("user", "Zuser")

    def turn(*words: str, content: str | None = "", encode: bool = False, prefix: str = "") -> list[Data]:
        calls = [
            {
                "id": prefix + word.lower().ljust(9, "0"),
                "type": "function",
                "function": {"name": "probe", "arguments": f'{{"key": "{word}"}}' if encode else {"key": word}},
            }
            for word in words
        ]
        results = [{**_say("tool", "Done"), "tool_call_id": call["id"], "name": "probe"} for call in calls]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def length(messages: list[Data]) -> float:
        text = prober.text(messages)
        return len(text) if "Za" in text and "'Za'" not in text else inf

    lists = "Zlisted" in prober.text([user])
    # Only as a last resort: Gemma's template takes JSON text too, and then writes what the model never does.
    encode = length([user, *turn("Za", encode=True)]) < length([user, *turn("Za")]) == inf
    if "Za" not in prober.text([user, *turn("Za", encode=encode)]):
        has_role = lists and prober.shows([user, _say("assistant", "Zassistant"), _say("tool", "Zresult")])
        return ToolAbilities(form if lists else HERMES, lists, has_role)
    # Some templates take an empty string for a second message, and others fail on None.
    empty = (
        None
        if length([user, *turn("Za", content=None, encode=encode)]) < length([user, *turn("Za", encode=encode)])
        else ""
    )
    once, twice = [user, *turn("Za", content=empty, encode=encode)], turn("Zb", content=empty, encode=encode)
    counts = [prober.text(each).count(form.openers[0]) for each in ([user], once, [*once, *twice])]
    if counts[2] - counts[1] != counts[1] - counts[0]:
        return ToolAbilities()  # it can write the first turn of calls only
    spoken = [user, *turn("Za", content="Ztext", encode=encode), _say("assistant", "Zanswer"), _say("user", "Zagain")]
    return ToolAbilities(
        form,
        lists,
        has_tool_role=True,
        writes_calls=True,
        parallel_calls="Zb" in prober.text([user, *turn("Za", "Zb", content=empty, encode=encode)]),
        text_before_calls=_in_order(prober.text(spoken), ["Ztext", "Za", "Zagain"], once=False),
        needs_question="Za" not in prober.text([*turn("Za", content=empty, encode=encode), user]),
        any_id=bool(prober.text([user, *turn("Za", content=empty, encode=encode, prefix="call_")])),
        object_arguments=not encode,
        no_content=empty,
    )


class _Prober:
    def __init__(self, render: Render, **variables: object) -> None:
        self._render, self._variables = render, variables

    def text(self, messages: list[Data], **variables: object) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, {"add_generation_prompt": True, **self._variables, **variables})
        except RequestError:
            return ""

    def shows(self, messages: list[Data], **variables: object) -> bool:
        """Whether every message comes out, once and in its place."""
        return _in_order(self.text(messages, **variables), [each["content"] for each in messages], once=True)


def _in_order(text: str, words: list[str], *, once: bool) -> bool:
    places = [text.find(word) for word in words]
    return min(places) >= 0 and places == sorted(places) and not (once and any(text.count(w) > 1 for w in words))


def _say(role: str, content: str) -> Data:
    return {"role": role, "content": content}
