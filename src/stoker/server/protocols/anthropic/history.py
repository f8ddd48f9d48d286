"""Content blocks into messages."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from stoker.chat.conversation import Effort, Image, Message
from stoker.chat.formats.writing import to_json
from stoker.chat.images.markers import image_of_part, unreadable
from stoker.engine.request import ToolCall
from stoker.errors import RequestError
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields
from stoker.server.protocols.blocks.fields import placed, read, unseal, unsupported
from stoker.server.protocols.openai.history import result_content

Content = str | list[Json]

_TOOL_CHANGES = ("tool_addition", "tool_removal")  # read with the tools
_HOSTED = ("_tool_use", "_tool_result", "_tool_listing")  # from a session that began on Anthropic's servers


class _TurnConfig(msgspec.Struct):
    effort: Effort | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None

    @property
    def blocks(self) -> list[Json]:
        return self.content if isinstance(self.content, list) else []


class _Text(msgspec.Struct):
    text: str


class _Thinking(msgspec.Struct):
    thinking: str = ""
    signature: str = ""


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: object = msgspec.field(default_factory=dict)


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: object = ""
    is_error: bool = False
    status: str = ""


class _Passage(msgspec.Struct):
    """A document or a search result."""

    source: str | Json
    title: str = ""
    context: str = ""
    content: Content = ""


class _Source(msgspec.Struct):
    data: str = ""
    content: Content = ""

    @property
    def body(self) -> Content:
        return self.data or self.content


BLOCKS = Fields(
    _Text,
    _Thinking,
    _ToolUse,
    _ToolResult,
    _Passage,
    honoured="type tool_name tool tool_changes",
    harmless="cache_control caller toolset_name data encrypted_content parsed_output",
    whole=".+_tool_(use|result)|mcp_tool_listing|fallback|container_upload|browser_state",
    citations=Fields(
        noted={"enabled": "citations.enabled has no effect: a reply has no citations"}, whole=".+_location"
    ),
    transformations=Fields(refused={"oversized_image": ("downsize",)}),
)
BLOCKS.inner["content"] = BLOCKS
BLOCKS.inner["source"] = Fields(_Source, honoured="type url", harmless="media_type", whole="file", content=BLOCKS)
TURNS = Fields(Turn, content=BLOCKS, output_config=Fields(_TurnConfig))


def read_history(system: Content, turns: Sequence[Turn]) -> tuple[Message, ...]:
    opening = [Message("system", _text(system, "system"))] if system else []
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        where, content = f"messages[{index}].content", turn.content
        if content is None and turn.role != "assistant" and not turn.output_config:
            raise RequestError(f"{where} is required", where)
        for at, block in enumerate(turn.blocks):
            if block.get("type") == "compaction" and block.get("content"):  # it stands for all that came before
                summary = f"A summary of the conversation so far:\n{block['content']}"
                messages, content = [Message("user", summary)], turn.blocks[at + 1 :] or None
        if content is None or (turn.clear_at == "next_user_message" and index < last_user):
            continue
        if turn.role == "system":
            messages += [Message("system", text)] if (text := _text(content, where)) else []
        elif isinstance(content, str):
            messages.append(Message(turn.role, content))
        elif turn.role == "user":
            messages += _user(content, where)
        else:
            messages.append(_assistant(content, where))
    return (*opening, *messages)


def _user(blocks: Sequence[Json], where: str) -> Iterator[Message]:
    """Results come first wherever they stood, since a template wants them just after their calls."""
    texts: list[str] = []
    images: list[Image] = []
    for block, place in placed(blocks, where):
        if block.get("type") == "tool_result":
            yield _result(read(block, _ToolResult, place), place)
        else:
            texts.append(_block_text(block, place, images, in_result=False))
    if texts or not blocks:
        yield Message("user", "\n".join(texts), images=tuple(images))


def _result(result: _ToolResult, where: str) -> Message:
    images: list[Image] = []
    text = _text(result_content(result.content), f"{where}.content", images, in_result=True)
    # No template has a flag for either.
    if (result.is_error or result.status == "failed") and not text.startswith("Error"):
        text = f"Error: {text}"
    elif result.status == "running":
        text = f"Still running. {text}"
    return Message("tool", text, tool_call_id=result.tool_use_id, images=tuple(images))


def _assistant(blocks: Sequence[Json], where: str) -> Message:
    thoughts, texts, calls = [], [], []
    for block, place in placed(blocks, where):
        kind = str(block.get("type"))
        if kind in ("thinking", "redacted_thinking"):
            thinking = read(block, _Thinking, place)
            thoughts.append(thinking.thinking or unseal(thinking.signature))
        elif kind == "tool_use":
            use = read(block, _ToolUse, place)
            calls.append(ToolCall(use.name, to_json(use.input), use.id))
        elif kind.endswith(_HOSTED):
            texts.append(to_json(block))
        else:
            texts.append(_block_text(block, place, None, in_result=False))
    reasoning = "\n".join(filter(None, thoughts)) or None
    return Message("assistant", "\n".join(filter(None, texts)), reasoning=reasoning, tool_calls=tuple(calls))


def _text(content: Content, where: str, images: list[Image] | None = None, *, in_result: bool = False) -> str:
    """Adds its images to `images`, if it may have any."""
    if isinstance(content, str):
        return content
    blocks = ((block, place) for block, place in placed(content, where) if block.get("type") not in _TOOL_CHANGES)
    return "\n".join(_block_text(*each, images, in_result=in_result) for each in blocks)


def _block_text(block: Json, where: str, images: list[Image] | None, *, in_result: bool) -> str:
    match block:
        case {"type": "text"}:
            return read(block, _Text, where).text
        case {"type": "search_result"} | {"type": "document", "source": {"type": "text" | "content"}}:
            return _passage(read(block, _Passage, where), where, images, in_result)
        case {"type": "image"} if images is not None:
            images.append(image_of_part(block, where))
            return images[-1].marker
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"type": "fallback" | "compaction"}:  # a change of model, or a compaction that failed
            return ""
    if in_result:
        return unreadable(block.get("type"))
    raise unsupported(f"{where}.type", block.get("type"), "only text, and images from a user or a tool, are read")


def _passage(passage: _Passage, where: str, images: list[Image] | None, in_result: bool) -> str:
    if isinstance(passage.source, str):
        source, body = passage.source, passage.content
    else:
        source, body = "", read(passage.source, _Source, f"{where}.source").body
    lines = (passage.title, source, passage.context, _text(body, f"{where}.content", images, in_result=in_result))
    return "\n".join(filter(None, lines))
