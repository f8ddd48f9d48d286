"""Function, custom and namespace tools as the plain functions that a model knows, and their calls back again."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import msgspec

from stoker.chat.conversation import Tool
from stoker.chat.formats.writing import to_json
from stoker.chat.reading import read_tool
from stoker.errors import RequestError
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields, warn_once
from stoker.server.protocols.blocks.fields import is_called_directly, placed, read, skip_tool, unsupported
from stoker.server.protocols.responses.client_tools import CLIENT_TOOLS, runs_on_client

_INPUT = "input"
_INPUT_START = f'{{"{_INPUT}": "'
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"


class _Format(msgspec.Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(msgspec.Struct):
    name: str
    description: str = ""
    format: _Format = msgspec.field(default_factory=_Format)


class _Namespace(msgspec.Struct):
    name: str
    tools: list[Json]
    description: str = ""


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None


class _Allowed(msgspec.Struct):
    tools: list[Json]
    mode: Literal["auto", "required"] = "auto"


TOOLS = Fields(
    _Custom,
    honoured="type parameters strict allowed_callers execution",
    harmless="async defer_loading output_schema",  # with no search to find it, a deferred tool is offered at once
    whole="(web_search|computer).*|file_search|mcp|code_interpreter|image_generation|programmatic_tool_calling|clock",
    format=Fields(_Format),
    environment=Fields(honoured="type", whole="container_.*", skills=Fields(honoured="name description path")),
)
TOOLS.inner["tools"] = TOOLS
TOOL_CHOICE = Fields(_Named, _Allowed, honoured="type", whole="mcp")


class Toolbox:
    """`tools` are for the model. `echo` has those of the client's that were kept, for the response."""

    def __init__(self, given: Sequence[tuple[Json, str]], found: Sequence[tuple[Json, str]] = ()) -> None:
        """`found` are the tools that searches gave, which may repeat each other and those that are `given`."""
        self.tools: list[Tool] = []
        self.echo: list[Json] = []
        self._origins: dict[str, Origin] = {}
        self._add_all(given)
        declared, echoed = len(self.tools), len(self.echo)
        self._add_all(found)
        names = {tool.name for tool in self.tools[:declared]}
        self.tools[declared:] = {tool.name: tool for tool in self.tools[declared:] if tool.name not in names}.values()
        del self.echo[echoed:]

    def _add_all(self, given: Sequence[tuple[Json, str]]) -> None:
        for tool, where in given:
            match tool.get("type"):
                case "function":
                    self._add(tool, where)
                    self.echo.append({"description": None, "parameters": None, "strict": False} | tool)
                case "custom":
                    self._add(tool, where)
                    self.echo.append(tool)
                case "namespace":
                    self._add_namespace(read(tool, _Namespace, where), where)
                    self.echo.append(tool)
                case str(kind) if runs_on_client(tool):
                    if kind not in CLIENT_TOOLS:
                        raise unsupported(f"{where}.type", kind, "offer its actions as functions")
                    self._add(tool, where)
                    self.echo.append(tool)
                case str(kind):
                    skip_tool(kind)
                case _:
                    raise RequestError(f"{where}.type must be function, custom or namespace", f"{where}.type")

    def origin(self, name: str) -> Origin:
        """A model may leave the namespace out, and is understood if only one tool has that name."""
        if name in self._origins:
            return self._origins[name]
        alike = [each for each in self._origins.values() if each.name == name]
        return alike[0] if len(alike) == 1 else Origin(name)

    def choice(self, choice: str | Json) -> tuple[Literal["auto", "none", "required"], tuple[str, ...] | None]:
        """A conversation's `tool_choice` and `allowed_tools`."""
        match choice:
            case "auto" | "none" | "required":
                return choice, None
            case dict({"type": "function" | "custom"}):
                return "required", self._names(choice, "tool_choice")
            case dict({"type": str(kind)}) if kind in CLIENT_TOOLS:
                return "required", (kind,)
            case dict({"type": "allowed_tools"}):
                allowed = read(choice, _Allowed, "tool_choice")
                listed = placed(allowed.tools, "tool_choice.tools")
                return allowed.mode, tuple(name for each in listed for name in self._names(*each))
        message = "tool_choice must be none, auto, required, or name a function, a custom tool or allowed tools"
        raise RequestError(message, "tool_choice")

    def _names(self, reference: Json, where: str) -> tuple[str, ...]:
        if (kind := str(reference.get("type"))) in CLIENT_TOOLS:
            return (kind,) if kind in self._origins else ()
        if kind not in ("function", "custom", "namespace"):
            return ()
        named = read(reference, _Named, where)
        if reference["type"] == "namespace":
            return tuple(name for name, origin in self._origins.items() if origin.namespace == named.name)
        origin = self.origin(flat_name(named.name, named.namespace))
        return (flat_name(origin.name, origin.namespace),)

    def _add_namespace(self, namespace: _Namespace, where: str) -> None:
        first = len(self.tools)
        for tool, place in placed(namespace.tools, f"{where}.tools"):
            self._add(tool, place, namespace.name)
        if namespace.description and self.tools[first:]:  # said once, not with each of its tools
            about = f"About the {namespace.name} tools: {namespace.description}"
            self.tools[first] = replace(self.tools[first], description=f"{self.tools[first].description}\n\n{about}")

    def _add(self, given: Json, where: str, namespace: str | None = None) -> None:
        if not is_called_directly(given):
            return
        if (kind := str(given.get("type"))) in CLIENT_TOOLS:
            tool = CLIENT_TOOLS[kind].function(given, where)
        else:
            tool = _as_function(read(given, _Custom, where)) if kind == "custom" else read_tool(given, where)
        name = flat_name(tool.name, namespace)
        self._origins[name] = Origin(tool.name, namespace, kind)
        self.tools.append(replace(tool, name=name))


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return to_json({_INPUT: text})


def custom_input(arguments: str) -> str:
    """A lone string is the input whatever the model named it. Anything else goes to the tool to be refused."""
    values = list(msgspec.json.decode(arguments, type=Json).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


class InputStream:
    """A custom tool's input, from the pieces of its call's arguments. Those never end within an escape."""

    def __init__(self) -> None:
        self._within: bool | None = None
        self._sent: list[str] = []

    def push(self, piece: str) -> str:
        if self._within is None:
            self._within = piece.startswith(_INPUT_START)
            piece = piece.removeprefix(_INPUT_START)
        if not (self._within and (text := _IN_STRING.match(piece))):
            return ""
        self._within = text.end() == len(piece)
        self._sent.append(msgspec.json.decode(f'"{text[0]}"', type=str))
        return self._sent[-1]

    def rest(self, whole: str) -> str:
        """Nothing if the model went on to other arguments, so that `whole` is not what the pieces began."""
        sent = "".join(self._sent)
        return whole[len(sent) :] if whole.startswith(sent) else ""


def _as_function(tool: _Custom) -> Tool:
    form, text = tool.format, {"type": "string", "description": "The tool's whole input, as raw text."}
    bound = form.type == "grammar" and form.syntax == "regex"
    if bound:
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.type == "grammar":
        text["description"] += f" It must follow this Lark grammar:\n{form.definition}"
        warn_once(f"the Lark grammar of the custom tool {tool.name!r:.60} is shown to the model, but not enforced")
    schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT], "additionalProperties": False}
    return Tool(tool.name, tool.description, schema, strict=bound)
