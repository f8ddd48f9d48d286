"""From settings to a running engine."""

import ctypes
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from stoker import _native
from stoker.backends.adapters import adapt_program, adapter_indexes
from stoker.backends.program import Program
from stoker.backends.quantize import quantize_program
from stoker.backends.runner import Runner
from stoker.checkpoint.adapter import Adapter
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.open import open_adapter, open_checkpoint, open_model_or_adapter
from stoker.checkpoint.quantize import target_format
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.cache import Cache, CacheBudget
from stoker.engine.core import Core
from stoker.engine.engine import Engine
from stoker.engine.request import SamplingParams
from stoker.engine.scheduler import Scheduler
from stoker.engine.validation import Limits, check_params
from stoker.errors import ConfigError, ModelError, RequestError
from stoker.loader.native import load_runner
from stoker.models import trace
from stoker.placement.host import usable_cores
from stoker.placement.memory_plan import MemoryPlan, human

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class LoadedModel:
    config: Config
    engine: Engine
    tokenizer: Tokenizer
    adapters: Mapping[str, tuple[int, str | None]]  # by name: its index, and its own chat template


def load_model(config: Config, *, progress: bool = False) -> LoadedModel:
    """Returns once a real forward pass has succeeded."""
    began = time.perf_counter()
    checkpoint, adapters = _open_with_adapters(config)
    program, indexes = _program(config, checkpoint, list(adapters.values())), adapter_indexes(adapters.values())
    with ThreadPoolExecutor(1) as background:
        loading_tokenizer = background.submit(checkpoint.load_tokenizer)
        runner, plan = load_runner(config, program, progress=progress)
        tokenizer = loading_tokenizer.result()
    most_logprobs = runner.vocab_size if config.max_logprobs < 0 else config.max_logprobs
    limits = Limits(plan.context, runner.vocab_size, most_logprobs, len(indexes))
    try:
        check_params(SamplingParams(**checkpoint.generation), limits)
    except RequestError as error:
        raise ModelError(f"{checkpoint.name}: in its generation config, {error}") from None
    _return_free_heap()
    _report(config, checkpoint, program, plan, time.perf_counter() - began)
    _report_adapters(adapters, checkpoint.name)
    engine = Engine(new_core(config, runner, plan), tokenizer, checkpoint.generation, limits)
    named = {name: (indexes[adapter.digest], adapter.chat_template) for name, adapter in adapters.items()}
    return LoadedModel(config, engine, tokenizer, named)


def open_program(config: Config) -> tuple[Checkpoint, Program]:
    """Reads headers and small tensors only."""
    if config.lora:
        raise ConfigError("this command does not apply adapters; leave out --lora")
    checkpoint = open_checkpoint(config.model, revision=config.revision, token=config.hf_token, offline=config.offline)
    return checkpoint, _program(config, checkpoint)


def _open_with_adapters(config: Config) -> tuple[Checkpoint, dict[str, Adapter]]:
    """A model that is itself an adapter is among them, under the model's name."""
    if config.quant:
        target_format(config.quant)  # a typing error must not wait for a download
    token, offline = config.hf_token, config.offline
    adapters = {name: open_adapter(source, token=token, offline=offline) for name, source in config.adapters.items()}
    checkpoint, own = open_model_or_adapter(config.model, revision=config.revision, token=token, offline=offline)
    return checkpoint, {config.name: own, **adapters} if own else adapters


def _program(config: Config, checkpoint: Checkpoint, adapters: Sequence[Adapter] = ()) -> Program:
    program, threads = adapt_program(trace(checkpoint), adapters), config.threads or usable_cores()
    return quantize_program(program, target_format(config.quant), threads) if config.quant else program


def new_core(config: Config, runner: Runner, plan: MemoryPlan) -> Core:
    cache = Cache(runner.layout, runner, CacheBudget(plan.cache_bytes, plan.idle_bytes, plan.snapshot_bytes))
    return Core(runner, Scheduler(cache, config.sequences, config.step_tokens))


def _return_free_heap() -> None:
    """glibc keeps what building the tokenizer freed: tens of MiB for a large vocabulary."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _report_adapters(adapters: Mapping[str, Adapter], base: str) -> None:
    for name, adapter in adapters.items():
        size = human(sum(each.down.nbytes + each.up.nbytes for each in adapter.updates.values()))
        template = ", and has its own chat template" if adapter.chat_template else ""
        log.info("Adapter  %s (%s) changes %d modules of %s%s", name, size, len(adapter.updates), base, template)


def _report(config: Config, checkpoint: Checkpoint, program: Program, plan: MemoryPlan, seconds: float) -> None:
    sizes = program.weight_bytes()
    formats = ", ".join(f"{name} {human(size)}" for name, size in sizes.most_common() if size * 200 > sizes.total())
    converted = f", with --quant {config.quant}" if config.quant else ""
    log.info(
        "Model    %s (%s): %s%s, loaded in %.1f s",
        config.model,
        checkpoint.config["model_type"],
        formats,
        converted,
        seconds,
    )

    isa, threads = _native.instruction_sets()[0], config.threads or usable_cores()
    log.info("Compute  %s kernels on %d thread%s", isa, threads, "s" * (threads > 1))
    if isa == "portable":
        log.warning("There are no tuned kernels for this processor, so the model will run slowly.")

    why = "the model's own" if plan.context == program.context else "as set"
    if plan.context < program.context and not config.max_model_len:
        why = f"all that memory allows of the model's {program.context}"
    log.info("Context  %d tokens, %s", plan.context, why)
    reuse = f"{human(plan.idle_bytes)} of it for idle prefixes" if plan.idle_bytes else "no prefix reuse"
    log.info("Cache    up to %s of %s KV, taken as needed; %s", human(plan.cache_bytes), config.kv_cache_dtype, reuse)
    if checkpoint.generation:
        log.info("Defaults %s, from the model", ", ".join(f"{k} {v:g}" for k, v in checkpoint.generation.items()))
