"""The tools that a client runs and names only by type. The model sees functions, and each call has its own item."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from stoker.chat.conversation import Tool
from stoker.chat.reading import read_tool
from stoker.server.http.bodies import Json


class ClientTool(NamedTuple):
    """Its call is an item of type `NAME_call`. `field` holds the arguments there, as `completed` makes them."""

    id_prefix: str
    field: str
    function: Callable[[Json, str], Tool]
    completed: Callable[[Json], Json] = lambda arguments: arguments


def _strict(name: str, about: str, *required: str, **properties: Json) -> Tool:
    """Strict, since an item has no place for arguments of another shape."""
    schema = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return Tool(name, about, schema, strict=True)


def _texts(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_TIMEOUT = {"type": "integer", "description": "The longest that it may take, in milliseconds."}
_SHELL = _strict(
    "shell",
    "Runs shell commands on the user's machine, and returns their output and exit codes.",
    "commands",
    commands=_texts("Whole command lines, which run in order."),
    timeout_ms=_TIMEOUT,
    max_output_length={"type": "integer", "description": "The most characters to return for each command."},
)
_LOCAL_SHELL = _strict(
    "local_shell",
    "Runs a program on the user's machine, and returns its output.",
    "command",
    command=_texts('The program and its arguments, such as ["bash", "-c", "ls"].'),
    working_directory={"type": "string"},
    timeout_ms=_TIMEOUT,
)
_APPLY_PATCH = _strict(
    "apply_patch",
    "Creates, updates or deletes one file.",
    "type",
    "path",
    "diff",
    type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
    path={"type": "string"},
    diff={
        "type": "string",
        "description": "To create: every line of the file, each after a +. "
        "To update: hunks that start with a line of @@, "
        "in which a kept line starts with a space, a removed one with - and an added one with +. "
        "Keep three lines around each change, and give no file names or line numbers. To delete: empty.",
    },
)


def _shell(given: Json, where: str) -> Tool:
    match given:
        case {"environment": {"skills": [_, *_] as skills}}:
            listed = (
                f"- {each.get('name')} ({each.get('path')}): {each.get('description')}"
                for each in skills
                if isinstance(each, dict)
            )
            about = "Read the SKILL.md in a skill's folder before you use it. The skills are:"
            return replace(_SHELL, description="\n".join((_SHELL.description, about, *listed)))
    return _SHELL


def _tool_search(given: Json, where: str) -> Tool:
    return read_tool(given | {"name": "tool_search"}, where)


def _operation(arguments: Json) -> Json:
    deletes = arguments.get("type") == "delete_file"
    return {name: value for name, value in arguments.items() if not (deletes and name == "diff")}


CLIENT_TOOLS = {
    "shell": ClientTool("sh", "action", _shell),
    "local_shell": ClientTool(
        "lsh", "action", lambda *_: _LOCAL_SHELL, lambda given: {"type": "exec", "env": {}} | given
    ),
    "apply_patch": ClientTool("apc", "operation", lambda *_: _APPLY_PATCH, _operation),
    "tool_search": ClientTool("tsc", "arguments", _tool_search),
}


def runs_on_client(tool: Json) -> bool:
    match tool:
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place == "local")
        case {"type": "tool_search" | "video_read"}:
            return tool.get("execution") == "client"
    return tool.get("type") in (*CLIENT_TOOLS, "computer", "computer_use_preview")


def call_fields(name: str, arguments: Json) -> Json:
    """What the item of a call has beside its ids and status."""
    tool = CLIENT_TOOLS[name]
    fields = {"type": f"{name}_call", tool.field: tool.completed(arguments)}
    return fields | ({"execution": "client"} if name == "tool_search" else {})


def call_arguments(name: str, held: Json) -> Json:
    """Undoes `call_fields`, so that a call is rendered as the model wrote it."""
    given = {key: value for key, value in held.items() if value is not None}
    if name == "local_shell":
        return {key: value for key, value in given.items() if key != "type" and value != {}}
    if name == "apply_patch":
        return {key: given.get(key, "") for key in _APPLY_PATCH.parameters["properties"]}
    return given
