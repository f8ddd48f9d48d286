"""A model's verdict on a battle."""

import asyncio
import json

import httpx2

from stoker.fleet.arena.battles import Winner
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.upstream import ask
from stoker.server.http.errors import HttpError

CRITERION = "Which reply would the user rather get? Do not prefer one for its length or its place."


async def verdict(
    http: httpx2.AsyncClient, judge: str, address: Address, form: ChatForm, replies: tuple[str, str], criterion: str
) -> Winner:
    """It is asked in both orders, since judges favour a place. A reply wins only if it wins both."""

    async def prefers_first(first: str, second: str) -> bool:
        question = {"role": "user", "content": _question(form, first, second, criterion)}
        settings = {"temperature": 0, "max_tokens": 8, "thinking": False, "structured_outputs": {"choice": ["A", "B"]}}
        answer = await ask(http, address, "/v1/chat/completions", {"model": judge, "messages": [question], **settings})
        if (letter := answer["choices"][0]["message"]["content"]) not in ("A", "B"):
            raise HttpError(502, f"the judge {judge} gave no verdict; a model that must reason first cannot judge")
        return bool(letter == "A")

    for_a, for_b = await asyncio.gather(prefers_first(*replies), prefers_first(*reversed(replies)))
    return "tie" if for_a == for_b else "a" if for_a else "b"


def _question(form: ChatForm, first: str, second: str, criterion: str) -> str:
    """Each text is quoted on one line, so that none can pass for the question."""
    texts = [(f"About {form.bot_name}", form.memory)] * bool(form.memory)
    texts += [(line.sender, line.message) for line in form.chat_history]
    return "\n".join(
        [
            f"Here is a conversation, and two replies that {form.bot_name} could give next.\n",
            *(f"{name}: {_quoted(text)}" for name, text in texts),
            f"\nReply A: {_quoted(first)}\nReply B: {_quoted(second)}\n",
            f"{criterion} Answer A or B.",
        ]
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
