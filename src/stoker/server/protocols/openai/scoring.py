"""`/v1/rerank`, in the form that Cohere and Jina gave it, and `/v1/classify`, in vLLM's."""

from typing import Any

import msgspec

from stoker.chat.reading import read_conversation
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.llm.scoring import ClassifyingJob, RerankingJob, read_scored
from stoker.server.http.bodies import Json, choose_model, convert
from stoker.server.protocols.reading import ReadingExchange, check_inputs, reading_fields, usage


class _Document(msgspec.Struct):
    text: str


class _RerankRequest(msgspec.Struct):
    query: str
    documents: list[str | _Document]
    model: str | None = None
    top_n: int | None = None
    return_documents: bool = True
    truncate: bool = False


class _ClassifyRequest(msgspec.Struct):
    input: Any = None
    messages: Any = None
    model: str | None = None
    truncate: bool = False


def rerank(model: Model, body: Json) -> ReadingExchange:
    request = convert(body, _RerankRequest)
    reading_fields(_RerankRequest).check(body)
    model = choose_model(model, request.model)
    documents = [each if isinstance(each, str) else each.text for each in request.documents]
    check_inputs(documents, "documents")
    job = RerankingJob(model, request.query, documents, top_n=request.top_n, truncate=request.truncate)

    def answer() -> Json:
        results = [
            {"index": each.index, "relevance_score": each.score, "logit": each.logit}
            | {"truncated": job.texts[each.index].truncated}
            | ({"document": {"text": documents[each.index]}} if request.return_documents else {})
            for each in job.ranking()
        ]
        return {"id": f"rerank-{job.id}", "model": model.name, "results": results, "usage": usage(job)}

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
