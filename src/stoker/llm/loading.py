"""From settings to a loaded model, in three steps: `open_bundle`, `plan_model`, `build`."""

import logging
import time
from contextlib import ExitStack, closing
from functools import partial

from stoker.chat.images.markers import READS_ONLY_TEXT
from stoker.chat.images.outline import TowerOutline, tower_dtype
from stoker.chat.images.sources import check_folders
from stoker.chat.images.vision import Vision
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.leases import lease
from stoker.checkpoint.open import Pins
from stoker.config import Config
from stoker.engine.interface import AnyEngine
from stoker.engine.process import ProcessEngine
from stoker.errors import ConfigError, ModelError
from stoker.graph.adapters import adapter_indexes
from stoker.llm.assembly import Assembled, assemble, assemble_in_child
from stoker.llm.bundle import Bundle, open_bundle
from stoker.llm.model import Model, Variant
from stoker.llm.report import describe_loaded
from stoker.planning.devices import find_hardware
from stoker.planning.hardware import Hardware
from stoker.planning.plan import Allowance, Plan
from stoker.planning.planner import plan_model, warnings_of
from stoker.planning.torch_build import require_torch
from stoker.system.interpreter import starting_up
from stoker.system.memory import return_free_heap
from stoker.system.progress import Progress, no_progress, transient_bar

log = logging.getLogger("stoker")


@starting_up()
def load_model(
    config: Config,
    *,
    progress: bool = False,
    allowance: Allowance | None = None,
    hardware: Hardware | None = None,
    pins: Pins | None = None,
) -> Model:
    if config.node_rank:
        raise ConfigError("a host other than 0 only runs workers; start it with `stoker serve`")
    check_folders(config)
    if config.tensor_parallel_size > 1:
        require_torch("tensor_parallel_size")
    hardware = hardware or find_hardware(config)
    bundle = open_bundle(config, pins)
    plan = plan_model(bundle.outline, hardware, allowance or Allowance())
    return build(bundle, plan, transient_bar if progress else no_progress)


def build(bundle: Bundle, plan: Plan, progress: Progress = no_progress) -> Model:
    """Returns once a real forward pass has succeeded. All that can be refused is read before any weight is."""
    began, config = time.perf_counter(), bundle.config
    heads, decisions, tower = bundle.heads, bundle.decision_heads, _usable_tower(bundle, plan)
    templates = {name: bundle.templates(name) for name in decisions}
    with ExitStack() as failing:
        reward, leased = None, failing.enter_context(lease(bundle.paths))
        if bundle.reward and plan.reward:
            reward = failing.enter_context(closing(_build_reward(bundle.reward, plan.reward, progress)))
        for warning in warnings_of(config, plan):
            log.warning("%s", warning)
        engine, (plan, tokenizer, disk) = _start_engine(bundle, plan, progress)
        failing.pop_all()
    return_free_heap()
    for label, text in describe_loaded(bundle, plan, tower, disk, time.perf_counter() - began):
        log.info("%-8s %s", label, text)

    indexes = adapter_indexes(bundle.adapters.values())
    adapters = {name: indexes[adapter.digest] for name, adapter in bundle.adapters.items()}
    variants = {
        name: Variant(adapters.get(name, -1), ChatTemplate.of(tokenizer, *sources), decisions[name])
        for name, sources in templates.items()
    }
    own = variants.pop(config.name)
    return Model(
        config.name,
        engine,
        tokenizer,
        own.template,
        own.adapter,
        generates=heads.generates,
        vision=None if isinstance(tower, str) else Vision(tower),
        why_no_images=tower if isinstance(tower, str) else READS_ONLY_TEXT,
        preset=bundle.checkpoint.preset,
        decisions=own.decisions,
        heads=heads,
        variants=variants,
        reward=reward,
        identity=bundle.identity,
        lease=leased,
    )


def runs_in_child(plan: Plan) -> bool:
    """A fault on a GPU or among ranks spoils the process, which must then be replaced."""
    return not plan.placement.on_cpu or plan.placement.ranks > 1


def _start_engine(bundle: Bundle, plan: Plan, progress: Progress) -> tuple[AnyEngine, Assembled]:
    if not runs_in_child(plan):
        return assemble(bundle, plan, progress)
    engine = ProcessEngine(partial(assemble_in_child, bundle.config, bundle.pins, bundle.identity, plan), progress)
    return engine, engine.extras


def _usable_tower(bundle: Bundle, plan: Plan) -> TowerOutline | str:
    if isinstance(tower := bundle.tower, str):
        return tower
    if tower.least_step_tokens > plan.placement.step_tokens:
        need = f"--max-num-batched-tokens must be at least {tower.least_step_tokens}"
        return f"{READS_ONLY_TEXT}, because it must compute an image's tokens in one step, for which {need}"
    tower_dtype(tower)  # a device that is missing is reported now, and not with the first image
    for adapter in bundle.adapters.values():
        adapter.refuse_vision("pass --text-only, or merge it with PEFT's merge_and_unload()")
    return tower if plan.images else f"{READS_ONLY_TEXT}, because there is no memory for its vision tower"


def _build_reward(bundle: Bundle, plan: Plan, progress: Progress) -> Model:
    name, classifier = bundle.config.model, bundle.heads.classifier
    if not classifier or len(classifier.labels) > 2:
        has = f"{len(classifier.labels)} labels" if classifier else "no such head"
        raise ModelError(f"--reward-model needs a sequence classifier with one label or two; {name} has {has}")
    log.info("Reward   %s, for best_of", name)
    return build(bundle, plan, progress)
