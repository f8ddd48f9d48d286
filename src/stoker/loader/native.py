"""Building a runner on the native back end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker import _native
from stoker.backends.native.cache import CacheMap
from stoker.backends.native.lowering import Resources, activation_bytes
from stoker.backends.native.packing import Packer
from stoker.backends.native.runner import NativeRunner, shared_pool
from stoker.backends.program import Program
from stoker.backends.runner import Batch, Chunk, Readout
from stoker.config import Config
from stoker.errors import ModelError
from stoker.placement.experts import HostExperts
from stoker.placement.host import available_memory, usable_cores
from stoker.placement.memory_plan import MemoryPlan, human, plan_memory

log = logging.getLogger("stoker")


def load_runner(
    config: Config,
    program: Program,
    *,
    progress: bool = False,
    isa: str | None = None,
    experts: HostExperts | None = None,
) -> tuple[NativeRunner, MemoryPlan]:
    cache, tokens = CacheMap(program, config.kv_cache_dtype), config.step_tokens
    pool, packer = shared_pool(config.threads or usable_cores()), Packer()
    experts = experts or HostExperts(program.body, config.expert_memory, pool.threads)
    model_bytes = program.weight_bytes().total() - experts.bytes_left_on_disk + activation_bytes(program, tokens)
    plan = plan_memory(config, cache.layout, program.context, model_bytes, available_memory())
    isa = isa or _native.instruction_sets()[0]
    resources = Resources(pool, isa, packer, cache, cache.allocate(plan.cache_bytes), experts.place)
    try:
        runner = NativeRunner(program, resources, tokens, config.logprobs_mode == "processed_logprobs")
    except (ValueError, ModelError) as error:
        raise ModelError(f"{config.model}: {error}") from None
    with progress_bar(packer.arena.nbytes, progress) as advance:
        packer.fill(pool.threads, advance)
    first = Chunk([0], 0, [[0]] * len(cache.layout.reaches), state=0)
    if runner.step(Batch([first], [Readout(0, 0, top=0)]))[0].token < 0:
        raise ModelError(f"{config.model}: the model's output is not finite, so its weights are probably corrupt")
    report_experts(config, experts)
    return runner, plan


def report_experts(config: Config, experts: HostExperts) -> None:
    count = sum(experts.sizes.counts)
    if config.expert_memory and not count:
        log.warning("%s has no routed experts, so --expert-memory has no effect.", config.model)
    if disk := experts.disk:
        log.info("Experts  %d of %d in RAM (%s); the others are read from disk", disk.slots, count, human(disk.nbytes))
        if config.quant:
            log.warning(
                "With --quant, each expert read is quantised again, which is slow; `stoker quantize` avoids that."
            )


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda size: bar.advance(task, size)
