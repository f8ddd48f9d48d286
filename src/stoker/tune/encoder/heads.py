"""From labelled lines and an encoder to calibrated heads."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from stoker.checkpoint.question_heads import QuestionHead
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.decisions.answers import log_softmax
from stoker.decisions.encoder import StateVectors, find_head
from stoker.decisions.fitting import fit_temperature, tempered
from stoker.decisions.labelled import Example, request_body
from stoker.decisions.metrics import Prediction, nll, summarize
from stoker.errors import ConfigError, RequestError
from stoker.llm.loading import load_model
from stoker.system.progress import Progress
from stoker.system.textfile import Json, parse_lines
from stoker.tune.data import DataFile
from stoker.tune.encoder.linear import USUAL_PENALTY, fit_path

_LINES_AT_ONCE = 256


@dataclass(frozen=True)
class Labels:
    """Of one question: the indexes of the lines that ask it, and their labels and targets in the head's order."""

    lines: list[int]
    labels: list[int]
    targets: Floats


@dataclass(frozen=True)
class Embedded:
    """A file's states: their vectors, and the tokens of each one's parts. `asked` is by question."""

    vectors: Floats
    tokens: list[list[list[int]]]
    asked: Mapping[str, Labels]


@dataclass(frozen=True)
class Fitted:
    """`dev` has the heads' metrics, and `untrained` those of a guess. Both are empty without dev data."""

    heads: dict[str, QuestionHead]
    dev: dict[str, float]
    untrained: dict[str, float]


def questions_of(train: DataFile) -> Json:
    """Each as it is first asked."""
    questions: Json = {}
    for example in train.items:
        if example.golds.keys() - questions.keys():
            questions |= {
                id: each for id, each in request_body(example.record)["questions"].items() if id not in questions
            }
    return questions


def labels_of(file: DataFile, questions: Json) -> dict[str, Labels]:
    """Raises one ConfigError that names the lines which ask anything else."""
    found: dict[tuple[str, int], tuple[str, list[int]]] = {}  # a table's rows share their questions
    rows = defaultdict(list)

    def place(_: int, index: int) -> None:
        example: Example = file.items[index]
        for name, question in example.request.questions.items():
            if (key := (name, id(question))) not in found:
                try:
                    found[key] = find_head(questions, name, question)
                except RequestError:
                    problem = f"an encoder learns fixed questions, and {name!r:.80} is not as training first asks it"
                    raise RequestError(problem) from None
            (own, order), gold = found[key], example.golds[name]
            rows[own].append((index, order[gold.label], np.array(gold.target, np.float32)[np.argsort(order)]))

    parse_lines(file.path, ((each.line, index) for index, each in enumerate(file.items)), place)
    columns = {name: list(zip(*each, strict=True)) for name, each in rows.items()}
    return {
        name: Labels(list(lines), list(labels), np.stack(targets)) for name, (lines, labels, targets) in columns.items()
    }


def require_contrast(file: DataFile, asked: Mapping[str, Labels]) -> None:
    for name, each in asked.items():
        if (each.targets == each.targets[0]).all():
            raise ConfigError(f"{file.path} has only one label for {name!r:.80}, and a head needs two or more to learn")


def embed(config: Config, files: Sequence[tuple[DataFile, Mapping[str, Labels]]], progress: Progress) -> list[Embedded]:
    """By the engine, as serving will."""
    embedded = []
    with (
        closing(load_model(config)) as model,
        progress("Embedding", sum(len(file.items) for file, _ in files)) as advance,
    ):
        for file, asked in files:
            vectors, tokens = [], []
            for start in range(0, len(file.items), _LINES_AT_ONCE):
                states = [(each.line, each.request.state) for each in file.items[start : start + _LINES_AT_ONCE]]
                try:
                    batch = StateVectors(model, [state for _, state in states])
                except RequestError:
                    parse_lines(file.path, states, lambda _, state: StateVectors(model, [state]))  # names the lines
                    raise
                batch.job.run()
                vectors.append(batch.vectors())
                tokens += batch.tokens()
                advance(len(states))
            embedded.append(Embedded(np.concatenate(vectors), tokens, asked))
    return embedded


def fit_heads(questions: Json, train: Embedded, dev: Embedded | None = None) -> Fitted:
    """The dev data chooses each head's penalty, and its temperature, which is folded into its weights."""
    heads, answers = {}, []
    for name, question in questions.items():
        path = fit_path(train.vectors[train.asked[name].lines], train.asked[name].targets)
        if dev and name in dev.asked:
            fits = [_calibrated(question, weight, dev.vectors, dev.asked[name]) for _, weight in path]
            heads[name], predictions = min(fits, key=lambda each: nll(each[1]))
            answers += predictions
        else:
            *_, (_, weight) = takewhile(lambda each: each[0] >= USUAL_PENALTY, path)
            heads[name] = QuestionHead(question, weight)
    if not answers:
        return Fitted(heads, {}, {})
    summary, sizes = summarize(answers), [len(each.probabilities) for each in answers]
    guess = {"accuracy": sum(1 / each for each in sizes) / len(sizes), "nll": sum(map(math.log, sizes)) / len(sizes)}
    return Fitted(heads, {name: summary[name] for name in ("accuracy", "nll", "ece")}, guess)


def _calibrated(question: Json, weight: Floats, vectors: Floats, dev: Labels) -> tuple[QuestionHead, list[Prediction]]:
    logits = vectors[dev.lines] @ weight[:, :-1].T + weight[:, -1]
    rows = zip(logits, dev.labels, dev.targets.tolist(), strict=True)
    predictions = [
        Prediction(question["type"], np.exp(log_softmax(each)), label, target) for each, label, target in rows
    ]
    temperature = fit_temperature(predictions)
    return QuestionHead(question, weight / temperature), [tempered(each, temperature) for each in predictions]
