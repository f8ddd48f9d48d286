"""Texts, pairs and conversations to the scores of a sequence-classification head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.chat.conversation import Conversation
from stoker.chat.reading import read_conversation
from stoker.checkpoint.weight import Floats
from stoker.engine.request import Prefilled, Probe, Request
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.llm.texts import Fitter, Input, Pair, ReadingJob, Text, read_inputs, reading_request
from stoker.models.heads import Classifier


@dataclass(frozen=True)
class Classification:
    """`label` has the highest logit. `probs` and `logits` are by label, in the model's order."""

    label: str
    probs: Mapping[str, float]
    logits: Mapping[str, float]


@dataclass(frozen=True)
class Relevance:
    """Of the document at `index`. `score` is the sigmoid of `logit`."""

    index: int
    score: float
    logit: float


class ClassifyingJob(ReadingJob):
    def __init__(
        self, model: Model, inputs: Sequence[Input | Conversation], *, truncate: bool = False, name: str = "input"
    ) -> None:
        self.classifier = classifier_of(model)
        texts = _texts(model, inputs, truncate, name)
        super().__init__(model, texts, [_probe(self.classifier, text) for text in texts], name)

    def logits(self) -> list[Floats]:
        """Once it has ended. Raises EngineError if it failed."""
        return [self.classifier.logits(states[0]) for states in self.states()]

    def classifications(self) -> list[Classification]:
        labels, squashing, results = self.classifier.labels, self.classifier.squashing, []
        for logits in self.logits():
            wide = logits.astype(np.float64)
            probs = wide if squashing == "none" else (_softmax if squashing == "softmax" else _sigmoid)(wide)
            by_label = (dict(zip(labels, each.tolist(), strict=True)) for each in (probs, wide))
            results.append(Classification(labels[logits.argmax()], *by_label))
        return results


class PairScoringJob(ClassifyingJob):
    def __init__(self, model: Model, pairs: Sequence[Pair], *, truncate: bool, name: str) -> None:
        if (count := len(classifier_of(model).labels)) > 2:
            raise RequestError(f"{model.name} has {count} labels, and reranking needs one or two", "model")
        super().__init__(model, pairs, truncate=truncate, name=name)

    def relevances(self) -> list[Relevance]:
        odds = np.array([_log_odds(each) for each in self.logits()], np.float64)
        return list(map(Relevance, range(len(odds)), _sigmoid(odds).tolist(), odds.tolist()))


class RerankingJob(PairScoringJob):
    def __init__(
        self, model: Model, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool = False
    ) -> None:
        if not isinstance(query, str):
            raise RequestError("query must be a string", "query")
        if not isinstance(documents, list | tuple) or not all(isinstance(each, str) for each in documents):
            raise RequestError("documents must be a list of strings", "documents")
        if top_n is not None and (isinstance(top_n, bool) or not isinstance(top_n, Integral) or top_n < 1):
            raise RequestError(f"top_n must be a whole number of at least 1, not {top_n!r:.40}", "top_n")
        self._top_n = top_n
        super().__init__(model, [(query, each) for each in documents], truncate=truncate, name="documents")

    def ranking(self) -> list[Relevance]:
        """Best first. Of equals, the earlier is first."""
        return sorted(self.relevances(), key=lambda each: -each.logit)[: self._top_n]


def read_scored(given: Any, name: str) -> tuple[Sequence[Input | Conversation], bool]:
    """As `read_inputs`, with pairs and lists of messages."""

    def is_chat(value: Any) -> bool:
        return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)

    if is_chat(given):
        return [read_conversation(given)], True
    if isinstance(given, list | tuple) and any(map(is_chat, given)):
        return [read_conversation(each) for each in given], False
    return read_inputs(given, name, pairs=True)


def classifier_of(model: Model) -> Classifier:
    if not model.heads.classifier:
        raise RequestError(f"{model.name} has no sequence-classification head, so it cannot score text", "model")
    return model.heads.classifier


def scoring_request(model: Model, text: Text) -> Request:
    return reading_request(model, text, _probe(classifier_of(model), text))


def reward(model: Model, read: Prefilled) -> float:
    """The logit of a head with one label, and otherwise the log-odds of the last label."""
    assert read.hidden is not None
    return _log_odds(classifier_of(model).logits(read.hidden[0] * model.heads.scale))


def _texts(model: Model, inputs: Sequence[Input | Conversation], truncate: bool, name: str) -> list[Text]:
    def plain(each: Input | Conversation) -> Input:
        if not isinstance(each, Conversation):
            return each
        return model.text_prompt(model.render(replace(each, ending="closed")), add_special_tokens=False)

    return Fitter(model.tokenizer, model.engine.max_model_len, truncate, name).fit([*map(plain, inputs)])


def _probe(classifier: Classifier, text: Text) -> Probe:
    if classifier.reads_mean:
        return Probe(positions=range(len(text.tokens)), mean=True)
    unpadded = (at for at in reversed(range(len(text.tokens))) if text.tokens[at] != classifier.padding)
    return Probe(positions=[0 if classifier.of_encoder else next(unpadded, 0)])


def _log_odds(logits: Floats) -> float:
    return float(logits[-1] - (np.logaddexp.reduce(logits[:-1]) if len(logits) > 1 else 0))


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: NDArray[np.float64]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = np.exp(x - np.logaddexp.reduce(x))
    return shares
