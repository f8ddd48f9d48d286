"""Making a stage on the torch back end ready: its first-start check, its warm-up and its graphs."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stoker.backends.experts.tiers import ExpertTiers
from stoker.backends.runner import Batch, Chunk, History, Penalties, Readout, Sampling
from stoker.backends.torch import first_start
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.first_start import BeginStep, Verdict
from stoker.backends.torch.guard import GuardedKernels
from stoker.backends.torch.lowering import DeviceResources
from stoker.backends.torch.runner import TorchRunner
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.graph.tiles import WARM_UP_ROWS
from stoker.planning.footprint import shape_of

log = logging.getLogger("stoker")

_GRAPHS, _EXPERT_CACHE = "CUDA graphs", "the expert cache's lookup"


def make_ready(runner: TorchRunner, resources: DeviceResources, program: Program, tiers: ExpertTiers) -> None:
    guard, device = resources.kernels, resources.device
    if isinstance(guard, GuardedKernels):
        _check_and_warm_up(runner, guard, resources, program, tiers)
    elif device.place.type != "cpu":
        _run_each_size(runner, False, tiers.begin_step)
        _run_sampler(runner, False, tiers.begin_step)
    device.empty_cache()


def capture_graphs(runner: TorchRunner, tiers: ExpertTiers) -> None:
    """For every strategy that decoding may take, so that a change of strategy captures nothing."""
    for strategy in tiers.strategies:
        for shape in runner.graph_shapes[::-1]:  # the others fit in the largest's memory
            tiers.begin_step(shape.rows, shape.run_tokens <= 1 + runner.bounds.guesses, strategy)
            runner.capture(shape)


def _check_and_warm_up(
    runner: TorchRunner, guard: GuardedKernels, resources: DeviceResources, program: Program, tiers: ExpertTiers
) -> None:
    device, began = resources.device, time.perf_counter()
    # The sizes of the pools follow the memory that happens to be free, and choose no kernel.
    bounds = replace(runner.bounds, slots=(), context=0)
    shapes = list(dict.fromkeys(map(shape_of, program.ops)))
    verdict = Verdict(device, (shapes, bounds, resources.dtype, runner.graph_shapes, tiers.strategies))
    # Ranks must all run the same steps, whatever each of their hosts remembers.
    known = None if runner.in_lockstep else verdict.recall()
    if known is None:
        wrong = set() if tiers.lookup_is_right(str(device.place)) else {_EXPERT_CACHE}
        first_start.check_kernels(runner, guard, tiers.begin_step)
        wrong |= guard.wrong
    else:
        guard.replace(wrong := known)
    if _EXPERT_CACHE in wrong:
        tiers.use_reference_lookup(str(device.place))
    if wrong:
        _refuse_in_lockstep(runner, wrong, "--no-triton")
        runner.turn_graphs_off()

    _run_each_size(runner, True, tiers.begin_step)
    capture_graphs(runner, tiers)
    if known is None and not _graphs_are_right(runner, resources, tiers):
        _refuse_in_lockstep(runner, wrong := {_GRAPHS}, "--no-cuda-graphs")
        runner.turn_graphs_off()
    _run_sampler(runner, True, tiers.begin_step)

    if known is None:
        verdict.remember(wrong)
    if wrong:
        text = "On %s, %s differed from the reference, which now runs instead, more slowly. To check again, delete %s"
        log.warning(text, device.place, ", ".join(sorted(wrong)), verdict.path)
    elif known is None:
        text = "Check    kernels and graphs match their references on %s; that and compiling them took %.0f s"
        log.info(text, device.place, time.perf_counter() - began)


def _graphs_are_right(runner: TorchRunner, resources: DeviceResources, tiers: ExpertTiers) -> bool:
    for strategy in tiers.strategies:
        for shape in runner.graph_shapes:
            tiers.begin_step(shape.rows, shape.run_tokens <= 1 + runner.bounds.guesses, strategy)
            if not first_start.graph_is_right(runner, shape, resources.dtype, exact=strategy != "hybrid"):
                return False
    return True


def _refuse_in_lockstep(runner: TorchRunner, wrong: set[str], flag: str) -> None:
    if runner.in_lockstep:
        names, place = ", ".join(sorted(wrong)), runner.device.place
        raise ConfigError(f"on {place}, {names} differed from the reference, and ranks cannot differ; add {flag}")


def _run_each_size(runner: TorchRunner, compiles: bool, begin_step: BeginStep) -> None:
    """So that every kernel is compiled, and the largest step tried. It writes over the first slot of each pool."""
    bounds = runner.bounds
    for rows in _sizes(bounds.rows, compiles):
        counts = [min(bounds.context, rows - start) for start in range(0, rows, bounds.context)]
        begin_step(rows, max(counts) <= 1 + bounds.guesses)
        runner.run_body(_chunks(counts, bounds))


def _run_sampler(runner: TorchRunner, compiles: bool, begin_step: BeginStep) -> None:
    for batch in _sampling(runner, compiles) if runner.has_head else ():
        begin_step(1, True)
        runner.step(batch)


def _sampling(runner: TorchRunner, compiles: bool) -> Iterator[Batch]:
    """With every option, as CUDA loads even a kernel of torch's only when it is first used."""
    allowed = np.full(-(-runner.vocab_size // 32), -1, np.int32)
    penalties = Penalties(1, 1, 1.1, History(np.zeros(1, np.int32), [0]))
    for top_k, count in ((0, runner.head_rows), (20, 1)):
        readout = Readout(0, Sampling(1, top_k, 0.9, 0.01, 0.5), 1, {0: 1}, penalties, allowed)
        yield Batch(_chunks([1], runner.bounds), [readout] * count)
    for count in _sizes(runner.head_rows, compiles):
        chunks = _chunks([1], runner.bounds)
        if runner.bounds.vocabulary >= runner.vocab_size:  # a later stage has no row for a drawn token
            chunks[0].drawn = 0
        yield Batch(chunks, [Readout(0, Sampling(0, 0, 1, 0, 0))] * count)


def _sizes(most: int, compiles: bool) -> list[int]:
    """Largest first, so that the others reuse its memory."""
    return [most, *(size for size in WARM_UP_ROWS[::-1] if compiles and size < most)]


def _chunks(counts: Sequence[int], bounds: Bounds) -> list[Chunk]:
    groups = len(bounds.layout.reaches)
    return [Chunk([0] * count, 0, [[0] * bounds.layout.pages(count)] * groups, state=0) for count in counts]
