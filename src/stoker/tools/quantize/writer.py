"""Tensors into their places in a GGUF file, on several threads, a few rows at a time."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from stoker.checkpoint.quantize import row_runs
from stoker.checkpoint.weight import Weight
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.system.files import Draft, replacing, writing
from stoker.system.progress import Progress
from stoker.tools.quantize.calibration import Importance
from stoker.tools.quantize.container import Keys, lay_out
from stoker.tools.quantize.tensors import Encoding, Tensors, is_stack

Job = Callable[[], int]
"""Returns the bytes that it wrote."""

_RUNS_A_JOB = 32


@contextmanager
def atomic_file(path: Path, size: int) -> Iterator[Draft]:
    """A draft of `size` bytes, which takes `path`'s place if the block succeeds."""
    with writing(path):
        if size > (free := shutil.disk_usage(path.parent).free):
            raise ConfigError(f"cannot write {path}: it needs {human(size)}, and its disk has {human(free)} free")
        with replacing(path) as draft:
            os.ftruncate(draft.descriptor, size)
            yield draft


class Writer:
    def __init__(self, keys: Keys, tensors: Tensors, encodings: Mapping[str, Encoding]) -> None:
        self._tensors, self._encodings = tensors, encodings
        self.described: dict[str, Weight] = {}
        for name, parts in tensors.items():
            first, encoding = parts[0].weight, encodings[name]
            shape = (len(parts), *first.shape) if is_stack(name) else first.shape
            self.described[name] = replace(first, format=encoding.format, shape=shape)
            if encoding.scaled:
                self.described[_scale_name(name)] = Weight.from_floats(name, np.ones(len(parts)))
        self.layout = lay_out(keys, self.described)

    def write_outline(self, draft: Draft) -> None:
        """The header and the small tensors of floats: all that opening the file reads."""
        draft.write(0, self.layout.header)
        for name in self._names(matrices=False):
            for job in self._jobs(draft, name, {}):
                job()

    def write_matrices(self, draft: Draft, importance: Importance, threads: int, progress: Progress) -> None:
        names = self._names(matrices=True)
        pool = ThreadPoolExecutor(threads)
        try:
            with progress("Quantising", sum(self.described[name].nbytes for name in names)) as advance:
                jobs = (job for name in names for job in self._jobs(draft, name, importance))
                for size in pool.map(lambda job: job(), jobs):
                    advance(size)
        finally:
            pool.shutdown(cancel_futures=True)

    def _names(self, *, matrices: bool) -> list[str]:
        return [name for name, each in self._encodings.items() if (each.matrix or each.format.quantized) == matrices]

    def _jobs(self, draft: Draft, name: str, importance: Importance) -> Iterator[Job]:
        encoding, parts = self._encodings[name], self._tensors[name]

        def write(index: int, runs: list[tuple[int, int]]) -> int:
            part = parts[index]
            weighting = importance.get((part.name, index))
            weight = encoding.apply(part.weight, None if weighting is None else weighting[part.columns])
            row_bytes = weight.format.row_bytes(weight.columns)
            for start, stop in runs:
                rows = np.ascontiguousarray(weight.read(start, stop)).ravel()
                draft.write(self.layout.offsets[name] + index * weight.nbytes + start * row_bytes, rows.data)
            if encoding.scaled:
                scale = np.ones(1, np.float32) if weight.row_scales is None else weight.row_scales[:1].copy()
                draft.write(self.layout.offsets[_scale_name(name)] + 4 * index, scale.tobytes())
            return (runs[-1][1] - runs[0][0]) * row_bytes

        for index, part in enumerate(parts):
            runs = list(row_runs(part.weight))
            share = len(runs) if encoding.scaled else _RUNS_A_JOB  # finding a scale reads the whole matrix
            yield from (partial(write, index, runs[first : first + share]) for first in range(0, len(runs), share))


def _scale_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"
