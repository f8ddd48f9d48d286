"""Building a runner on the native back end."""

import logging

from stoker import _native
from stoker.backends.cpu.lowering import Resources
from stoker.backends.cpu.runner import NativeRunner
from stoker.backends.cpu.threads import compute_pool, spread_over_nodes
from stoker.backends.experts.host import HostExperts
from stoker.backends.runner import Lender
from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ModelError
from stoker.graph.cache import CacheMap
from stoker.graph.packing import Packer
from stoker.graph.program import Program
from stoker.planning.plan import Placement
from stoker.system.progress import Progress, no_progress

log = logging.getLogger("stoker")


def load_native(
    config: Config,
    program: Program,
    placement: Placement,
    progress: Progress = no_progress,
    isa: str | None = None,
    experts: HostExperts | None = None,
    lender: Lender | None = None,
) -> NativeRunner:
    cache = CacheMap(lender.before(program) if lender else program, config.kv_cache_dtype)
    pool, packer = compute_pool(config.threads), Packer()
    experts = experts or HostExperts(program.body, placement.experts.host_bytes, pool.threads)
    isa = isa or _native.instruction_sets()[0]
    pools = lender.pools if lender else cache.allocate(placement.memory.cache_bytes, placement.memory.pool_slots)
    resources = Resources(pool, isa, packer, cache, pools, experts.place)
    try:
        runner = NativeRunner(program, resources, placement.step_tokens, config.logprobs_mode == "processed_logprobs")
    except (ValueError, ModelError) as error:
        raise ModelError(f"{config.model}: {error}") from None
    with progress("Loading weights", packer.arena.nbytes) as advance:
        spread_over_nodes(packer.unfilled, pool.threads)
        packer.fill(pool.threads, advance)
    report_experts(config, experts)
    return runner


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
