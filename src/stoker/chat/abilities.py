"""What a template can render, found by rendering small conversations and looking for their words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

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
    reasoning: ReasoningFormat | None
    system: bool
    system_without_question: bool
    later_system: bool
    repeated_roles: bool


def probe(source: str, render: Render, *, with_tools: bool = False) -> Abilities:
    shows = _prober(render, with_tools).shows
    system, user, assistant = _say("system", "Zsystem"), _say("user", "Zuser"), _say("assistant", "Zassistant")
    later, again = _say("system", "Zlater"), _say("user", "Zagain")
    return Abilities(
        reasoning=reasoning_format_of(source),
        system=shows([system, user]),
        system_without_question=shows([system]),
        later_system=shows([system, user, assistant, later, again]) and shows([system, user, later]),
        repeated_roles=shows([user, again]) and shows([assistant, user]),
    )


def prompt_of(render: Render, variables: Mapping[str, object], *, with_tools: bool, content: object = "Zuser") -> str:
    """The prompt for one question. Empty if the template refuses."""
    return _prober(render, with_tools).text([{"role": "user", "content": content}], **variables)


def probe_tools(source: str, render: Render, *, for_tools: bool = False) -> ToolAbilities:
    """A template that exists only `for_tools` is given them even if its format of calls is unknown."""
    prober, user = _Prober(render, tools=_TOOLS), _say("user", "Zuser")
    form = tool_format_of(source)
    if form is None:
        return ToolAbilities(lists_tools=for_tools and "Zlisted" in prober.text([user]))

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
        # Mistral's mark an object's JSON as safe, which makes Jinja escape the quotes that they add to it.
        return len(text) if "Zqa" in text and "'Zqa'" not in text and "&#34;" not in text else inf

    lists = "Zlisted" in prober.text([user])
    # Only as a last resort: Gemma's template takes JSON text too, and then writes what the model never does.
    encode = length([user, *turn("Zqa", encode=True)]) < length([user, *turn("Zqa")]) == inf
    if "Zqa" not in prober.text([user, *turn("Zqa", encode=encode)]):
        has_role = lists and prober.shows([user, _say("assistant", "Zassistant"), _say("tool", "Zresult")])
        return ToolAbilities(form if lists else HERMES, lists, has_role)
    # Some templates take an empty string for a second message, and others fail on None.
    empty = (
        None
        if length([user, *turn("Zqa", content=None, encode=encode)]) < length([user, *turn("Zqa", encode=encode)])
        else ""
    )
    once, twice = [user, *turn("Zqa", content=empty, encode=encode)], turn("Zqb", content=empty, encode=encode)
    counts = [prober.text(each).count(form.openers[0]) for each in ([user], once, [*once, *twice])]
    if counts[2] - counts[1] != counts[1] - counts[0]:
        return ToolAbilities()  # it can write the first turn of calls only
    spoken = [user, *turn("Zqa", content="Ztext", encode=encode), _say("assistant", "Zanswer"), _say("user", "Zagain")]
    return ToolAbilities(
        form,
        lists,
        has_tool_role=True,
        writes_calls=True,
        parallel_calls="Zqb" in prober.text([user, *turn("Zqa", "Zqb", content=empty, encode=encode)]),
        text_before_calls=_in_order(prober.text(spoken), ["Ztext", "Zqa", "Zagain"], once=False),
        needs_question="Zqa" not in prober.text([*turn("Zqa", content=empty, encode=encode), user]),
        any_id=bool(prober.text([user, *turn("Zqa", content=empty, encode=encode, prefix="call_")])),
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
        """Whether every message comes out, once and in its place. A system one may bring the tools out again."""
        text = self.text(messages, **variables)
        return text.count("Zlisted") < 2 and _in_order(text, [each["content"] for each in messages], once=True)


def _prober(render: Render, with_tools: bool) -> _Prober:
    return _Prober(render, tools=_TOOLS) if with_tools else _Prober(render)


def _in_order(text: str, words: list[str], *, once: bool) -> bool:
    places = [text.find(word) for word in words]
    return min(places) >= 0 and places == sorted(places) and not (once and any(text.count(w) > 1 for w in words))


def _say(role: str, content: str) -> Data:
    return {"role": role, "content": content}
