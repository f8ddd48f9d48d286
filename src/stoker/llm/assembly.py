"""Putting a model's engine together in this process: its runner, cache, scheduler and drafters."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import mul
from typing import NamedTuple, cast

from stoker import _native
from stoker.backends.cpu.chosen_logits import ChosenLogits
from stoker.backends.drafting import DrafterParts, SharingRunner, UndraftedRunner, with_drafter
from stoker.backends.runner import AsyncRunner, Runner, SlotBytes
from stoker.backends.runners import build_runner
from stoker.checkpoint.identity import Identity
from stoker.checkpoint.open import Pins
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.cache.blocks import Cache, CacheBudget
from stoker.engine.cache.disk import DiskCache
from stoker.engine.cache.store import Store
from stoker.engine.core import Core
from stoker.engine.engine import Engine
from stoker.engine.overlap import OverlappedCore
from stoker.engine.request import SamplingParams
from stoker.engine.scheduler import Scheduler
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.engine.speculation.own_drafter import BlockDrafter, OwnDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.validation import Limits, check_params
from stoker.errors import ConfigError, ModelError, RequestError
from stoker.graph.adapters import adapter_indexes
from stoker.graph.drafter import BlockProgram, DrafterProgram
from stoker.graph.program import Program
from stoker.llm.bundle import Bundle, open_bundle
from stoker.llm.disk_cache import open_store
from stoker.planning.plan import Placement, Plan
from stoker.system.interpreter import starting_up
from stoker.system.memory import return_free_heap
from stoker.system.progress import Progress, no_progress
from stoker.system.resources import available_memory

log = logging.getLogger("stoker")

_DRAFT_STEP_TOKENS = 256  # streams wait while the draft model catches up with a prompt
_MOST_LEFT_FREE = 2 << 30  # with less RAM than this, or than a sixteenth of what was free, idle prefixes go


class Assembled(NamedTuple):
    plan: Plan  # another host's ranks may have had less room than this one planned for
    tokenizer: Tokenizer
    disk: str | None  # where the cache on disk is, or why there is none


def assemble(bundle: Bundle, plan: Plan, progress: Progress = no_progress) -> tuple[Engine, Assembled]:
    config, program, placement = bundle.config, bundle.program, plan.placement
    with ThreadPoolExecutor(1) as background:
        loading_tokenizer = background.submit(lambda: bundle.tokenizer)
        draft = bundle.draft if plan.draft else None
        apart = draft if draft and not isinstance(draft.sized, DrafterProgram) else None
        if apart and (difference := _first_difference(apart.tokenizer, loading_tokenizer.result())):
            raise ConfigError(
                f"the draft model {config.draft} has another vocabulary than {config.model}: {difference}"
            )
        runner: Runner
        own = draft.program if draft and isinstance(draft.program, DrafterProgram) else None
        if placement.ranks > 1:
            if isinstance(own, BlockProgram):
                raise ConfigError("a DFlash drafter cannot be combined with tensor_parallel_size")
            from stoker.backends.parallel.leader import load_ranks

            runner, placement = load_ranks(config, program, placement, progress)
        else:
            runner = build_runner(config, own.exposing(program) if own else program, placement, progress)
        if draft and plan.draft and own:
            try:
                runner = with_drafter(runner, program, placement, DrafterParts(draft.config, own, plan.draft, progress))
            except ModelError as error:
                if config.draft_model:
                    raise
                log.warning("The model's own drafter is not used: %s", error)
                draft, plan = None, replace(plan, draft=None)
                if own.streams > 1 and placement.ranks == 1:
                    runner = cast(Runner, UndraftedRunner(runner, program.hidden.width))
        model = _draft_model(apart, plan.draft, progress) if apart and plan.draft else None
        store, disk = open_store(bundle, plan, runner.layout)
        tokenizer = loading_tokenizer.result()
    limits = _limits(bundle, placement, runner)
    if any(stage.backend == "native" for stage in placement.stages):
        if not _native.has_fastest_kernels():
            log.warning("stoker was compiled without this processor's fastest kernels; install it again here for them.")
        elif _native.instruction_sets()[0] == "portable":
            log.warning("There are no tuned kernels for this processor, so the model will run slowly.")
    may_page = plan.hardware.pages_gpu_memory and not placement.on_cpu
    cache, speculator = new_cache(runner, placement, program, store), None
    if program.head and (guesses := config.guesses(native=placement.native)):
        kind = BlockDrafter if isinstance(own, BlockProgram) else OwnDrafter
        drafters = [model or kind(runner, cache)] if draft else []
        speculator = Speculator([Lookup(), *drafters], guesses)
    core = new_core(
        runner, placement, speculator, overlap=config.overlap, watch_paging=may_page, program=program, cache=cache
    )
    reserve = min(_MOST_LEFT_FREE, plan.hardware.ram // 16)
    shortage = (lambda: reserve - available_memory()) if placement.native else None
    engine = Engine(core, tokenizer, bundle.checkpoint.generation, limits, config.seed, shortage)
    return engine, Assembled(replace(plan, placement=placement), tokenizer, disk)


@starting_up()
def assemble_in_child(
    config: Config, pins: Pins, identity: Identity, plan: Plan, progress: Progress
) -> tuple[Engine, Assembled]:
    """A bundle holds open files, so it is opened again and not sent. That happens at each restart too."""
    bundle = open_bundle(replace(config, chat_template=None, decisions=None, reward_model=None), pins, quiet=True)
    if not identity.has_files_of(bundle.identity):
        raise ModelError(f"{config.model}: its files have changed since it was loaded; load it again")
    assembled = assemble(bundle, plan, progress)
    return_free_heap()
    return assembled


def new_cache(
    runner: Runner, placement: Placement, program: Program | None = None, store: Store | None = None
) -> Cache:
    budget = CacheBudget.of(placement.memory)
    if budget.slots and isinstance(runner, SharingRunner):  # the drafter's share of each slot was planned apart
        total = sum(map(mul, budget.slots, runner.layout.slot_bytes))
        idle, snapshots = (-(-size * total // budget.total) for size in (budget.idle, budget.snapshots))
        budget = CacheBudget(total, idle, snapshots, budget.slots)
    disk = DiskCache(runner.layout, cast(SlotBytes, runner), store) if store else None
    return Cache(
        runner.layout, runner, replace(budget, idle=0, snapshots=0) if program and not program.causal else budget, disk
    )


def new_core(
    runner: Runner,
    placement: Placement,
    speculator: Speculator | None = None,
    *,
    overlap: bool = True,
    watch_paging: bool = False,
    program: Program | None = None,
    cache: Cache | None = None,
) -> Core:
    """Without the `program`, it is causal and cannot be probed for logits."""
    cache, causal = cache or new_cache(runner, placement, program), program is None or program.causal
    head = ChosenLogits(program) if program and program.head else None
    scheduler = Scheduler(cache, placement.sequences, placement.step_tokens, causal)
    overlaps = overlap and not speculator and isinstance(runner, AsyncRunner) and runner.overlaps
    return (OverlappedCore if overlaps else Core)(runner, scheduler, speculator, watch_paging=watch_paging, head=head)


def _limits(bundle: Bundle, placement: Placement, runner: Runner) -> Limits:
    config, program, planned = bundle.config, bundle.program, placement.memory.context
    context = planned if program.causal else min(planned, placement.step_tokens)
    if context < planned:
        log.warning("An encoder reads a text in one step, so --max-num-batched-tokens limits texts to %d.", context)
    limits = Limits(
        context,
        vocab_size=runner.vocab_size if program.head else program.projections()[0].weight.rows,
        max_logprobs=runner.vocab_size if config.max_logprobs < 0 else config.max_logprobs,
        adapters=len(adapter_indexes(bundle.adapters.values())),
        width=program.body[0].outputs[0].width,
        has_head=bool(program.head),
        step_tokens=placement.step_tokens,
    )
    try:
        check_params(SamplingParams(**bundle.checkpoint.generation), limits)
        if preset := bundle.checkpoint.preset:
            check_params(SamplingParams(**preset.params, stop=preset.stops), limits)
    except RequestError as error:
        raise ModelError(f"{bundle.checkpoint.name}: in its generation config, {error}") from None
    return limits


def _draft_model(draft: Bundle, placement: Placement, progress: Progress) -> DraftModel:
    runner, memory = build_runner(draft.config, draft.program, placement, progress), placement.memory
    cache, context = Cache(runner.layout, runner, CacheBudget.of(memory)), min(memory.context, draft.program.context)
    return DraftModel(runner, cache, context, min(_DRAFT_STEP_TOKENS, placement.step_tokens))


def _first_difference(draft: Tokenizer, main: Tokenizer) -> str | None:
    """Added tokens may differ, as they do within a family. A wrong guess costs only time."""
    added = {*draft.backend.get_added_tokens_decoder(), *main.backend.get_added_tokens_decoder()}
    for token in range(max(draft.vocab_size, main.vocab_size)):
        if token not in added and (ours := draft.token_bytes(token)) != (theirs := main.token_bytes(token)):
            return f"its token {token} is {ours.decode(errors='replace')!r}, not {theirs.decode(errors='replace')!r}"
    return None
