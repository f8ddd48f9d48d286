"""Planning a model that is about to load, and saying where the plan is not what was asked for."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.devices import idle_flags
from stoker.planning.hardware import Hardware
from stoker.planning.plan import Plan
from stoker.planning.planner import plan_model
from stoker.planning.reserve import plan_around

log = logging.getLogger("stoker")


def suited(config: Config, program: Program) -> Config:
    """An encoder's texts are never cut into chunks, so by default a step holds the longest."""
    if config.draft and not program.head:
        raise ConfigError(f"{config.model} does not generate text, so it has no use for --draft")
    if program.causal or config.max_num_batched_tokens is not None:
        return config
    return replace(config, max_num_batched_tokens=max(config.step_tokens, config.max_model_len or program.context))


def place(
    config: Config, program: Program, hardware: Hardware, draft: Program | None = None, reserved: Mapping[str, int] = {}
) -> tuple[Config, Plan]:
    """The config that comes back has the plan's choices in it. `reserved` is for a vision tower."""
    plan, config = None, suited(config, program)
    if config.tensor_parallel_size > 1:
        from stoker.graph.shard_cuts import CannotShard
        from stoker.planning.rank_plan import plan_ranks

        try:
            plan = plan_around(reserved, partial(plan_ranks, config, program, draft=draft), hardware)
            config = replace(config, backend="torch")
        except CannotShard as error:
            if config.nnodes > 1:
                raise ConfigError(str(error)) from None
            log.warning("%s, so layers are placed whole, without tensor parallelism", error)
            config = replace(config, tensor_parallel_size=1)
    plan = plan or plan_around(reserved, partial(plan_model, config, program, draft=draft), hardware)
    placement = plan.placement
    if all(stage.device == "cpu" for stage in placement.stages) and (flags := idle_flags(config)):
        log.warning("the model runs on the CPU, so these have no effect: %s", ", ".join(flags))
    for notice in plan.notices:
        log.warning("%s", notice)
    return replace(config, max_num_seqs=placement.sequences, max_num_batched_tokens=placement.step_tokens), plan
