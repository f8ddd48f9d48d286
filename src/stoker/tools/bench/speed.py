"""Prefill and decode through the engine, beside what this machine could do at best."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from queue import SimpleQueue
from statistics import median

import stoker
from stoker import _native
from stoker.backends.cpu.runner import NativeRunner
from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Delta, Event, Failed, Prefilled, Request, SamplingParams
from stoker.errors import ConfigError, EngineError
from stoker.graph.program import Cost, Program, StepLoad
from stoker.llm.bundle import open_program
from stoker.llm.loading import load_model
from stoker.planning.devices import find_hardware
from stoker.system.progress import Progress, no_progress
from stoker.tools.bench.limits import LimitsGauge, MachineLimits
from stoker.tools.bench.report import Case, Facts, Metric, Report, this_machine

_CACHED_VALUE_BYTES = {"f32": 4, "f16": 2, "q8": 1}
_WARM_UP_TOKENS = 20


def step_work(program: Program, cache_type: str, *, tokens: int, sequences: int, depth: int) -> Cost:
    load = StepLoad(sequences, tokens, depth, _CACHED_VALUE_BYTES[cache_type])
    return Cost.total(op.cost(load) for op in program.ops)


@dataclass(frozen=True)
class Grid:
    depths: Sequence[int]
    batches: Sequence[int]
    prefill_tokens: int
    decode_tokens: int
    rounds: int

    @property
    def longest(self) -> int:
        return max(max(self.depths) + max(self.prefill_tokens, self.decode_tokens + 1), _WARM_UP_TOKENS) + 2


def measure_speed(config: Config, grid: Grid, *, profile: bool = False, progress: Progress = no_progress) -> Report:
    program = open_program(config)[1]
    context = min(program.context, config.max_model_len or program.context)
    if grid.longest > context:
        raise ConfigError(
            f"this needs a context of {grid.longest} tokens, and {config.model} has {context}; lower --depth"
        )
    config = replace(config, max_model_len=grid.longest, max_num_seqs=max(config.sequences, *grid.batches))
    loaded = load_model(replace(config, draft=config.draft or "none"), progress=True)
    with closing(loaded.engine) as engine:
        runner = engine.runner if isinstance(engine, Engine) else None
        native = runner if isinstance(runner, NativeRunner) else None
        if profile and not native:
            raise ConfigError("--profile needs the native back end, in one process; add --device cpu")
        timer = _Timer(engine, native if profile else None, LimitsGauge(config.threads) if native else None)
        cases, limits = [], []
        with progress("Measuring", len(grid.depths) * (1 + len(grid.batches))) as advance:
            for depth in grid.depths:
                timer.set_depth(depth)
                # Batch 0 stands for prefill.
                for batch in (0, *grid.batches):
                    if batch:
                        case = timer.decode(batch, grid.decode_tokens, grid.rounds)
                        tokens, middle = 1, depth + grid.decode_tokens // 2
                    else:
                        case = timer.prefill(grid.prefill_tokens, grid.rounds)
                        tokens, middle = grid.prefill_tokens, depth
                    if timer.limits:
                        work = step_work(
                            program, config.kv_cache_dtype, tokens=tokens, sequences=batch or 1, depth=middle
                        )
                        seconds = [tokens * (batch or 1) / rate for rate in case.metrics["speed"].rounds]
                        case.details |= shares_of_limits(work, seconds, timer.limits)
                        limits += timer.limits
                    cases.append(case)
                    advance(1)
    gpus = ", ".join(gpu.name for gpu in find_hardware(config).gpus)
    return Report(
        kind="speed",
        machine=this_machine() | {"gpus": gpus or None},
        workload={"model": config.model, "prefill_tokens": grid.prefill_tokens, "decode_tokens": grid.decode_tokens},
        subject=_subject(config, bool(native)),
        limits=vars(MachineLimits.combined(median, limits)) if limits else {},
        cases=cases,
    )


def _subject(config: Config, native: bool) -> Facts:
    settings = {name: getattr(config, name) for name in ("threads", "quant", "kv_cache_dtype", "moe_strategy", "draft")}
    return {"stoker": stoker.__version__, "kernels": _native.instruction_sets()[0] if native else "torch", **settings}


def shares_of_limits(work: Cost, seconds: Sequence[float], readings: Sequence[MachineLimits]) -> dict[str, float]:
    """Each round is judged by the higher of the readings before and after it, since noise only slows."""
    rounds = list(zip(seconds, (MachineLimits.combined(max, pair) for pair in pairwise(readings)), strict=True))
    return {
        "memory_share": median(work.read_bytes / most.read_bytes_per_s / took for took, most in rounds),
        "multiply_add_share": median(
            (work.integer_macs / most.integer_macs_per_s + work.float_macs / most.float_macs_per_s) / took
            for took, most in rounds
        ),
    }


class _Timer:
    """Runs random tokens after a cached context. With a `profiled` runner, it also finds where the time goes."""

    def __init__(self, engine: AnyEngine, profiled: NativeRunner | None, gauge: LimitsGauge | None) -> None:
        self._engine, self._profiled, self._gauge = engine, profiled, gauge
        self.limits: list[MachineLimits] = []  # before and after each round of the latest case
        self._random = random.Random(0)
        self._context: list[int] = []
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._run(_WARM_UP_TOKENS - 4, SamplingParams(max_tokens=4))

    def set_depth(self, depth: int) -> None:
        self._context = self._context[:depth] + self._tokens(depth - len(self._context))
        self._run(1, SamplingParams(max_tokens=1))

    def prefill(self, tokens: int, rounds: int) -> Case:
        def rate() -> float:
            prefilled, _ = self._run(tokens, SamplingParams(max_tokens=1))
            return (len(self._context) + tokens - prefilled.cached_tokens) / prefilled.prefill_seconds

        return self._case(f"prefill at depth {len(self._context)}", rate, rounds, tokens)

    def decode(self, batch: int, tokens: int, rounds: int) -> Case:
        def rate() -> float:
            params = SamplingParams(max_tokens=tokens + 1, n=batch, temperature=1.0, ignore_eos=True)
            return batch * tokens / self._run(1, params)[1].decode_seconds

        return self._case(f"decode at depth {len(self._context)}, batch {batch}", rate, rounds, batch * (tokens + 1))

    def _case(self, name: str, rate: Callable[[], float], rounds: int, tokens: int) -> Case:
        self._seconds.clear()
        rates, self.limits = [], [self._gauge.read()] if self._gauge else []
        for _ in range(rounds):
            rates.append(rate())
            if self._gauge:
                self.limits.append(self._gauge.read())
        slowest_first = sorted(self._seconds.items(), key=lambda item: -item[1])
        each_token = {op: seconds / (tokens * len(rates)) for op, seconds in slowest_first}
        return Case(name, {"speed": Metric("tokens/s", "higher", rates)}, profile=each_token)

    def _tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._engine.vocab_size) for _ in range(count)]

    def _run(self, new_tokens: int, params: SamplingParams) -> tuple[Prefilled, Delta]:
        prompt, ends = self._context + self._tokens(new_tokens), SimpleQueue[Event]()
        request = Request(
            str(self._random.random()), prompt, replace(params, seed=len(prompt)), marks=[len(self._context)]
        )

        def sink(event: Event) -> None:
            if not isinstance(event, Delta) or event.finish_reason:
                ends.put(event)

        if self._profiled:
            self._profiled.take_profile()
        computed, began, events = self._engine.stats().compute_seconds, time.perf_counter(), []
        self._engine.submit(request, sink)
        for _ in range(1 + params.n):
            events.append(event := ends.get())
            if isinstance(event, Failed):
                raise EngineError(event.message)
        elapsed, computed = time.perf_counter() - began, self._engine.stats().compute_seconds - computed
        if self._profiled:
            operations = self._profiled.take_profile()
            for name, seconds in operations:
                self._seconds[name] += seconds
            self._seconds["batch set-up and sampling"] += computed - sum(seconds for _, seconds in operations)
            self._seconds["scheduling"] += elapsed - computed
        assert isinstance(events[0], Prefilled) and isinstance(events[-1], Delta)
        return events[0], events[-1]
