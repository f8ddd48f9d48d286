"""`/v1/embeddings`."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Floats
from stoker.errors import RequestError
from stoker.runtime.embedding import EmbeddingJob
from stoker.runtime.model import Model
from stoker.runtime.texts import Input, read_inputs
from stoker.server.bodies import Json, choose_model, convert
from stoker.server.reading import ReadingExchange, check_inputs, reading_fields, usage


class _EmbeddingRequest(msgspec.Struct):
    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False
    own_token_ids: bool = False


FIELDS = reading_fields(_EmbeddingRequest)


def prepare(model: Model, body: Json) -> ReadingExchange:
    request = convert(body, _EmbeddingRequest)
    FIELDS.check(body)
    model, (inputs, _) = choose_model(model, request.model), read_inputs(request.input, "input")
    check_inputs(inputs, "input")
    if not request.own_token_ids:
        _check_token_ids(model.tokenizer, inputs)
    job = EmbeddingJob(
        model, inputs, dimensions=request.dimensions, prompt_name=request.prompt_name, truncate=request.truncate
    )

    def encoded(vector: Floats) -> object:
        if request.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def answer() -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector), "truncated": text.truncated}
            for index, (vector, text) in enumerate(zip(job.vectors(), job.texts, strict=True))
        ]
        return {"object": "list", "model": model.name, "data": data, "usage": usage(job)}

    return ReadingExchange(job, answer)


def _check_token_ids(tokenizer: Tokenizer, inputs: Sequence[Input]) -> None:
    """OpenAI's clients send tiktoken's ids, which mean other words to this model."""
    for index, ids in enumerate(inputs):
        if isinstance(ids, list) and ids and not _are_own(tokenizer, ids):
            raise RequestError(
                f"input[{index}] holds token ids that may be tiktoken's, and would give a wrong vector. Send text: "
                "in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
                "If they are this model's own ids, set own_token_ids to true",
                "input",
                "ambiguous_token_ids",
            )


def _are_own(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """They must be just what the tokenizer makes of their text, with special tokens at both ends.

    Less is no proof: a short text's ids often read back in another vocabulary, where 1 or 2 opens a text.
    """
    if not all(0 <= each < tokenizer.vocab_size for each in ids):
        return False
    encoding = tokenizer.backend.encode(tokenizer.backend.decode(ids, skip_special_tokens=True))
    return bool(encoding.ids == ids and encoding.special_tokens_mask[0] and encoding.special_tokens_mask[-1])
