"""Decisions by an encoder: a state's vector, and the head of each fixed question."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.decisions.questions import Content, Question, read_question, render
from stoker.decisions.tables import folded
from stoker.errors import RequestError
from stoker.llm.embedding import EmbeddingJob
from stoker.llm.model import Model
from stoker.models.heads import normalize
from stoker.system.textfile import Json

_MOST_PARTS, _MOST_CHARACTERS = 128, 1 << 20


class StateVectors:
    """Run `job` to its end, and then take the `vectors`. A state that is too long is read in parts, and never cut."""

    def __init__(self, model: Model, states: Sequence[Content]) -> None:
        """Raises RequestError if one is too long even so."""
        texts = [render(each) for each in states]
        if (job := _job(model, texts)) is not None:
            self._parts, self.job = [[each] for each in texts], job
        else:
            self._parts = [_split(model, each, _MOST_PARTS) for each in texts]
            self.job = EmbeddingJob(model, [part for parts in self._parts for part in parts], name="state")

    def tokens(self) -> list[list[list[int]]]:
        """Of each part of each state."""
        texts = iter(self.job.texts)
        return [[next(texts).tokens for _ in parts] for parts in self._parts]

    def vectors(self) -> Floats:
        """A unit vector for each state: the mean of its parts', by their lengths."""
        lengths = np.array([len(each.tokens) for each in self.job.texts], np.float32)
        starts = np.cumsum([0, *map(len, self._parts[:-1])])
        return np.stack([normalize(each) for each in np.add.reduceat(self.job.vectors() * lengths[:, None], starts)])


def _job(model: Model, texts: Sequence[str]) -> EmbeddingJob | None:
    """None if a text is too long."""
    try:
        return EmbeddingJob(model, texts, name="state")
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        return None


def _split(model: Model, text: str, most: int) -> list[str]:
    """Into halves, at a space near the middle if there is one, until each fits."""
    if _job(model, [text]) is not None:
        return [text]
    if most == 1 or len(text) > _MOST_CHARACTERS:
        message = f"the state is too long, even in {_MOST_PARTS} parts of {model.engine.max_model_len} tokens"
        raise RequestError(message, "state", "context_length_exceeded")
    middle = len(text) // 2
    cut = text.find(" ", middle, middle + len(text) // 8)
    cut = middle if cut < 0 else cut
    return _split(model, text[:cut], most // 2) + _split(model, text[cut:], most // 2)


def find_head(learnt: Mapping[str, Json], name: str, question: Question) -> tuple[str, list[int]]:
    """Which of the `learnt` questions this is, and that one's place for each option. Raises RequestError if none."""
    for id in sorted(learnt, key=lambda each: each != name):
        own = read_question(learnt[id])
        asked, wording = (folded(render(each.instructions)) for each in (question, own))
        # A question that was made from a column has no wording but the column's name.
        if (asked and asked == wording) or (id == name and (not asked or wording in ("", folded(id)))):
            if _options(question) == _options(own):
                return id, [own.keys.index(key) for key in question.keys]
            if id == name:
                raise _refusal(name, f"which for it is a {own.type} among exactly: {', '.join(_listed(own)):.2000}")
    wordings = {id: render(each.get("instructions")) for id, each in learnt.items()}
    known = (repr(id) + f" ({wording!r:.80})" * (wording not in ("", id)) for id, wording in wordings.items())
    raise _refusal(name, f"and answers only {', '.join(known):.2000}")


def _options(question: Question) -> object:
    """A score's levels have no names but their texts, and a noul may be asked by its criteria alone."""
    described = question.type == "score" or (question.type == "noul" and not question.instructions)
    return question.type, question.descriptions if described else set(question.keys)


def _listed(question: Question) -> Sequence[str]:
    return [render(each) for each in question.descriptions] if question.type == "score" else question.keys


def _refusal(name: str, more: str) -> RequestError:
    return RequestError(f"this model was not tuned on the question {name!r:.80} as it is asked, {more}", "questions")
