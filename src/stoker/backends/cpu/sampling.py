"""From rows of logits to readings."""

from collections.abc import Mapping, Sequence

import numpy as np

from stoker import _native
from stoker.backends.runner import Penalties, Reading, Readout, Sampling
from stoker.checkpoint.weight import Floats

_LARGEST = np.finfo(np.float32).max


class Sampler:
    """With `processed`, logprobs are of the distribution that was sampled; otherwise, of the model's own."""

    def __init__(self, pool: _native.ThreadPool, isa: str, processed: bool) -> None:
        self._pool, self._isa, self._processed = pool, isa, processed

    def read(self, logits: Floats, readouts: Sequence[Readout]) -> list[Reading]:
        """Overwrites `logits`."""
        tokens = [readout.choice if isinstance(readout.choice, int) else -1 for readout in readouts]
        drawn = [row for row, readout in enumerate(readouts) if isinstance(readout.choice, Sampling)]
        scored = any(readout.top is not None for readout in readouts)
        if drawn:
            in_place = len(drawn) == len(readouts) and not scored
            rows = logits if in_place else logits[drawn]
            for row, index in enumerate(drawn):
                if bias := readouts[index].bias:
                    _add(rows[row], bias)
                if penalties := readouts[index].penalties:
                    _penalise(rows[row], penalties)
                if (allowed := readouts[index].allowed) is not None:
                    _native.apply_mask(rows[row], allowed)
            settings = np.array([readouts[index].choice for index in drawn], np.float64)
            rewrite = scored and self._processed
            for index, token in zip(drawn, _native.sample(self._pool, self._isa, rows, settings, rewrite), strict=True):
                tokens[index] = token
            if rewrite:
                logits[drawn] = rows
        return self._score(logits, readouts, tokens) if scored else [Reading(token) for token in tokens]

    def _score(self, logits: Floats, readouts: Sequence[Readout], tokens: list[int]) -> list[Reading]:
        shape = len(readouts), max(readout.top or 0 for readout in readouts)
        top_tokens, top_logprobs = np.empty(shape, np.int32), np.empty(shape, np.float32)
        logprobs = _native.score(self._pool, self._isa, logits, [max(t, 0) for t in tokens], top_tokens, top_logprobs)
        readings = []
        for row, (readout, token, logprob) in enumerate(zip(readouts, tokens, logprobs, strict=True)):
            count = readout.top or 0
            pairs = zip(top_tokens[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True)
            broken = readout.top is not None and np.isnan(logprob)
            readings.append(Reading(-1 if broken else token, logprob, tuple(pair for pair in pairs if pair[0] >= 0)))
        return readings


def _penalise(logits: Floats, penalties: Penalties) -> None:
    history = penalties.history
    reply = np.array([*history.reply, *penalties.guesses], np.int32)
    reply = reply[history.first_counted(len(reply)) :]
    used, counts = np.unique(reply[reply < len(logits)], return_counts=True)
    if (penalty := penalties.repetition) != 1:
        seen = np.concatenate([history.prompt[history.prompt < len(logits)], used])
        values = logits[seen].astype(np.float64)
        penalised = np.where(values > 0, values / penalty, values * penalty)
        logits[seen] = np.where(np.isfinite(values), penalised.clip(-_LARGEST, _LARGEST), values)
    logits[used] -= (penalties.presence + penalties.frequency * counts).astype(np.float32)


def _add(logits: Floats, terms: Mapping[int, float]) -> None:
    logits[np.fromiter(terms, np.intp, len(terms))] += np.fromiter(terms.values(), np.float32, len(terms))
