"""The tools that a client runs and names only by type. Claude knows their schemas, and other models must be told."""

from collections.abc import Callable

from stoker.chat.conversation import Tool
from stoker.server.http.bodies import Json


def _of(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _integers(description: str) -> Json:
    return {"type": "array", "items": {"type": "integer"}, "description": description}


def _one_of(*names: str) -> Json:
    return {"type": "string", "enum": list(names)}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_EDITS = {
    "path": _of("string", "The file or directory."),
    "view_range": _integers("For view: the first and last line, counted from 1. A last line of -1 is the end."),
    "file_text": _of("string", "For create: the whole text of the file."),
    "old_str": _of("string", "For str_replace: the text to replace. It must occur exactly once."),
    "new_str": _of("string", "For str_replace: the text to put in its place."),
    "insert_line": _of("integer", "For insert: the line after which the text goes, or 0 for the start."),
}
_INSERT_TEXT = _of("string", "For insert: the text to add.")


def _bash(given: Json, version: str) -> Tool:
    about = "Runs a command in a bash session, which keeps its directory and variables between calls."
    restart = _of("boolean", "True starts a new session, in place of a command.")
    return Tool("bash", about, _object(command=_of("string", "The command to run."), restart=restart))


def _text_editor(given: Json, version: str) -> Tool:
    about = "Views, creates and edits text files. Viewing a directory lists it."
    if most := given.get("max_characters"):
        about += f" A view shows at most {most} characters."
    name = "str_replace_editor" if version < "20250429" else "str_replace_based_edit_tool"
    commands = _one_of("view", "create", "str_replace", "insert", *["undo_edit"] * (version < "20250429"))
    inserted = {"insert_text": _INSERT_TEXT}
    if version < "20250728":
        inserted = {"new_str": _of("string", "For str_replace and insert: the new text.")}
    return Tool(name, about, _object("command", "path", command=commands, **_EDITS | inserted))


def _memory(given: Json, version: str) -> Tool:
    about = (
        "Keeps notes in files under /memories, which outlast this conversation. "
        "View /memories before you start a task, and record your progress there."
    )
    schema = _object(
        "command",
        command=_one_of("view", "create", "str_replace", "insert", "delete", "rename"),
        **_EDITS,
        insert_text=_INSERT_TEXT,
        old_path=_of("string", "For rename, in place of path: the present name."),
        new_path=_of("string", "For rename: the new name."),
    )
    return Tool("memory", about, schema)


def _computer(given: Json, version: str) -> Tool:
    size = f"{given.get('display_width_px')} by {given.get('display_height_px')} pixels"
    actions = ["screenshot", "key", "type", "mouse_move", "cursor_position", "left_click_drag"]
    actions += ["left_click", "right_click", "middle_click", "double_click"]
    properties = {
        "coordinate": _integers("Where the mouse acts: x and y, from the top left."),
        "text": _of("string", "The text to type, or the keys to press, such as ctrl+s."),
    }
    if version >= "20250124":
        actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]
        properties |= {
            "start_coordinate": _integers("For left_click_drag: x and y of its start."),
            "scroll_direction": _one_of("up", "down", "left", "right"),
            "scroll_amount": _of("integer", "For scroll: clicks of the wheel."),
            "duration": _of("number", "For hold_key and wait: seconds."),
        }
    if given.get("enable_zoom"):
        actions.append("zoom")
        properties["region"] = _integers("For zoom: left, top, right and bottom.")
    about = f"Works the mouse and keyboard of a computer, and takes screenshots. Its screen is {size}."
    return Tool("computer", about, _object("action", action=_one_of(*actions), **properties))


def _wait(given: Json, version: str) -> Tool:
    about = "Waits until a call that is still running has a result."
    if most := given.get("max_wait_seconds"):
        about += f" A wait lasts at most {most} seconds."
    return Tool("wait", about, _object(timeout_seconds=_of("integer", "The longest to wait.")))


# By a type without its date, so that a later version gets the newest schema.
CLIENT_TOOLS: dict[str, Callable[[Json, str], Tool]] = {
    "bash": _bash,
    "text_editor": _text_editor,
    "memory": _memory,
    "computer": _computer,
    "wait": _wait,
}
