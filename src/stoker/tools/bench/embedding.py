"""Embedding speed beside transformers', on the CPU, from texts to vectors."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.llm.embedding import EmbeddingJob
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.models.heads import Embedder, normalize
from stoker.system.resources import usable_cores

_BATCH_SIZES = 2, 4, 8, 16, 32, 64
_FEWEST_WORDS, _MOST_WORDS = 4, 160

_Embed = Callable[[Sequence[str]], Floats]


@dataclass(frozen=True)
class EmbeddingSpeed:
    """Medians over the rounds. `ratio`, its range and the lowest `cosine` are against transformers."""

    name: str
    texts_a_second: float
    ratio: float
    spread: tuple[float, float]
    cosine: float


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's own manual. The logarithm of their number of words is uniform."""
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    lengths = (round(_FEWEST_WORDS * (_MOST_WORDS / _FEWEST_WORDS) ** rng.random()) for _ in range(count))
    return [" ".join(words[(start := rng.randrange(len(words) - size)) : start + size]) for size in lengths]


def measure_embedding(
    config: Config, count: int, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> tuple[int, list[EmbeddingSpeed]]:
    """The number of tokens, then transformers, the model as stored, and the model with `quant` or q8_0."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise ConfigError("this command needs torch and transformers. Run `pip install 'stoker[tune]'`")
    texts, quant = mixed_texts(count), config.quant or "q8_0"
    config = replace(config, device="cpu", prefix_cache=False, threads=config.threads or usable_cores())
    with ExitStack() as stack:
        stored, small = (_loaded(replace(config, quant=each), stack) for each in (None, quant))
        tokens = EmbeddingJob(stored, texts, truncate=True).token_count
        folder = open_checkpoint(config.model, revision=config.revision, token=config.hf_token, offline=True).path
        peer = _transformers(folder, stored, config.threads or 1)
        peer(texts[:8], 8)
        # Each size is tried on every text, since fewer would be padded more.
        best = min(_BATCH_SIZES, key=lambda size: _timed(partial(peer, size=size), texts, clock)[0])
        ways: dict[str, _Embed] = {
            f"transformers, batches of {best}": partial(peer, size=best),
            "stoker, as stored": partial(_embed, stored),
            f"stoker, {quant}": partial(_embed, small),
        }
        for way in ways.values():
            way(texts[:32])
        runs = [{name: _timed(ways[name], texts, clock) for name in [*ways][:: (-1) ** n]} for n in range(rounds)]
    theirs, speeds = next(iter(ways)), []
    for name in ways:
        ratios, seconds = [run[theirs][0] / run[name][0] for run in runs], [run[name][0] for run in runs]
        cosine = min(
            float(normalize(a) @ normalize(b)) for a, b in zip(runs[0][theirs][1], runs[0][name][1], strict=True)
        )
        rate, spread = count / statistics.median(seconds), (min(ratios), max(ratios))
        speeds.append(EmbeddingSpeed(name, rate, statistics.median(ratios), spread, cosine))
    return tokens, speeds


def _loaded(config: Config, stack: ExitStack) -> Model:
    stack.callback((model := load_model(config)).close)
    return model


def _timed(embed: _Embed, texts: Sequence[str], clock: Callable[[], float]) -> tuple[float, Floats]:
    began, vectors = clock(), embed(texts)
    return clock() - began, vectors


def _embed(model: Model, texts: Sequence[str]) -> Floats:
    job = EmbeddingJob(model, texts, truncate=True)
    job.run()
    return job.vectors()


def _transformers(folder: Path, model: Model, threads: int) -> Callable[..., Floats]:
    """In float32, with fused attention, on batches sorted by their number of tokens."""
    import torch
    import transformers

    embedder = model.heads.embedder
    assert isinstance(embedder, Embedder)
    (mode, *more), wording = embedder.pooling, embedder.wording
    if more or mode not in ("mean", "cls", "lasttoken") or wording.as_chat or wording.default_prompt:
        raise ConfigError("this command compares only models that pool the first, last or mean token of plain text")
    torch.set_num_threads(threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    limit = min(model.engine.max_model_len, embedder.max_tokens or model.engine.max_model_len)

    @torch.inference_mode()
    def embed(texts: Sequence[str], size: int) -> Floats:
        ids = tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
        order, pooled = np.argsort([-len(each) for each in ids]), np.empty((len(ids), network.config.hidden_size), "f")
        for chosen in np.split(order, range(size, len(order), size)):
            lengths = torch.tensor([len(ids[index]) for index in chosen])
            mask = torch.arange(int(lengths[0])) < lengths[:, None]
            padded = torch.tensor([ids[index] + [0] * (mask.shape[1] - len(ids[index])) for index in chosen])
            states = network(input_ids=padded, attention_mask=mask).last_hidden_state
            if mode == "mean":
                pooled[chosen] = ((states * mask[..., None]).sum(1) / lengths[:, None]).numpy()
            else:
                pooled[chosen] = states[torch.arange(len(chosen)), 0 if mode == "cls" else lengths - 1].numpy()
        return np.array([embedder.finish(row) for row in pooled])

    return embed
