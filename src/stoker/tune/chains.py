"""`stoker chains`: a labelled file, with the model's own sound reasoning added to each question."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.identity import find_identity
from stoker.config import Config
from stoker.decisions.deliberation import Deliberation, sample_chains
from stoker.decisions.labelled import Example, Gold
from stoker.decisions.labelled_table import Columns
from stoker.decisions.questions import DecisionRequest
from stoker.decisions.thinking import Chain
from stoker.errors import ConfigError
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.system.files import writing
from stoker.system.journal import Journal, check_distinct
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import parse_lines, write_text
from stoker.tune.data import DataFile
from stoker.tune.settings import ChainSettings

REASONS = {
    "loop": "were stopped in a loop",
    "budget": "did not end within the budget",
    "repetition": "repeat themselves",
    "empty": "answer without reasoning",
    "wrong": "end in a wrong answer",
    "duplicate": "are the same as another",
    "surplus": "are longer than those kept",
}
_RUN, _MOST_REPEATED = 8, 0.3  # tokens, and the share of such runs that may have come before
logger = logging.getLogger("stoker")
_VERSION = 1
_SEQUENCES_AT_ONCE = 256


@dataclass(frozen=True)
class Sifted:
    """`target` is None where the votes leave the label's as it was."""

    kept: list[str]
    dropped: Counter[str]
    target: list[float] | None


def sift(chains: Sequence[Chain], gold: Gold, settings: ChainSettings) -> Sifted:
    """Every sound chain votes, right or wrong: a question on which they differ is one to be less sure about."""
    kept: list[str] = []
    dropped: Counter[str] = Counter()
    votes = np.zeros(len(gold.target))
    for chain in sorted(chains, key=lambda each: len(each.tokens)):
        if not (reason := _flaw(chain)):
            votes[choice := chain.logprobs.argmax()] += 1
            if choice != gold.label:
                reason = "wrong"
            elif chain.text in kept:
                reason = "duplicate"
            elif len(kept) == settings.keep:
                reason = "surplus"
        if reason:
            dropped[reason] += 1
        else:
            kept.append(chain.text)
    own = np.array(gold.target)
    mixed = own + settings.vote_weight * (votes / votes.sum() - own) if votes.any() else own
    return Sifted(kept, dropped, None if np.allclose(mixed, own) else mixed.round(6).tolist())


def _flaw(chain: Chain) -> str | None:
    if chain.end != "end":
        return chain.end
    runs = [tuple(chain.tokens[start : start + _RUN]) for start in range(len(chain.tokens) - _RUN + 1)]
    if len(runs) - len(set(runs)) > _MOST_REPEATED * len(runs):
        return "repetition"
    return None if chain.text else "empty"


@dataclass(frozen=True)
class ChainReport:
    """`covered` questions have a chain, and `softened` ones a target from votes. `dropped` counts chains by reason."""

    questions: int
    covered: int
    softened: int
    kept: int
    dropped: dict[str, int]

    def lines(self) -> list[str]:
        return [
            f"Kept {self.kept} of {self.kept + sum(self.dropped.values())} chains, for {self.covered} of "
            f"{self.questions} questions; {self.softened} have soft targets from votes",
            *(f"{count:8} {REASONS[reason]}" for reason, count in self.dropped.items()),
        ]


def make_chains(
    config: Config,
    source: Path | DataFile,
    output: Path,
    settings: ChainSettings | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> ChainReport:
    """Finished lines gather in a draft beside `output`, from which the same call resumes."""
    settings, output = settings or ChainSettings(), output.expanduser()
    data = source if isinstance(source, DataFile) else DataFile.read(source, "label", Columns(), progress=progress)
    check_distinct(output, data.path.expanduser())
    if output.exists() and not overwrite:
        raise ConfigError(f"{output} exists; choose another output, or pass --overwrite")
    by_name = {name: getattr(config, name) for name in ("model", "revision", "quant", "chat_template")}  # as 0.1.0 did
    models = {"model": find_identity(config)}, by_name
    runs = [{"version": _VERSION, **model, "data": data.digest, **asdict(settings)} for model in models]
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f"{output.name}.partial")
    with closing(_Draft(path, runs, overwrite)) as draft:
        if draft.done:
            logger.info("Resuming: %d of %d are already done", len(draft.done), len(data.items))
        if pending := data.items[len(draft.done) :]:
            model = load_model(config)
            with closing(model), progress("Reasoning", len(pending)) as advance:
                requests = [(each.line, _request(each, settings)) for each in pending]
                parse_lines(data.path, requests, lambda _, request: bool(Deliberation(model, request)))
                for result in _results(model, pending, settings):
                    draft.add(result)
                    advance(1)
        write_text(output, "".join(json.dumps(each["record"], ensure_ascii=False) + "\n" for each in draft.done))
        path.unlink()
    counts: Counter[str] = Counter()
    for each in draft.done:
        counts.update(each["counts"])
    dropped = {reason: counts[reason] for reason in REASONS if counts[reason]}
    return ChainReport(counts["questions"], counts["covered"], counts["softened"], counts["kept"], dropped)


class _Draft(Journal):
    """Each line names the run that it belongs to: the first of `runs`, which are ways to describe the same one."""

    def __init__(self, path: Path, runs: Sequence[object], overwrite: bool) -> None:
        self.done: list[dict[str, Any]] = []
        self._runs = [hashlib.sha256(json.dumps(run).encode()).hexdigest()[:16] for run in runs]
        self._overwrite = overwrite
        super().__init__(path)

    def add(self, result: dict[str, Any]) -> None:
        self._append(json.dumps({"run": self._runs[0], **result}).encode() + b"\n")
        self.done.append(result)

    def _resume(self) -> None:
        self.done = [each for _, each in self._objects(b'{"run": "', "a line with chains")]
        if any(each.get("run") not in self._runs for each in self.done):
            if not self._overwrite:
                raise ConfigError(f"{self._path} is from another model, input or settings; remove it, or --overwrite")
            self._truncate(0)
            self.done = []


def _request(example: Example, settings: ChainSettings) -> DecisionRequest:
    """Each line has its own seed, or all would draw the same random numbers."""
    overrides = {"thinking": "always", "thinking_votes": settings.samples, "thinking_budget": settings.budget}
    return replace(example.request, overrides=overrides | {"orders": 1, "seed": settings.seed << 31 | example.line})


def _results(model: Model, examples: Sequence[Example], settings: ChainSettings) -> Iterator[dict[str, Any]]:
    def result(example: Example) -> dict[str, Any]:
        questions, counts = {}, Counter[str]()
        for name, chains in sample_chains(model, _request(example, settings)).items():
            gold, keys = example.golds[name], example.request.questions[name].keys
            sifted = sift(chains, gold, settings)
            questions[name] = fields = {**example.record["questions"][name], "chains": sifted.kept}
            if sifted.target:
                fields["label"] = keys[gold.label] if fields.get("label") is None else fields["label"]
                fields["target"] = {key: each for key, each in zip(keys, sifted.target, strict=True) if each}
            counts.update(sifted.dropped, questions=1, kept=len(sifted.kept))
            counts.update(covered=int(bool(sifted.kept)), softened=int(bool(sifted.target)))
        return {"record": {**example.record, "questions": questions}, "counts": counts}

    pool = ThreadPoolExecutor(_SEQUENCES_AT_ONCE // settings.samples)
    try:
        yield from pool.map(result, examples)
    finally:  # without waiting: the engine closes next, which ends those in flight
        pool.shutdown(wait=False, cancel_futures=True)
