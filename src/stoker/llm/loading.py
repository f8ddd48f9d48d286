"""From settings to a running engine."""

import ctypes
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from stoker import _native
from stoker.backends.cpu.chosen_logits import ChosenLogits
from stoker.backends.runner import AsyncRunner, Runner
from stoker.backends.runners import build_runner
from stoker.chat.images.markers import READS_ONLY_TEXT
from stoker.chat.images.sources import check_folders
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.cache.blocks import Cache, CacheBudget
from stoker.engine.core import Core
from stoker.engine.engine import Engine
from stoker.engine.interface import AnyEngine
from stoker.engine.overlap import OverlappedCore
from stoker.engine.process import ProcessEngine
from stoker.engine.request import SamplingParams
from stoker.engine.scheduler import Scheduler
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.validation import Limits, check_params
from stoker.errors import ConfigError, ModelError, RequestError
from stoker.graph.adapters import adapter_indexes
from stoker.graph.program import Program
from stoker.llm.draft import describe_draft, load_speculator, open_draft
from stoker.llm.heads import read_heads
from stoker.llm.opening import open_adapted
from stoker.llm.readouts import DecisionHead, open_readouts
from stoker.llm.report import describe_adapters, describe_model, describe_plan
from stoker.llm.vision.outline import TowerOutline, outline_tower, reserved_for, tower_dtype
from stoker.models.heads import Heads
from stoker.planning.devices import find_hardware
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.planner import has_reserve, place
from stoker.planning.torch_build import require_torch
from stoker.system.interpreter import starting_up
from stoker.system.progress import Progress, no_progress, transient_bar

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class LoadedModel:
    config: Config  # with the plan's choices
    engine: AnyEngine
    tokenizer: Tokenizer
    adapters: Mapping[str, tuple[int, str | None, str | None]]  # by name: its index, and its own chat templates
    readouts: Mapping[str, DecisionHead] = field(default_factory=dict)  # by name, the model's own too
    heads: Heads = field(default_factory=Heads)
    tower: TowerOutline | str = READS_ONLY_TEXT  # or why images are refused


def load_model(config: Config, *, progress: bool = False, promised_ram: int = 0) -> LoadedModel:
    """Returns once a real forward pass has succeeded. `promised_ram` is free, but another model may yet take it."""
    if config.node_rank:
        raise ConfigError("a host other than 0 only runs workers; start it with `stoker serve`")
    check_folders(config)
    if config.tensor_parallel_size > 1:
        require_torch("tensor_parallel_size")
    hardware, bar = find_hardware(config), transient_bar if progress else no_progress
    hardware = replace(hardware, ram=hardware.ram - promised_ram)
    if hardware.gpus or config.tensor_parallel_size > 1:
        return load_in_child(config, hardware, bar)
    return load_in_process(config, hardware, bar)


