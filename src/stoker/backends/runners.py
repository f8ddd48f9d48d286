"""From a placement to a runner whose first forward pass has succeeded."""

import logging
from dataclasses import replace

from stoker.backends.cpu.loading import load_native
from stoker.backends.pipeline import LogitsRunner
from stoker.backends.runner import Batch, Chunk, Lender, Readout, Runner
from stoker.config import Config
from stoker.errors import ConfigError, ModelError
from stoker.graph.program import Program
from stoker.planning.devices import find_hardware
from stoker.planning.plan import ModelOutline, Placement
from stoker.planning.planner import plan_model, warnings_of
from stoker.planning.torch_build import require_torch
from stoker.system.progress import Progress, no_progress, transient_bar


def load_runner(
    config: Config, program: Program, *, progress: bool = False, isa: str | None = None
) -> tuple[LogitsRunner, Placement]:
    """In this process, for a caller that makes its own batches of up to `config.step_tokens`."""
    if config.tensor_parallel_size > 1:
        raise ConfigError("this command runs in one process; leave out --tensor-parallel-size")
    outline = ModelOutline(replace(config, max_num_batched_tokens=config.step_tokens), program)
    plan = plan_model(outline, find_hardware(config))
    for warning in warnings_of(config, plan):
        logging.getLogger("stoker").warning("%s", warning)
    runner = build_runner(config, program, plan.placement, transient_bar if progress else no_progress, isa)
    return runner, plan.placement


def build_runner(
    config: Config,
    program: Program,
    placement: Placement,
    progress: Progress = no_progress,
    isa: str | None = None,
    lender: Lender | None = None,
) -> LogitsRunner:
    runner: LogitsRunner
    if placement.native:
        runner = load_native(config, program, placement, progress, isa, lender=lender)
    else:
        require_torch("the torch back end")
        from stoker.backends.staged import load_staged

        runner = load_staged(config, program, placement, progress, lender=lender)
    check_first_pass(config, runner)
    return runner


def check_first_pass(config: Config, runner: Runner) -> None:
    first = Chunk([0], 0, [[0]] * len(runner.layout.reaches), state=0)
    if runner.step(Batch([first], [Readout(0, 0, top=0)]))[0].token < 0:
        raise ModelError(f"{config.model}: the model's output is not finite, so its weights are probably corrupt")
