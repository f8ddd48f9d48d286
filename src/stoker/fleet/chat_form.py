"""Chaiverse's form of a chat, and the rules that fit it into a window of tokens."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from stoker.errors import RequestError
from stoker.fleet.formatter import BOT_NAME, USER_NAME, Formatter, fill

_FIRST_TRY = 1024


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
