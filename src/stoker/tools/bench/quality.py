"""How well a model predicts a text, and how far its predictions are from another model's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker.backends.runners import load_runner
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.llm.bundle import open_program
from stoker.system.progress import Progress, no_progress
from stoker.tools.corpus import chunk_logits, read_chunks


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float

    @classmethod
    def mean_of(cls, samples: Sequence[float]) -> "Estimate":
        return cls(float(np.mean(samples)), float(np.std(samples, ddof=1)) / math.sqrt(len(samples)))

    def exp(self) -> "Estimate":
        return Estimate(math.exp(self.value), math.exp(self.value) * self.standard_error)


@dataclass(frozen=True)
class Quality:
    """`kl_divergence` is KL(base ‖ model), in nats a token."""

    chunks: int
    scored_tokens: int
    perplexity: Estimate
    base_perplexity: Estimate | None = None
    perplexity_ratio: Estimate | None = None
    kl_divergence: Estimate | None = None
    top_token_agreement: Estimate | None = None


def measure_quality(
    config: Config,
    text: Path,
    *,
    against: str | None,
    context: int,
    chunks: int | None,
    progress: Progress = no_progress,
) -> Quality:
    """Scores the second half of each chunk. Logits are compared as they come, and never stored."""
    subjects = [_Subject(config, context)]
    if against:
        subjects.append(_Subject(replace(config, model=against, quant=None, revision=None), context))
        subjects[0].require_vocabulary_of(subjects[1])
    runs = read_chunks(text, subjects[0].tokenizer, context, chunks)
    scored = range(context // 2, context - 1)
    samples: defaultdict[str, list[float]] = defaultdict(list)
    with progress("Scoring", len(runs)) as advance:
        for tokens, *rows in zip(runs, *(subject.logprobs(runs, scored) for subject in subjects), strict=True):
            for token, ours, *others in zip(tokens[scored.start + 1 :], *rows, strict=True):
                samples["loss"].append(-float(ours[token]))
                for base in others:
                    samples["base_loss"].append(-float(base[token]))
                    samples["excess_loss"].append(float(base[token] - ours[token]))
                    samples["divergence"].append(float(np.sum(np.exp(base) * (base - ours), dtype=np.float64)))
                    samples["agreement"].append(float(ours.argmax() == base.argmax()))
            advance(1)
    means = {name: Estimate.mean_of(values) for name, values in samples.items()}
    quality = Quality(len(runs), len(runs) * len(scored), means["loss"].exp())
    if not against:
        return quality
    return replace(
        quality,
        base_perplexity=means["base_loss"].exp(),
        perplexity_ratio=means["excess_loss"].exp(),
        kl_divergence=means["divergence"],
        top_token_agreement=means["agreement"],
    )


class _Subject:
    def __init__(self, config: Config, context: int) -> None:
        checkpoint, self._program = open_program(config)
        if context > self._program.context:
            raise ConfigError(f"the context is {context}, but {config.model}'s own is {self._program.context} tokens")
        self._config = replace(config, max_model_len=context)
        self.tokenizer: Tokenizer = checkpoint.load_tokenizer()

    def require_vocabulary_of(self, other: "_Subject") -> None:
        refusal = f"{self._config.model} and {other._config.model} have different vocabularies"
        size, other_size = self._program.logits.width, other._program.logits.width
        if size != other_size:
            raise ModelError(f"{refusal}, of {size} and {other_size} tokens")
        for token in range(size):
            ours, theirs = self.tokenizer.token_bytes(token), other.tokenizer.token_bytes(token)
            if ours and theirs and ours != theirs:  # containers differ in how they fill unused ids
                raise ModelError(f"{refusal}: token {token} is {ours!r} in one and {theirs!r} in the other")

    def logprobs(self, runs: Sequence[Sequence[int]], wanted: range) -> Iterator[Iterator[Floats]]:
        runner, _ = load_runner(self._config, self._program)
        for tokens in runs:
            yield map(self._normalized, chunk_logits(runner, tokens, wanted, self._config.step_tokens))

    def _normalized(self, logits: Floats) -> Floats:
        if not np.isfinite(logits).all():
            raise ModelError(f"{self._config.model}: the model's output is not finite")
        shifted: Floats = logits - logits.max()
        return shifted - np.float32(math.log(np.sum(np.exp(shifted), dtype=np.float64)))
