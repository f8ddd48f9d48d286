"""The check of a model's kernels and graphs against their references, on the card that is to run them."""

import ctypes
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path

from stoker.backends.runner import Chunk
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.device import Device
from stoker.backends.torch.guard import TOLERANCES, GuardedKernels, row_error
from stoker.backends.torch.runner import TorchRunner
from stoker.backends.torch.triton.samples import Samples
from stoker.errors import ConfigError
from stoker.graph.limits import LONG_RUN, GraphShape
from stoker.graph.tiles import WARM_UP_ROWS
from stoker.system.textfile import write_text

BeginStep = Callable[[int, bool], None]
"""Takes a step's rows, and whether it only decodes."""

_SEQUENCES = 3
log = logging.getLogger("stoker")
_VERSION = 1


def check_kernels(runner: TorchRunner, guard: GuardedKernels, begin_step: BeginStep) -> None:
    """Runs a step of each size that has kernels of its own, each going on from the last. The guard does the rest."""
    bounds = runner.bounds
    steps = [[rows] for rows in WARM_UP_ROWS[::-1]] + [[1] * _SEQUENCES, [1, 40, 2], [LONG_RUN, 1]]
    traffic = _Traffic(bounds, sum(map(max, steps)))
    with guard.comparing(traffic.pages, traffic.sequences):
        for counts in steps:
            chunks = traffic.chunks(counts)
            rows = sum(len(chunk.tokens) for chunk in chunks)
            begin_step(rows, rows == len(chunks))
            runner.run_eagerly(chunks)
        if runner.has_head:
            with runner.device.at_work():
                logits, edits, draws = Samples(runner.device.place, torch.float32).sampling(runner.vocab_size)
                guard.kernels.adjust(logits, edits)
                guard.kernels.draw(logits, draws)


def graph_is_right(runner: TorchRunner, shape: GraphShape, dtype: torch.dtype, exact: bool) -> bool:
    """Whether its replay gives what single launches do. It is not `exact` where the CPU may take some experts."""
    chunks = _Traffic(runner.bounds, shape.run_tokens).chunks([shape.run_tokens, 1, 1], shape.rows)
    rows = sum(len(chunk.tokens) for chunk in chunks)
    with runner.device.at_work():
        # The replay goes first, so that it cannot pass on what the launches left in the cache.
        replayed = runner.run_body(chunks, shape, replay=True)[:rows].clone()
        return row_error(replayed, runner.run_body(chunks, shape)[:rows]) <= (TOLERANCES[dtype] if exact else 0.7)


class _Traffic:
    """A few sequences of random tokens, in the first slots of each pool. One that has no more room starts again."""

    def __init__(self, bounds: Bounds, longest: int) -> None:
        layout, self._bounds, self._random = bounds.layout, bounds, np.random.default_rng(longest)
        self.sequences = min(_SEQUENCES, bounds.sequences, bounds.rows, *bounds.slots)
        page_slots = bounds.slots[: len(layout.reaches)]
        each = min([layout.pages(longest), *(slots // self.sequences for slots in page_slots)])
        self.pages, self._room = each * self.sequences, min(each * layout.page_tokens, bounds.context)
        self._lengths = [0] * self.sequences

    def chunks(self, counts: Sequence[int], rows: int | None = None) -> list[Chunk]:
        chunks, left = [], rows or self._bounds.rows
        for sequence, wanted in enumerate(counts[: self.sequences]):
            if count := min(wanted, self._room, max(left - len(counts[sequence + 1 :]), min(left, 1))):
                start = self._lengths[sequence] if self._lengths[sequence] + count <= self._room else 0
                tokens = self._random.integers(self._bounds.vocabulary, size=count).tolist()
                tables = [range(sequence, self.pages, self.sequences)] * len(self._bounds.layout.reaches)
                chunk = Chunk(tokens, start, tables, sequence)
                if self._bounds.vocabulary == 1:  # a later stage, which is given the residual stream
                    chunk.tokens = [-1] * count
                    chunk.embeddings = self._random.standard_normal((count, self._bounds.width), np.float32)
                chunks.append(chunk)
                self._lengths[sequence], left = start + count, left - count
        return chunks


class Verdict:
    """`subject` has whatever decides which kernels and graphs a model uses. A damaged file is no verdict."""

    def __init__(self, device: Device, subject: object) -> None:
        card = describe_card(device)
        key = hashlib.sha256(repr((card, _digest_of_kernels(), subject)).encode()).hexdigest()[:32]
        self._card, self.path = card, verdicts_folder() / f"{key}.json"

    def recall(self) -> set[str] | None:
        """The names of what was wrong."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self.path.read_bytes())
            if self._card and stored["version"] == _VERSION:
                return set(map(str, stored["wrong"]))
        return None

    def remember(self, wrong: set[str]) -> None:
        if not self._card:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_text(self.path, json.dumps({"version": _VERSION, "card": self._card, "wrong": sorted(wrong)}))
        except (OSError, ConfigError) as error:
            log.info("Check    its verdict cannot be kept, so the next start will check again: %s", error)


def verdicts_folder() -> Path:
    return user_cache_path("stoker") / "gpu-checks"


def describe_card(device: Device) -> str | None:
    """With the software that runs it. None for a device that only stands for a card."""
    if not device.is_cuda:
        return None
    import triton

    name = torch.cuda.get_device_name(device.place)
    return f"{name}, driver {_driver_version()}, PyTorch {torch.__version__}, Triton {triton.__version__}"


def _driver_version() -> str:
    """NVML comes with every driver, though a container may leave it out."""
    text = ctypes.create_string_buffer(80)
    with suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
    return text.value.decode() or "unknown"


def _digest_of_kernels() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()
