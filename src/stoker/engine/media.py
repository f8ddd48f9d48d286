"""A prompt's media in the engine: how they key the cache, and their share of each chunk."""

import hashlib
from collections.abc import Sequence

import numpy as np

from stoker.backends.runner import Chunk
from stoker.engine.request import Media


class PromptMedia:
    """`tokens` is the prompt with a large negative number, made from its content, at each position of a span.

    `bidirectional` has the spans whose tokens see one another.
    """

    def __init__(self, media: Sequence[Media], prompt: Sequence[int]) -> None:
        self._spans = [(int(each.start), np.array(each.embeddings, np.float32)) for each in media]
        self.tokens = list(prompt)
        self.bidirectional = [range(m.start, m.start + len(m.embeddings)) for m in media if m.bidirectional]
        for each in media:
            count = len(each.embeddings)
            form = f"{count} {each.grid} {each.bidirectional} ".encode()
            digest = hashlib.blake2b(form + each.key, digest_size=16).digest()
            self.tokens[each.start : each.start + count] = [-1 - int.from_bytes(digest)] * count

        grids = [(each.start, *each.grid) for each in media if each.grid]
        self._positions = np.tile(np.arange(len(prompt), dtype=np.int32), (3, 1)) if grids else None
        self._saved = 0  # positions, as a grid takes only as many as its longer side
        for start, height, width in grids:
            assert self._positions is not None
            end, saved = start + height * width, height * width - max(height, width)
            self._positions[:, start:end] = start - self._saved + np.indices((1, height, width)).reshape(3, -1)
            self._positions[:, end:] -= saved
            self._saved += saved

    def fill(self, chunk: Chunk) -> None:
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        if any(start in span for span in self.bidirectional):  # the scheduler has made it end with the span
            chunk.causal = False
        if self._positions is not None:
            known = self._positions[:, start:end]
            chunk.rope_positions = np.tile(np.arange(start, end, dtype=np.int32) - self._saved, (3, 1))
            chunk.rope_positions[:, : known.shape[1]] = known
        if rows := [
            own[max(0, start - at) : end - at] for at, own in self._spans if at < end and start < at + len(own)
        ]:
            chunk.tokens, chunk.embeddings = [max(-1, token) for token in chunk.tokens], np.concatenate(rows)
