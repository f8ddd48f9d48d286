"""`/api/embed`, and the older `/api/embeddings`. A request with nothing to embed only loads the model."""

import logging
import time
from typing import Any

import msgspec

from stoker.llm.embedding import EmbeddingJob
from stoker.llm.model import Model
from stoker.llm.texts import read_inputs
from stoker.models.heads import normalize
from stoker.server.http.bodies import Json, convert
from stoker.server.protocols.reading import ReadingExchange, check_inputs, reading_fields

logger = logging.getLogger("stoker")


class _EmbedRequest(msgspec.Struct):
    input: Any = ""
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = True


class _LegacyRequest(msgspec.Struct):
    prompt: str = ""
    truncate: bool = True


FIELDS = reading_fields(_EmbedRequest, harmless="options keep_alive")
LEGACY_FIELDS = reading_fields(_LegacyRequest, harmless="options keep_alive")


def embed(model: Model, body: Json) -> ReadingExchange | Json:
    request, began = convert(body, _EmbedRequest), time.monotonic()
    FIELDS.check(body)
    if request.input in ("", []):
        return {"model": model.name, "embeddings": []}
    inputs, _ = read_inputs(request.input, "input")
    check_inputs(inputs, "input")
    job = EmbeddingJob(
        model, inputs, dimensions=request.dimensions or None, prompt_name=request.prompt_name, truncate=request.truncate
    )
    _log_cuts(model, job)

    def answer() -> Json:
        return {
            "model": model.name,
            "embeddings": [normalize(each).tolist() for each in job.vectors()],  # as Ollama's always are
            "truncated": [text.truncated for text in job.texts],
            "total_duration": int(1e9 * (time.monotonic() - began + exchange.load_seconds)),
            "load_duration": int(1e9 * exchange.load_seconds),
            "prompt_eval_count": job.token_count,
        }

    exchange = ReadingExchange(job, answer)
    return exchange


def embed_one(model: Model, body: Json) -> ReadingExchange | Json:
    request = convert(body, _LegacyRequest)
    LEGACY_FIELDS.check(body)
    if not request.prompt:
        return {"embedding": []}
    job = EmbeddingJob(model, [request.prompt], truncate=request.truncate, name="prompt")
    _log_cuts(model, job)
    return ReadingExchange(job, lambda: {"embedding": job.vectors()[0].tolist(), "truncated": job.texts[0].truncated})


def _log_cuts(model: Model, job: EmbeddingJob) -> None:
    if cut := [text for text in job.texts if text.truncated]:
        message = "truncated %d of %d inputs to the %d tokens that %s reads; send truncate: false to have them refused"
        logger.warning(message, len(cut), len(job.texts), len(cut[0].tokens), model.name)
