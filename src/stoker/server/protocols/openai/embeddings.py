"""`/v1/embeddings`."""

import base64
from typing import Any, Literal

import msgspec

from stoker.checkpoint.weight import Floats
from stoker.llm.embedding import EmbeddingJob
from stoker.llm.model import Model
from stoker.llm.texts import read_inputs
from stoker.server.http.bodies import Json, choose_model, convert
from stoker.server.protocols.openai.token_ids import read_token_ids
from stoker.server.protocols.reading import ReadingExchange, check_inputs, reading_fields, usage


class _EmbeddingRequest(msgspec.Struct):
    input: Any
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False
    own_token_ids: bool = False


FIELDS = reading_fields(_EmbeddingRequest)


def prepare(model: Model, body: Json, offline: bool = False) -> ReadingExchange:
    request = convert(body, _EmbeddingRequest)
    FIELDS.check(body)
    model, (inputs, _) = choose_model(model, request.model), read_inputs(request.input, "input")
    check_inputs(inputs, "input")
    if not request.own_token_ids:
        inputs = read_token_ids(model.tokenizer, inputs, offline=offline)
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
