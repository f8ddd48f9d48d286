"""A model of real shapes and random weights, through the whole engine, beside what the device could do at best."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

import numpy as np
import tokenizers
import torch

from stoker.backends.runners import build_runner
from stoker.backends.staged import kernel_set
from stoker.backends.torch.device import Device
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.config.schema import human
from stoker.engine.engine import Engine
from stoker.engine.request import Delta, Event, Failed, Prefilled, Request, SamplingParams
from stoker.engine.validation import Limits
from stoker.errors import ConfigError, EngineError
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Cost, Op, Program, StepLoad, Weighted
from stoker.llm.assembly import new_core
from stoker.planning.plan import Placement
from stoker.tools.bench.device_bandwidth import DeviceLimits, measure_device_limits
from stoker.tools.doctor.finding import Finding, Status
from stoker.tools.doctor.trial import CAP, Trial


def time_model(trial: Trial, mixture: bool, started: float) -> Iterator[Finding]:
    """`started` is when this process was asked for, by `time.time`."""
    shape, work, device = trial.shape(mixture), trial.workload, Device(trial.device)
    topic, program = "35B MoE" if mixture else "2B dense", shape.program()
    try:
        config, plan = trial.plan(mixture, program)
    except ConfigError as error:
        yield Finding(topic, f"not timed: {error}", Status.WARNING, "Free some memory to time it.")
        return
    placement, budget = plan.placement, plan.budgets[0]
    text = f"{shape.name}: {placement.memory.context} tokens of context, steps of {placement.step_tokens}"
    slots = f", {plan.expert_slots} expert slots" * mixture
    yield Finding(topic, f"{text}, {placement.sequences} sequences{slots}, in {human(budget.free)}")
    if trial.gpu and device.is_cuda and mixture:
        torch.cuda.set_per_process_memory_fraction(min(1.0, CAP / trial.gpu.total), device.place)

    # Greedy text from random weights soon repeats, which would flatter the expert cache.
    engine = start_engine(config, program, placement, temperature=float(mixture))
    assert engine.runner
    layout = engine.runner.layout
    with closing(engine), compilations(kernel_set(trial.device, placement.dtype) == "triton") as compiled:
        time_requests(engine, 1, work.short_prompt, 1)
        yield cold_start(topic, started)
        prefill = max(time_requests(engine, 1, work.long_prompt, 1)[0] for _ in range(2))
        counts = 1, placement.sequences
        decodes = {n: max(time_requests(engine, n, work.short_prompt, work.steps)[1] for _ in range(2)) for n in counts}
    if compiled:
        yield Finding(topic, f"compiled after start-up: {', '.join(sorted(set(compiled)))}", Status.FAILED)
    if device.is_cuda:
        peak, planned = torch.cuda.max_memory_allocated(device.place), budget.free - budget.spare
        text = f"tensors took at most {human(peak)}, where the plan has {human(planned)}"
        yield Finding(topic, text, Status.OK if peak <= planned else Status.WARNING, figures={"peak_bytes": peak})

    del engine
    gc.collect()
    device.empty_cache()
    with device.at_work():
        size, seconds = (512 << 20, 0.5) if trial.gpu else (1 << 20, 0.01)
        best = measure_device_limits(device, getattr(torch, placement.dtype), size, seconds)
    text = "the device's limits: memory {:.0f} GB/s, {:.0f} G multiply-adds/s, link {:.1f} GB/s"
    yield Finding(topic, text.format(*(rate / 1e9 for rate in asdict(best).values())), figures=asdict(best))
    yield speed(topic, work.long_prompt, None, prefill, best.macs_per_s / _costs(program.body, 1)[0])
    for count, rate in decodes.items():
        yield speed(topic, work.steps, count, rate, decode_limit(program, layout, count, best))
    if placement.sequences < work.sequences:
        states = human(work.sequences * layout.state_bytes)
        yield Finding(topic, f"{work.sequences} sequences do not fit: their recurrent states alone take {states}")


def start_engine(config: Config, program: Program, placement: Placement, **defaults: float) -> Engine:
    """For a model with no tokenizer."""
    runner, wordless = build_runner(config, program, placement), tokenizers.Tokenizer(tokenizers.models.BPE())
    core = new_core(runner, placement, overlap=config.overlap, program=program)
    return Engine(core, Tokenizer(wordless), defaults, Limits(placement.memory.context, runner.vocab_size, 0), 0)


def cold_start(topic: str, started: float) -> Finding:
    seconds = time.time() - started
    text = f"cold start: {seconds:.1f} s from a new process to the first token"
    return Finding(topic, text, figures={"cold_start_seconds": seconds})


def speed(topic: str, tokens: int, sequences: int | None, rate: float, limit: float | None = None) -> Finding:
    """Of prefill if there are no `sequences`."""
    what = f"decode, {sequences} sequence{'s' * (sequences > 1)}" if sequences else f"prefill, {tokens} tokens"
    text, figures = f"{what}: {rate:,.1f} tokens/s", {"sequences": sequences or 1, "tokens": tokens}
    rates = {"decode_tokens_per_second" if sequences else "prefill_tokens_per_second": rate}
    if limit:
        text, rates["limit"] = f"{text}, {rate / limit:.0%} of the device's limit of {limit:,.0f}", limit
    return Finding(topic, text, figures={**figures, **rates})


def decode_limit(program: Program, layout: CacheLayout, sequences: int, best: DeviceLimits) -> float:
    """Tokens a second, if every weight were on the device. Each state is read and written; attention is left out."""
    macs, weights = _costs(program.ops, sequences)
    moved = weights + 2 * sequences * layout.state_bytes
    return min(best.macs_per_s / macs, sequences * best.memory_bytes_per_s / moved)


def _costs(ops: Sequence[Op], tokens: int) -> tuple[float, float]:
    """One token's multiply-adds, and the bytes of weights that a step reads if routing is uniform."""
    cost = Cost.total(op.cost(StepLoad(sequences=tokens)) for op in ops if isinstance(op, Weighted))
    return (cost.integer_macs + cost.float_macs) / tokens, cost.read_bytes


def time_requests(engine: Engine, sequences: int, prompt: int, steps: int, **sampling: Any) -> tuple[float, float]:
    """Tokens a second: of prompts until the last is done, and of replies from then on."""
    events: SimpleQueue[tuple[float, Event]] = SimpleQueue()
    prompts = np.random.default_rng().integers(engine.vocab_size, size=(sequences, prompt)).tolist()
    params = SamplingParams(max_tokens=steps, ignore_eos=True, **sampling)
    began = prefilled = now = time.perf_counter()
    for index, tokens in enumerate(prompts):
        engine.submit(Request(str(index), tokens, params), lambda event: events.put((time.perf_counter(), event)))
    running, decoded = sequences, 0
    while running:
        now, event = events.get()
        if isinstance(event, Failed):
            raise EngineError(event.message)
        if isinstance(event, Prefilled):
            prefilled, decoded = now, -1  # its first token comes with it
        if isinstance(event, Delta):
            running, decoded = running - bool(event.finish_reason), decoded + 1
    return sequences * prompt / (prefilled - began), decoded and decoded / (now - prefilled)


@contextmanager
def compilations(uses_triton: bool) -> Iterator[list[str]]:
    """The names of the kernels that Triton specialises meanwhile."""
    names: list[str] = []
    if not uses_triton:
        yield names
        return
    from triton import knobs

    # Triton's other hooks write a kernel's constants as JSON, which ours are not.
    with knobs.compilation.scope():
        knobs.compilation.listener = lambda *, src, **_: names.append(src.name)
        yield names
