"""The host's time in a step of the GPU path, with the device's work stubbed out. It needs no GPU.

    python benchmarks/host_time.py [--against COMMIT]

Qwen3.5-2B's shapes run through the scheduler, the torch back end and the detokeniser, on tensors that have no data. A
launch is counted and returns at once. With `--against`, that commit's Python takes turns with this tree's.
"""

import argparse
import inspect
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from stoker import _native
from stoker.backends.torch import triton as triton_kernels
from stoker.backends.torch.device import Device
from stoker.backends.torch.weights import Uploader
from stoker.bench.invented import QWEN_2B
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.core import Core
from stoker.engine.request import Request, SamplingParams
from stoker.engine.task import Task
from stoker.loader import new_core, staged
from stoker.placement.memory_plan import MemoryPlan
from stoker.placement.plan import Placement, Stage

ROOT = Path(__file__).parent.parent
SEQUENCES, PROMPT, REPLY, TIMED_STEPS, CONTEXT = 256, 256, 200, 60, 8192
VOCABULARY = QWEN_2B.settings["vocab_size"]
SAMPLING: dict[str, dict[str, Any]] = {"plain": {}, "presence_penalty, top_p": {"presence_penalty": 1.5, "top_p": 0.95}}
RANDOM = np.random.default_rng(0)


class Stub(TorchDispatchMode):
    """Counts launches. An operation on the device gives what it gave before, and its own time is kept apart."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches, self.seconds = 0, 0.0
        self._results: dict[object, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that would skip it costs more than a launch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began, kwargs = time.perf_counter(), kwargs or {}
        if func.is_view or "empty" in func.__name__ or not any(getattr(each, "is_meta", False) for each in _flat(args)):
            return func(*args, **kwargs)
        key = func, *((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in _flat(args)), *kwargs.values()
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        self.launches += 1
        self.seconds += time.perf_counter() - began
        return args[0] if func._schema.is_mutable else self._results[key]

    def launch(self, *_: object, **__: object) -> None:
        self.launches += 1

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        work()
        return self.launch

    def fetch(self, tensor: torch.Tensor) -> Any:
        self.launches += 1
        return RANDOM.zipf(1.2, tensor.shape).clip(max=VOCABULARY - 1).astype(str(tensor.dtype).removeprefix("torch."))


def _flat(arguments: Any) -> list[Any]:
    return [part for each in arguments for part in (each if isinstance(each, list | tuple) else [each])]


def measure() -> dict[str, float]:
    stub, program = Stub(), QWEN_2B.program()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{index:x}": index for index in range(VOCABULARY)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer, config = Tokenizer(backend), Config(model="stub", max_num_seqs=SEQUENCES, max_num_batched_tokens=8192)
    memory = MemoryPlan(CONTEXT, 1 << 40, 1 << 39, 1 << 30, (1 << 16, 2 * SEQUENCES))
    stage = Stage("meta", "torch", range(len(program.layers())))
    with mock.patch.multiple(triton_kernels, find_obstacle=lambda _: None, _capability=lambda _: (9, 0)):
        kernels = triton_kernels.load_kernels(torch.device("meta"), torch.bfloat16)

    def submit(core: Core, name: str, length: int, **sampling: Any) -> None:
        request = Request(name, RANDOM.integers(VOCABULARY, size=length).tolist(), SamplingParams(**sampling))
        core.add(Task(request, lambda _: None, {}, tokenizer, CONTEXT))

    def timed(work: Callable[[], object]) -> tuple[float, int]:
        """Milliseconds and launches."""
        launches, began = stub.launches, time.perf_counter() - stub.seconds
        work()
        return 1000 * (time.perf_counter() - stub.seconds - began), stub.launches - launches

    def finish(core: Core) -> None:
        while core.scheduler:
            core.step()

    [warm_up] = {"warm_up", "make_ready"} & dict(inspect.getmembers(staged)).keys()  # by commit
    hooks: dict[str, Any] = {
        "kernels_for": lambda *_: kernels,
        "recorders_for": lambda *_: lambda: stub.record,
        warm_up: mock.Mock(),
    }
    figures = {}
    with (
        mock.patch.multiple(staged, **hooks),
        mock.patch.object(Uploader, "fill"),
        mock.patch.multiple(Device, fetch=stub.fetch, empty_cache=mock.Mock()),
        mock.patch.object(JITFunction, "run", stub.launch),
        stub,
    ):
        runner = staged.load_staged(config, program, Placement((stage,), memory, 8192, "bfloat16", sequences=SEQUENCES))
        for name, sampling in SAMPLING.items():
            core = new_core(config, runner, memory)
            for index in range(SEQUENCES):
                submit(core, str(index), PROMPT, **sampling)
            while core.scheduler and core.stats().generated_tokens < SEQUENCES * REPLY:
                core.step()
            steps = [timed(core.step) for _ in range(TIMED_STEPS)]
            assert core.stats().running == SEQUENCES, "requests failed"
            figures[f"decode, {name}: ms"] = statistics.mean(ms for ms, _ in steps)
            figures[f"decode, {name}: launches"] = max(launches for _, launches in steps)

            core, prefills = new_core(config, runner, memory), []
            for index in range(9):
                submit(core, str(index), 64, max_tokens=1, **sampling)
                prefills.append(timed(lambda core=core: finish(core)))  # type: ignore[misc]
            figures[f"prefill of 64, {name}: ms"] = statistics.median(ms for ms, _ in prefills[1:])
            figures[f"prefill of 64, {name}: launches"] = max(launches for _, launches in prefills[1:])
    return figures


def source_at(commit: str, folder: Path) -> Path:
    """With this tree's extension, which the host's path hardly uses."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copy(_native.__file__, folder / "src/stoker")
    return folder / "src"


def measure_apart(source: Path | None) -> dict[str, float]:
    """Another commit runs without `site`, whose hook for an editable install would import this tree."""
    flags, path = (["-S"], [str(source), *sys.path]) if source else ([], sys.path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    output = subprocess.check_output([sys.executable, *flags, __file__, "--once"], env=environment)
    return dict(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--once", action="store_true", help="measure in this process, and print JSON")
    arguments = parser.parse_args()
    if arguments.once:
        print(json.dumps(measure()))
        return
    with tempfile.TemporaryDirectory() as folder:
        sources: dict[str, Path | None] = {"this tree": None}
        if arguments.against:
            sources[arguments.against] = source_at(arguments.against, Path(folder))
        rounds = [{name: measure_apart(source) for name, source in sources.items()} for _ in range(arguments.rounds)]
    print(f"{'':52}" + "".join(f"{name:>12}" for name in sources) + f"{'ratio':>8}" * (len(sources) > 1))
    for figure in rounds[0]["this tree"]:
        ours, *theirs = (statistics.median(each[name][figure] for each in rounds) for name in sources)
        print(f"{figure:52}{ours:12.4g}" + "".join(f"{other:12.4g}{ours / other:8.2f}" for other in theirs))


if __name__ == "__main__":
    main()
