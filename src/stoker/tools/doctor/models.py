"""Miniature models on the device, under each strategy, as graphs and without, against the CPU in float32."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker.backends.cpu.loading import load_native
from stoker.backends.pipeline import LogitsRunner
from stoker.backends.runner import Chunk
from stoker.backends.staged import kernel_set, load_staged
from stoker.backends.torch.runner import TorchRunner
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.errors import EngineError
from stoker.planning.experts import ExpertSizes
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Dtype, ExpertPlan, Placement, Stage
from stoker.tools.bench.invented import QWEN_2B, QWEN_35B, Shape, miniature
from stoker.tools.doctor.apart import failure
from stoker.tools.doctor.finding import Finding, Status, verdict
from stoker.tools.doctor.trial import Trial


class Case(NamedTuple):
    shape: Shape
    exact: bool  # in float32, whatever the card would serve in


# Rounding can tip a router to another expert, and then a right answer is far from the reference. So the experts that
# are chosen among run in float32, and those that are quantised, and run in 16 bits, are all chosen.
CASES = {
    "routed experts": Case(replace(miniature(QWEN_35B), format_of=lambda _: "BF16"), True),
    "NVFP4 experts": Case(miniature(QWEN_35B).having(num_local_experts=4, num_experts_per_tok=4), False),
    "dense": Case(miniature(QWEN_2B), False),
}
# Rounding alone came to 1e-5, 0.008 and 0.08 on the CPU, and its int8 activations to 0.07. A fault gives about 1.
_TOLERANCES: dict[Dtype, float] = {"float32": 1e-3, "float16": 0.025, "bfloat16": 0.2}
_INT8_TOLERANCE = 0.15
_SEQUENCES, _STEP_TOKENS, _PAGES = 4, 64, 3
# Each step's tokens, by sequence: prompts, a prompt beside decoding, then graphs of each size, one of them padded.
_STEPS = [{0: 50, 1: 14}, {0: 1, 2: 33, 1: 1, 3: 2}, *(dict.fromkeys(range(n), 1) for n in (4, 3, 1, 2, 3, 4, 1, 1))]


def check_model(trial: Trial, name: str) -> Iterator[Finding]:
    logging.getLogger("stoker").addFilter(_is_unforeseen)
    try:
        yield from _check(trial, name)
    finally:
        logging.getLogger("stoker").removeFilter(_is_unforeseen)


def _is_unforeseen(record: logging.LogRecord) -> bool:
    """One strategy is left unpinned on purpose."""
    return "--pinned-memory)" not in record.getMessage()


def _check(trial: Trial, name: str) -> Iterator[Finding]:
    shape, exact = CASES[name]
    program, dtype = shape.program(), "float32" if exact else trial.dtype
    config = Config(model=name, threads=1, kv_cache_dtype="f32" if exact else "f16")
    stage = Stage(trial.device, "torch", range(len(program.layers())))
    memory = MemoryPlan(32 * _PAGES, 16 << 20, 0, 0)
    placement = Placement((stage,), memory, _STEP_TOKENS, dtype, sequences=_SEQUENCES)
    if quantised := "NVFP4" in program.weight_bytes():  # which the native back end would meet with int8 activations
        on_cpu = replace(placement, stages=(replace(stage, device="cpu"),), dtype="float32")
        expected = _logits(load_staged(config, program, on_cpu))
    else:
        expected = _logits(load_native(config, program, placement))
    has_graphs = kernel_set(trial.device, dtype) == "triton"
    for label, experts in _strategies(ExpertSizes.of(program.body), trial.device).items():
        what = f"{name} in {dtype}, {label}"
        tolerance = max(_TOLERANCES[dtype], _INT8_TOLERANCE * (quantised and experts.strategy in ("hybrid", "cpu")))
        try:
            runner = load_staged(config, program, replace(placement, experts=experts))
            error = _error(_logits(runner), expected)
            [own] = (each for each in runner.stages if isinstance(each, TorchRunner))
            if own.graph_shapes:
                yield verdict("Graphs", what, error, tolerance)
                own.graph_shapes = []
                error = _error(_logits(runner), expected)
            elif has_graphs:
                yield Finding("Graphs", f"{what}: none could be captured", Status.FAILED)
            yield verdict("Models", what, error, tolerance)
        except Exception as problem:
            yield failure("Models", problem, what)
            if isinstance(problem, EngineError):
                return


def _strategies(sizes: ExpertSizes, device: str) -> dict[str, ExpertPlan]:
    """With few slots, so that every step evicts."""
    plans = {"resident": ExpertPlan()}
    if sizes.counts:
        tiers = ExpertPlan("offload", False, {device: sizes.least_device_bytes}, sizes.total_bytes)
        plans |= {"offload": tiers, "offload, unpinned": replace(tiers, pinned_bytes=0)}
        plans |= {"hybrid": replace(tiers, strategy="hybrid"), "cpu": replace(tiers, strategy="cpu")}
    return plans


def _logits(runner: LogitsRunner) -> Floats:
    random, lengths, blocks = np.random.default_rng(0), Counter[int](), list[Floats]()
    for counts in _STEPS:
        chunks = []
        for sequence, count in counts.items():
            tables = [list(range(sequence, _SEQUENCES * _PAGES, _SEQUENCES))] * len(runner.layout.reaches)
            chunks.append(
                Chunk(random.integers(runner.vocab_size, size=count).tolist(), lengths[sequence], tables, sequence)
            )
        lengths.update(counts)
        blocks += (block.copy() for block in runner.logits(chunks, range(sum(counts.values()))))
    return np.concatenate(blocks)


def _error(found: Floats, expected: Floats) -> float:
    """The worst token's, as a share of the length of its logits."""
    return float(np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)))
