"""`/tokenize` and `/detokenize`, in vLLM's form."""

from functools import cache, partial
from itertools import accumulate

import msgspec

from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.server.http.bodies import Json, convert
from stoker.server.http.known import Fields
from stoker.server.protocol import ModelRoute, Protocol
from stoker.server.protocols.openai.chat import FIELDS as CHAT_FIELDS
from stoker.server.protocols.openai.chat import conversation_of
from stoker.server.protocols.openai.logprobs import token_name
from stoker.server.reply_size import MAX_REPLY_TOKENS


class _TokenizeRequest(msgspec.Struct):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _DetokenizeRequest(msgspec.Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


def tokenize(model: Model, body: Json) -> Json:
    request = convert(body, _TokenizeRequest)
    if (request.prompt is None) == (body.get("messages") is None):
        raise RequestError("give either prompt or messages", "prompt")
    if request.prompt is not None:
        Fields(_TokenizeRequest, honoured="model").check(body)
        text, special = request.prompt, request.add_special_tokens is not False
    else:
        CHAT_FIELDS.check({name: body[name] for name in body if name not in _TokenizeRequest.__struct_fields__})
        text, special = model.render(conversation_of(body)), bool(request.add_special_tokens)
    counts = accumulate(map(len, model.tokenizer.runs(text))) if len(text) > MAX_REPLY_TOKENS // 4 else ()
    if any(count > MAX_REPLY_TOKENS for count in counts):
        raise RequestError(f"the text has over {MAX_REPLY_TOKENS} tokens, which is all that a reply may hold", "prompt")
    ids = model.tokenize(text, add_special_tokens=special)
    names = list(map(cache(partial(token_name, model.tokenizer)), ids)) if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.engine.max_model_len, "tokens": ids, "token_strs": names}


def detokenize(model: Model, body: Json) -> Json:
    request = convert(body, _DetokenizeRequest)
    Fields(_DetokenizeRequest, honoured="model").check(body)
    return {"prompt": model.detokenize(request.tokens, skip_special_tokens=request.skip_special_tokens)}


PROTOCOL = Protocol([ModelRoute("/tokenize", tokenize), ModelRoute("/detokenize", detokenize)])
