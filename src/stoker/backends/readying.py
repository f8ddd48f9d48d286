"""Making a stage on the torch back end ready: its first-start check, its warm-up and its graphs."""

import logging
import time
from dataclasses import replace
from functools import partial

from stoker.backends.experts.tiers import ExpertTiers
from stoker.backends.torch import first_start, warm_up
from stoker.backends.torch.first_start import Verdict
from stoker.backends.torch.guard import GuardedKernels
from stoker.backends.torch.lowering import DeviceResources
from stoker.backends.torch.runner import TorchRunner
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.footprint import shape_of

log = logging.getLogger("stoker")

_GRAPHS, _EXPERT_CACHE = "CUDA graphs", "the expert cache's lookup"


def make_ready(runner: TorchRunner, resources: DeviceResources, program: Program, tiers: ExpertTiers) -> None:
    guard, device = resources.kernels, resources.device
    if isinstance(guard, GuardedKernels):
        _check_and_warm_up(runner, guard, resources, program, tiers)
    elif device.place.type != "cpu":
        warm_up.run_each_size(runner, False, tiers.begin_step)
        warm_up.run_sampler(runner, False, tiers.begin_step)
    device.empty_cache()


def capture_graphs(runner: TorchRunner, tiers: ExpertTiers) -> None:
    """For every strategy that decoding may take, so that a change of strategy captures nothing."""
    for strategy in tiers.strategies:
        warm_up.capture_graphs(runner, partial(tiers.begin_step, strategy=strategy))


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

    warm_up.run_each_size(runner, True, tiers.begin_step)
    capture_graphs(runner, tiers)
    if known is None and not _graphs_are_right(runner, resources, tiers):
        _refuse_in_lockstep(runner, wrong := {_GRAPHS}, "--no-cuda-graphs")
        runner.turn_graphs_off()
    warm_up.run_sampler(runner, True, tiers.begin_step)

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
