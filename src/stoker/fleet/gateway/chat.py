"""A reply to a chat in Chaiverse's form."""

import httpx2
import msgspec

from stoker.errors import RequestError
from stoker.fleet.chat_form import ChatForm, truncate
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.upstream import ask
from stoker.fleet.release import Release
from stoker.server.http.bodies import Json

# Text that is this much longer than the window cannot fit, and is not sent to be counted.
_MOST_CHARACTERS_A_TOKEN = 256


class Reply(msgspec.Struct, frozen=True):
    model_input: str
    model_output: str


async def converse(http: httpx2.AsyncClient, release: Release, address: Address, form: ChatForm) -> Reply:
    """With the submission's formatter or else its chat template, its truncation and its generation parameters."""
    formatter, params = release.submission.formatter, release.submission.generation_params
    window = params.max_input_tokens
    if not (form.memory or form.prompt or form.chat_history):
        raise RequestError("give at least one of memory, prompt and chat_history", "chat_history")

    async def post(path: str, body: Json) -> Json:
        return await ask(http, address, path, body | {"model": release.submission_id})

    def laid_out(chat: ChatForm) -> Json:
        # A reply of a few dozen tokens, ended by a newline, has no room for reasoning.
        return {"prompt": chat.text(formatter)} if formatter else {"messages": chat.messages(), "thinking": False}

    async def tokens_in(body: Json) -> int:
        if len(msgspec.json.encode(body)) > _MOST_CHARACTERS_A_TOKEN * window:
            return window + 1
        return int((await post("/tokenize", body))["count"])

    async def count(chat: ChatForm) -> int:
        return await tokens_in(laid_out(chat))

    async def count_memory(chat: ChatForm) -> int:
        text = chat.memory_text(formatter) if formatter else chat.memory
        return await tokens_in({"prompt": text, "add_special_tokens": False})

    by_message = formatter is None or formatter.truncate_by_message
    given = laid_out(await truncate(form, window, count, count_memory, by_message=by_message))
    if formatter:
        answer = await post("/v1/completions", given | params.request_fields())
        return Reply(given["prompt"], answer["choices"][0]["text"].strip())
    shown = await post("/detokenize", {"tokens": (await post("/tokenize", given))["tokens"]})
    answer = await post("/v1/chat/completions", given | params.request_fields())
    return Reply(shown["prompt"], (answer["choices"][0]["message"]["content"] or "").strip())
