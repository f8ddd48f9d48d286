"""Images in a conversation. Each has a marker in its message's text, which no client can guess or forge."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from stoker.chat.conversation import MARKER, Conversation, Image, Message
from stoker.errors import RequestError

READS_ONLY_TEXT = "this model reads only text"

# Parts are joined by line breaks, but templates put none beside an image.
_WITH_BREAKS = re.compile(rf"\n?({MARKER.pattern})\n?")
# Mistral's put an image before the one text that it follows, and would not if its marker made a third part.
_SORTS_TWO_PARTS = "sort(attribute='type')"


def unreadable(kind: object, why: str = READS_ONLY_TEXT) -> str:
    """Stands for a part of a tool's result. To refuse it would end an agent's session, whose history keeps it."""
    return f"[{kind!s:.40} left out: {why}]"


def image_of_part(part: Mapping[str, Any], where: str) -> Image:
    """In the form of any protocol, or of transformers. What it holds is judged by the model that is to read it."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}}:
            return Image(_as_data_url(data), where, part["type"])
        case {"image_url": {"url": source} as holder} | {"source": {"type": "url", "url": source} as holder}:
            return Image(source, where, part["type"], holder.get("detail") == "low")
    source = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key) is not None), None)
    return Image(source, where, part["type"], part.get("detail") == "low")


def with_images(message: Message, listed: object, where: str) -> Message:
    """Ollama's form: a list of base64 files, which go before the text."""
    if not listed:
        return message
    if not isinstance(listed, list | tuple):
        raise RequestError(f"{where} must be a list of base64 images", where)
    sources = (_as_data_url(each) if isinstance(each, str) else each for each in listed)
    images = tuple(Image(source, f"{where}[{index}]") for index, source in enumerate(sources))
    content = "\n".join(filter(None, (*(each.marker for each in images), message.content)))
    return replace(message, content=content, images=images + message.images)


def without_images(conversation: Conversation, why: str = READS_ONLY_TEXT) -> Conversation:
    """For a model that cannot read them."""

    def refuse(image: Image, role: str) -> str:
        if role == "tool":
            return unreadable(image.kind or "image")
        if image.kind:
            param = f"{image.where}.type"
            raise RequestError(f"{param} {image.kind!r} is not supported: {why}", param, "unsupported_value")
        param = image.where.rpartition("[")[0]
        raise RequestError(f"{param} is not supported: {why}", param, "unsupported_parameter")

    return take_images(conversation, refuse)


def take_images(conversation: Conversation, take: Callable[[Image, str], str]) -> Conversation:
    """`take` gets each image and its message's role, and gives its marker, or text to put in its place."""
    if not any(message.images for message in conversation.messages):
        return conversation
    messages = []
    for message in conversation.messages:
        if message.images:
            texts = {image.marker: take(image, message.role) for image in message.images}
            message = replace(message, content=_WITH_BREAKS.sub(r"\1", _filled(message.content, texts)), images=())
        messages.append(message)
    return replace(conversation, messages=tuple(messages))


def as_parts(content: str, template: str) -> list[dict[str, str]]:
    """For a template that writes images itself. Each marker follows its image, and so shows where that went."""
    if (found := MARKER.search(content)) and found.end() == len(content) and _SORTS_TWO_PARTS in template:
        content = found[0] + content[: found.start()]
    parts = []
    for text in re.split(f"(?={MARKER.pattern})", content):
        if MARKER.match(text):
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def _filled(content: str, texts: Mapping[str, str]) -> str:
    return MARKER.sub(lambda found: texts.get(found[0], found[0]), content)


def _as_data_url(data: str) -> str:
    return data if data.startswith("data:") else f"data:;base64,{data}"
