"""Tunes an encoder's own weights, so that each label's texts gather round a direction of their own."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional

from stoker.checkpoint.sentence import Pooling
from stoker.config import Config
from stoker.tune.encoder.heads import Embedded
from stoker.tune.errors import NotFiniteError
from stoker.tune.meter import duration, training_meter
from stoker.tune.schedule import Clock, rate_factor
from stoker.tune.settings import TuneSettings
from stoker.tune.team import Team

_BATCH, _EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 32, 3, 100, 10
_RATE_BY_WIDTH = 0.0384  # 1e-4 at 384 wide
_DIRECTIONS_RATE = 10  # times the encoder's
_SCALE = 20.0  # from a cosine to a logit
_SORTED_BATCHES = 20


def tune_weights(
    config: Config, source: Path, target: Path, pooling: Pooling, train: Embedded, settings: TuneSettings
) -> Clock:
    """Saves the encoder to `target`. Each part of a long state is an example."""
    device, size = Team(config.device, config.threads).device, settings.batch_size or _BATCH
    torch.manual_seed(settings.seed)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32).to(device).train()
    model.get_input_embeddings().requires_grad_(False)  # half the weights, of which few texts touch any one row
    lines, parts = zip(*((line, each) for line, own in enumerate(train.tokens) for each in own), strict=True)
    targets, directions = [], []
    for asked in train.asked.values():
        (full := np.zeros((len(train.tokens), asked.targets.shape[1]), np.float32))[asked.lines] = asked.targets
        targets.append(torch.tensor(full[list(lines)], device=device))
        means = torch.tensor(full.T @ (train.vectors - train.vectors.mean(0)), device=device)
        directions.append(functional.normalize(means).requires_grad_())
    weights = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.AdamW(
        [{"params": weights}, {"params": directions}], weight_decay=settings.weight_decay, fused=True
    )
    peak, per_epoch = settings.learning_rate or _RATE_BY_WIDTH / train.vectors.shape[1], math.ceil(len(parts) / size)
    epochs = settings.epochs or min(_MOST_EPOCHS, max(_EPOCHS, _FEWEST_STEPS / per_epoch))
    clock = Clock(settings.steps or math.ceil(epochs * per_epoch), 0, 60 * (settings.minutes or math.inf))
    batches, began = _batches(parts, size, settings.seed), time.monotonic()
    with training_meter(0, shown=True) as show:
        while not clock.finished:
            batch = next(batches)
            vectors = _vectors(model, [parts[each] for each in batch], pooling)
            logits = (_SCALE * vectors @ functional.normalize(each).T for each in directions)
            losses = (functional.cross_entropy(each, own[batch]) for each, own in zip(logits, targets, strict=True))
            (loss := torch.stack(list(losses)).mean()).backward()
            if not torch.nn.utils.clip_grad_norm_([*weights, *directions], settings.max_grad_norm).isfinite():
                raise NotFiniteError(f"the loss is not finite after step {clock.step}; try a lower --learning-rate")
            rate = peak * rate_factor(clock.progress(0.5), settings.warmup)
            adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = rate, _DIRECTIONS_RATE * rate
            adam.step()
            adam.zero_grad()
            clock.step, clock.step_seconds = clock.step + 1, time.monotonic() - began
            show(clock.progress(), f"step {clock.step}, loss {loss.item():.3f}, {duration(clock.seconds_left)} left")
    model.save_pretrained(target)
    return clock


def _batches(parts: Sequence[list[int]], size: int, seed: int) -> Iterator[list[int]]:
    """Without end. Each has texts of like length, so that little is padding."""
    for epoch in count():
        random, batches = np.random.default_rng((seed, epoch)), []
        for pool in np.array_split(random.permutation(len(parts)), math.ceil(len(parts) / size / _SORTED_BATCHES)):
            batches += np.array_split(sorted(pool, key=lambda each: len(parts[each])), math.ceil(len(pool) / size))
        yield from (batches[each].tolist() for each in random.permutation(len(batches)))


def _vectors(model: transformers.PreTrainedModel, texts: Sequence[list[int]], pooling: Pooling) -> torch.Tensor:
    padding, lengths = model.config.pad_token_id or 0, torch.tensor([len(each) for each in texts], device=model.device)
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in texts], True, padding).to(model.device)
    mask = torch.arange(tokens.shape[1], device=model.device) < lengths[:, None]
    states = model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state
    if pooling == "mean":
        return functional.normalize((states * mask[..., None]).sum(1))
    return functional.normalize(states[:, 0] if pooling == "cls" else states[range(len(texts)), lengths - 1])
