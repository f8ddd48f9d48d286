"""Chaiverse's form of a chat, and the rules that fit it into a window of tokens."""

import json
import string
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from stoker.errors import RequestError

_NAMES = ("bot_name", "user_name")
_FIELDS = {
    "memory_template": ("memory", *_NAMES),
    "prompt_template": ("prompt", *_NAMES),
    "bot_template": ("message", *_NAMES),
    "user_template": ("message", *_NAMES),
    "response_template": _NAMES,
}
BOT_NAME, USER_NAME = "Bot", "You"
_FIRST_TRY = 1024


class Formatter(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    memory_template: str = "{bot_name}'s Persona: {memory}\n####\n"
    prompt_template: str = "{prompt}\n<START>\n"
    bot_template: str = "{bot_name}: {message}\n"
    user_template: str = "{user_name}: {message}\n"
    response_template: str = "{bot_name}:"
    truncate_by_message: bool = False

    def __post_init__(self) -> None:
        for name, fields in _FIELDS.items():
            _check(name, getattr(self, name), fields)

    def chat_template(self) -> str:
        """The same layout as a Jinja template, for the chat protocols. A system message is the memory."""
        bot_name, user_name = (
            f"{name} | default({_literal(usual)})" for name, usual in zip(_NAMES, (BOT_NAME, USER_NAME), strict=True)
        )

        def jinja(template: str) -> str:
            values = {"bot_name": bot_name, "user_name": user_name}
            pieces = (
                piece
                for text, field in _parts(template)
                for piece in (text and _literal(text), field and values.get(field, "each.content"))
            )
            return "".join(f"{{{{ {piece} }}}}" for piece in pieces if piece)

        return (
            "{{ added_bos_token }}{% for each in messages %}"
            f'{{% if each.role == "system" %}}{jinja(self.memory_template)}'
            f'{{% elif each.role == "assistant" %}}{jinja(self.bot_template)}'
            f"{{% else %}}{jinja(self.user_template)}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{jinja(self.response_template)}{{% endif %}}"
        )


def fill(template: str, **values: str) -> str:
    """One pass, so braces in a value stay as they are."""
    return "".join(text + (values[field] if field else "") for text, field in _parts(template))


def _parts(template: str) -> Iterator[tuple[str, str | None]]:
    return ((text, field) for text, field, _, _ in string.Formatter().parse(template))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _check(name: str, template: str, allowed: Iterable[str]) -> None:
    advice = f"it may use {', '.join(f'{{{each}}}' for each in allowed)}, and {{{{ or }}}} for a brace"
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError:
        raise RequestError(f"{name} has an unmatched brace; {advice}", f"formatter.{name}") from None
    for _, field, spec, conversion in parts:
        if field is not None and (field not in allowed or spec or conversion):
            written = field + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
            raise RequestError(f"{name} has the unknown field {{{written:.60}}}; {advice}", f"formatter.{name}")


class Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sender: str
    message: str


class ChatForm(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`memory` is the bot's persona, and `prompt` an example dialogue. Any sender but `bot_name` is the user."""

    memory: str = ""
    prompt: str = ""
    chat_history: tuple[Line, ...] = ()
    bot_name: str = BOT_NAME
    user_name: str = USER_NAME

    def __post_init__(self) -> None:
        if self.bot_name == self.user_name:
            raise RequestError("bot_name and user_name must differ", "bot_name")

    def text(self, formatter: Formatter) -> str:
        """An empty memory or prompt is left out with its template."""
        filled = partial(fill, bot_name=self.bot_name, user_name=self.user_name)
        parts = [self.memory_text(formatter), self.prompt and filled(formatter.prompt_template, prompt=self.prompt)]
        for line in self.chat_history:
            template = formatter.bot_template if line.sender == self.bot_name else formatter.user_template
            parts.append(filled(template, message=line.message))
        return "".join(parts) + filled(formatter.response_template)

    def memory_text(self, formatter: Formatter) -> str:
        names = {"bot_name": self.bot_name, "user_name": self.user_name}
        return self.memory and fill(formatter.memory_template, memory=self.memory, **names)

    def messages(self) -> list[dict[str, str]]:
        """For a model's own chat template."""
        system = "\n\n".join(each for each in (self.memory, self.prompt) if each)
        return [{"role": "system", "content": system}] * bool(system) + [
            {"role": "assistant" if line.sender == self.bot_name else "user", "content": line.message}
            for line in self.chat_history
        ]


Count = Callable[[ChatForm], Awaitable[int]]


async def truncate(form: ChatForm, window: int, count: Count, count_memory: Count, *, by_message: bool) -> ChatForm:
    """`count` gives the tokens of a form's whole input, so the result is within `window` however its parts join.

    Only the form's fields are cut, so every template keeps its markup.
    """

    async def memory_fits(candidate: ChatForm) -> bool:
        return await count_memory(candidate) <= window // 2

    async def fits(candidate: ChatForm) -> bool:
        return await count(candidate) <= window

    memory, prompt, lines = form.memory, form.prompt, form.chat_history
    form, _ = await _most(len(memory), lambda size: replace(form, memory=memory[:size]), memory_fits)

    def newest(size: int) -> ChatForm:
        return replace(form, prompt="", chat_history=lines[len(lines) - size :])

    kept, whole = await _most(len(lines), newest, fits)
    if whole < len(lines) and not (by_message and whole):
        line = lines[-whole - 1]

        def with_end_of_line(size: int) -> ChatForm:
            return replace(kept, chat_history=(Line(line.sender, line.message[-size:]), *kept.chat_history))

        longer, size = await _most(len(line.message), with_end_of_line, fits)
        kept = longer if size else kept
    elif whole == len(lines):
        kept, _ = await _most(len(prompt), lambda size: replace(kept, prompt=prompt[len(prompt) - size :]), fits)
    if not kept.chat_history and (lines or not await fits(kept)):
        raise RequestError(f"the names and templates leave no room in max_input_tokens, {window}", "chat_history")
    return kept


async def _most(
    limit: int, build: Callable[[int], ChatForm], fits: Callable[[ChatForm], Awaitable[bool]]
) -> tuple[ChatForm, int]:
    """The largest size up to `limit` that fits, or 0. It grows from below, so no try is far past the window."""
    good, bad, size = 0, limit + 1, min(limit, _FIRST_TRY)
    while bad - good > 1:
        good, bad = (size, bad) if await fits(build(size)) else (good, size)
        size = min(limit, 2 * good) if bad > limit else (good + bad) // 2
    return build(good), good
