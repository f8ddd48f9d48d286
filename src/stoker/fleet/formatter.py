"""Chaiverse's formatter: five templates that lay out a chat as plain text."""

import json
import string
from collections.abc import Iterable, Iterator

import msgspec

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
