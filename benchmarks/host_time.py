"""The host's time in a step of the GPU path, with the device's work stubbed out. It needs no GPU.

    pip install --no-deps --target build/b9305ac git+file://$PWD@b9305ac
    python benchmarks/host_time.py [--against build/b9305ac]

Qwen3.5-2B's shapes run through the scheduler, the torch back end and the detokeniser, on tensors that have no data. A
launch is counted and returns at once. With `--against`, the stoker in that folder takes turns with this tree, a few
steps at a time, since a shared machine's speed drifts.
"""

import argparse
import gc
import inspect
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import PIPE
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

import stoker
from stoker import SamplingParams
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.request import Request
from stoker.engine.task import Task


def module_of(name: str) -> Any:
    """The module that defines it, since `--against` also runs this file on a commit with another layout."""
    package = Path(stoker.__file__).parent
    definition = re.compile(rf"^(class {name}[(:]|def {name}\(|{name} = )", re.MULTILINE)
    [path] = (each for each in package.rglob("*.py") if definition.search(each.read_text("utf-8")))
    return import_module(".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"))


def find(name: str) -> Any:
    return getattr(module_of(name), name)


QWEN_2B = find("QWEN_2B")
SEQUENCES, PROMPT, REPLY, CONTEXT = 256, 256, 200, 8192
TURNS, STEPS_A_TURN = 20, 5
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


def measure() -> Iterator[tuple[str, float, int]]:
    """For each turn: the work, its milliseconds and its launches."""
    stub, program = Stub(), QWEN_2B.program()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{index:x}": index for index in range(VOCABULARY)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer, staged, triton_kernels = Tokenizer(backend), module_of("load_staged"), module_of("load_kernels")
    config = Config(model="stub", max_num_seqs=SEQUENCES, max_num_batched_tokens=8192)
    memory = find("MemoryPlan")(CONTEXT, 1 << 40, 1 << 39, 1 << 30, (1 << 16, 2 * SEQUENCES))
    stage = module_of("Placement").Stage("meta", "torch", range(len(program.layers())))
    placement = find("Placement")((stage,), memory, 8192, "bfloat16", sequences=SEQUENCES)
    with mock.patch.multiple(triton_kernels, find_obstacle=lambda _: None, _capability=lambda _: (9, 0)):
        kernels = triton_kernels.load_kernels(torch.device("meta"), torch.bfloat16)

    def submit(core: Any, name: str, length: int, **sampling: Any) -> None:
        request = Request(name, RANDOM.integers(VOCABULARY, size=length).tolist(), SamplingParams(**sampling))
        core.add(Task(request, lambda _: None, {}, tokenizer, CONTEXT))

    def timed(work: Callable[[], object]) -> tuple[float, int]:
        """Milliseconds and launches."""
        launches, began = stub.launches, time.perf_counter() - stub.seconds
        work()
        return 1000 * (time.perf_counter() - stub.seconds - began), stub.launches - launches

    def finish(core: Any) -> None:
        while core.scheduler:
            core.step()

    [warm_up] = {"warm_up", "make_ready"} & vars(staged).keys()  # by commit
    hooks: dict[str, Any] = {
        "kernels_for": lambda *_: kernels,
        "recorders_for": lambda *_: lambda: stub.record,
        warm_up: mock.Mock(),
    }
    with (
        mock.patch.multiple(staged, **hooks),
        mock.patch.object(find("Uploader"), "fill"),
        mock.patch.multiple(find("Device"), fetch=stub.fetch, empty_cache=mock.Mock()),
        mock.patch.object(JITFunction, "run", stub.launch),
        stub,
    ):
        runner = staged.load_staged(config, program, placement)
        planned = "placement" in inspect.signature(find("new_core")).parameters  # by commit
        new_core = partial(find("new_core"), *((runner, placement) if planned else (config, runner, memory)))
        gc.freeze()  # or a collection of PyTorch's own objects would fall in some turns
        for name, sampling in SAMPLING.items():
            core = new_core()
            for index in range(SEQUENCES):
                submit(core, str(index), PROMPT, **sampling)
            while core.scheduler and core.stats().generated_tokens < SEQUENCES * REPLY:
                core.step()
            for _ in range(TURNS):
                times, launches = zip(*(timed(core.step) for _ in range(STEPS_A_TURN)), strict=True)
                yield f"decode, {name}", statistics.mean(times), max(launches)
            assert core.stats().running == SEQUENCES, "requests failed"

            core = new_core()
            for turn in range(1 + TURNS):
                submit(core, str(turn), 64, max_tokens=1, **sampling)
                figures = timed(partial(finish, core))
                if turn:  # the first captures a graph
                    yield f"prefill of 64, {name}", *figures


def measure_apart(source: Path | None) -> Iterator[list[Any]]:
    """Another commit runs without `site`, whose hook for an editable install would import this tree."""
    flags, path = (["-S"], [str(source), *sys.path]) if source else ([], sys.path)
    command, environment = [sys.executable, *flags, __file__, "--turns"], {"PYTHONPATH": os.pathsep.join(path)}
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | environment) as child:
        assert child.stdin and child.stdout
        for line in child.stdout:
            yield json.loads(line)
            print(file=child.stdin, flush=True)
    if child.returncode:
        sys.exit(child.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", metavar="FOLDER", type=Path)
    parser.add_argument("--turns", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turns:
        for turn in measure():
            input(json.dumps(turn) + "\n")
        gc.unfreeze()
        return
    turns = defaultdict(list)
    sources: dict[str, Path | None] = {"this tree": None}
    if arguments.against:
        sources[arguments.against.name] = arguments.against
    for each in zip(*map(measure_apart, sources.values()), strict=True):
        turns[each[0][0]].append([figures[1:] for figures in each])
    print(f"{'ms (launches)':40}" + "".join(f"{name:>16}" for name in sources) + f"{'ratio':>8}" * (len(sources) > 1))
    for work, figures in turns.items():
        times, launches = np.mean(figures, 0)[:, 0], np.max(figures, 0)[:, 1]
        cells = (f"{ms:.2f} ({count:.0f})".rjust(16) for ms, count in zip(times, launches, strict=True))
        print(f"{work:40}", *cells, *(f"{times[0] / other:8.2f}" for other in times[1:]), sep="")


if __name__ == "__main__":
    main()