@starting_up()
def load_in_process(config: Config, hardware: Hardware, progress: Progress = no_progress) -> LoadedModel:
    began = time.perf_counter()
    checkpoint, program, adapters = open_adapted(config)
    readouts = open_readouts(config, checkpoint, program, adapters)
    heads = read_heads(checkpoint, program)
    indexes = adapter_indexes(adapters.values())
    if not isinstance(tower := outline_tower(config, checkpoint), str):
        tower_dtype(tower)  # a device that is missing is reported now, and not with the first image
        for adapter in adapters.values():
            adapter.refuse_vision("pass --text-only, or merge it with PEFT's merge_and_unload()")
    with ThreadPoolExecutor(1) as background:
        loading_tokenizer = background.submit(checkpoint.load_tokenizer)
        draft = open_draft(config, loading_tokenizer.result)
        config, plan = place(config, program, hardware, draft.program if draft else None, reserved_for(tower))
        runner: Runner
        if config.tensor_parallel_size > 1:
            from stoker.backends.parallel.leader import load_ranks

            runner, config, placement = load_ranks(config, program, plan.placement, progress)
            plan = replace(plan, placement=placement)
        else:
            runner = build_runner(config, program, plan.placement, progress)
        speculator = load_speculator(config, draft, plan.draft, progress)
        tokenizer = loading_tokenizer.result()
    memory = plan.placement.memory
    most_logprobs = runner.vocab_size if config.max_logprobs < 0 else config.max_logprobs
    table = program.projections()[0].weight
    context = memory.context if program.causal else min(memory.context, config.step_tokens)
    if context < memory.context:
        log.warning("An encoder reads a text in one step, so --max-num-batched-tokens limits texts to %d.", context)
    vocab_size = runner.vocab_size if program.head else table.rows
    limits = Limits(
        context, vocab_size, most_logprobs, len(indexes), program.body[0].outputs[0].width, bool(program.head)
    )
    try:
        check_params(SamplingParams(**checkpoint.generation), limits)
    except RequestError as error:
        raise ModelError(f"{checkpoint.name}: in its generation config, {error}") from None
    return_free_heap()

    lines = [("Model", f"{describe_model(config, checkpoint, program)}, loaded in {time.perf_counter() - began:.1f} s")]
    lines += describe_plan(config, program, hardware, plan)
    if not isinstance(tower, str) and not has_reserve(plan):
        tower = f"{READS_ONLY_TEXT}, because there is no memory for its vision tower"
    if "vision_config" in checkpoint.config:
        lines.append(("Images", tower if isinstance(tower, str) else tower.describe()))
    if speculator:
        lines.append(("Draft", describe_draft(config, draft, memory.context)))
    if defaults := ", ".join(f"{name} {value:g}" for name, value in checkpoint.generation.items()):
        lines.append(("Defaults", f"{defaults}, from the model"))
    for label, text in (*lines, *describe_adapters(adapters, checkpoint.name)):
        log.info("%-8s %s", label, text)
    if _native.instruction_sets()[0] == "portable" and any(
        stage.backend == "native" for stage in plan.placement.stages
    ):
        log.warning("There are no tuned kernels for this processor, so the model will run slowly.")

    may_page = hardware.pages_gpu_memory and any(stage.device != "cpu" for stage in plan.placement.stages)
    core = new_core(config, runner, memory, speculator, watch_paging=may_page, program=program)
    engine = Engine(core, tokenizer, checkpoint.generation, limits, config.seed)
    named = {name: (indexes[each.digest], each.chat_template, each.tool_template) for name, each in adapters.items()}
    return LoadedModel(config, engine, tokenizer, named, heads=heads, readouts=readouts, tower=tower)


def new_core(
    config: Config,
    runner: Runner,
    plan: MemoryPlan,
    speculator: Speculator | None = None,
    *,
    watch_paging: bool = False,
    program: Program | None = None,
) -> Core:
    """Without the `program`, it is causal and cannot be probed for logits."""
    budget, causal = CacheBudget.of(plan), program is None or program.causal
    cache = Cache(runner.layout, runner, budget if causal else replace(budget, idle=0, snapshots=0))
    head = ChosenLogits(program) if program and program.head else None
    scheduler = Scheduler(cache, config.sequences, config.step_tokens, causal)
    overlaps = config.overlap and not speculator and isinstance(runner, AsyncRunner) and runner.overlaps
    return (OverlappedCore if overlaps else Core)(runner, scheduler, speculator, watch_paging=watch_paging, head=head)


def return_free_heap() -> None:
    """glibc keeps what building the tokenizer freed: tens of MiB for a large vocabulary."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def load_in_child(config: Config, hardware: Hardware, progress: Progress = no_progress) -> LoadedModel:
    engine = ProcessEngine(partial(_load, config, hardware), progress)
    return LoadedModel(engine=engine, **engine.extras)


def _load(config: Config, hardware: Hardware, progress: Progress) -> tuple[Engine, dict[str, Any]]:
    loaded = load_in_process(config, hardware, progress)
    assert isinstance(loaded.engine, Engine)
    return loaded.engine, {each.name: getattr(loaded, each.name) for each in fields(loaded) if each.name != "engine"}
