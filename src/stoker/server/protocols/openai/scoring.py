"""Reranking, in the forms that Cohere and Jina gave it, and `/v1/score` and `/v1/classify`, in vLLM's."""

import time
from typing import Annotated, Any

import msgspec
import numpy as np

from stoker.chat.reading import read_conversation
from stoker.errors import RequestError
from stoker.llm.embedding import EmbeddingJob
from stoker.llm.model import Model
from stoker.llm.scoring import ClassifyingJob, PairScoringJob, RerankingJob, read_scored
from stoker.models.heads import normalize
from stoker.server.http.bodies import Json, choose_model, convert
from stoker.server.protocols.reading import ReadingExchange, check_inputs, reading_fields, usage

_LONGEST_TOKEN = 64  # characters, near enough


class _Document(msgspec.Struct):
    text: str


class _RerankRequest(msgspec.Struct):
    query: str
    documents: list[str | _Document]
    model: str | None = None
    top_n: int | None = None
    return_documents: bool = True
    truncate: bool = False


class _RerankV2Request(_RerankRequest):
    """Cohere's defaults."""

    return_documents: bool = False
    truncate: bool = True
    max_tokens_per_doc: Annotated[int, msgspec.Meta(ge=1)] = 4096


class _ScoreRequest(msgspec.Struct):
    text_1: str | list[str]
    text_2: str | list[str]
    model: str | None = None
    use_activation: bool = True
    truncate: bool = False


_SIDES = {"queries": "text_1", "data_1": "text_1", "documents": "text_2", "items": "text_2", "data_2": "text_2"}


class _ClassifyRequest(msgspec.Struct):
    input: Any = None
    messages: Any = None
    model: str | None = None
    truncate: bool = False


def rerank(model: Model, body: Json, form: type[_RerankRequest] = _RerankRequest) -> ReadingExchange:
    request = convert(body, form)
    reading_fields(form).check(body)
    model = choose_model(model, request.model)
    documents = [each if isinstance(each, str) else each.text for each in request.documents]
    check_inputs(documents, "documents")
    kept = documents
    if isinstance(request, _RerankV2Request):
        kept = [_start(model, each, request.max_tokens_per_doc) for each in documents]
    job = RerankingJob(model, request.query, kept, top_n=request.top_n, truncate=request.truncate)

    def answer() -> Json:
        results = [
            {"index": each.index, "relevance_score": each.score, "logit": each.logit}
            | {"truncated": job.texts[each.index].truncated or kept[each.index] != documents[each.index]}
            | ({"document": {"text": documents[each.index]}} if request.return_documents else {})
            for each in job.ranking()
        ]
        return {"id": f"rerank-{job.id}", "model": model.name, "results": results, "usage": usage(job)}

    return ReadingExchange(job, answer)


def rerank_v2(model: Model, body: Json) -> ReadingExchange:
    return rerank(model, body, _RerankV2Request)


def _start(model: Model, text: str, most: int) -> str:
    """As far as its first `most` tokens go. A longer start than the context is left for the job to cut."""
    if most >= model.engine.max_model_len:
        return text
    offsets = model.tokenizer.backend.encode(text[: _LONGEST_TOKEN * (most + 1)], add_special_tokens=False).offsets
    return text[: offsets[most][0]] if len(offsets) > most else text


def score(model: Model, body: Json) -> ReadingExchange:
    """A classifier scores each pair. Any other model gives the cosine of their vectors."""
    body = {_SIDES.get(name, name): value for name, value in body.items()}
    request = convert(body, _ScoreRequest)
    reading_fields(_ScoreRequest, harmless="encoding_format request_id").check(body)
    model = choose_model(model, request.model)
    firsts, seconds = ([each] if isinstance(each, str) else each for each in (request.text_1, request.text_2))
    check_inputs(seconds, "text_2")
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(f"text_1 must be one text, or as many as text_2's {len(seconds)}", "text_1")
    job: PairScoringJob | EmbeddingJob
    if model.heads.classifier:
        pairs = [(firsts[at % len(firsts)], each) for at, each in enumerate(seconds)]
        job = PairScoringJob(model, pairs, truncate=request.truncate, name="text_2")
    else:
        job = EmbeddingJob(model, [*seconds, *firsts], truncate=request.truncate, name="text_2")

    def answer() -> Json:
        if isinstance(job, PairScoringJob):
            scores = [each.score if request.use_activation else each.logit for each in job.relevances()]
        else:
            units = np.array([normalize(each) for each in job.vectors()])
            scores = (units[: len(seconds)] * units[len(seconds) :]).sum(axis=1).tolist()
        cuts = [text.truncated for text in job.texts]
        first_cuts = cuts[len(seconds) :] or [False]
        data = [
            {"index": at, "object": "score", "score": each, "truncated": cuts[at] or first_cuts[at % len(first_cuts)]}
            for at, each in enumerate(scores)
        ]
        head = {"id": f"score-{job.id}", "object": "list", "created": int(time.time()), "model": model.name}
        return head | {"data": data, "usage": usage(job)}

    return ReadingExchange(job, answer)


def classify(model: Model, body: Json) -> ReadingExchange:
    request = convert(body, _ClassifyRequest)
    reading_fields(_ClassifyRequest).check(body)
    model = choose_model(model, request.model)
    if (request.input is None) == (request.messages is None):
        raise RequestError("give either input or messages", "input")
    name = "input" if request.messages is None else "messages"
    inputs = read_scored(request.input, name)[0] if name == "input" else [read_conversation(request.messages)]
    check_inputs(inputs, name)
    job = ClassifyingJob(model, inputs, truncate=request.truncate, name=name)

    def answer() -> Json:
        labels = job.classifier.labels
        data = [
            {"index": index, "label": each.label, "probs": [*each.probs.values()], "logits": [*each.logits.values()]}
            | {"num_classes": len(labels), "truncated": text.truncated}
            for index, (each, text) in enumerate(zip(job.classifications(), job.texts, strict=True))
        ]
        head = {"id": f"classify-{job.id}", "object": "list", "model": model.name}
        return head | {"labels": labels, "data": data, "usage": usage(job)}

    return ReadingExchange(job, answer)
