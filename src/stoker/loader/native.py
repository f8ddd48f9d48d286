"""Building a runner on the native back end."""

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
from stoker.placement.experts import ResidentExperts
from stoker.placement.host import available_memory, usable_cores
from stoker.placement.memory_plan import MemoryPlan, plan_memory


def load_runner(
    config: Config, program: Program, *, progress: bool = False, isa: str | None = None
) -> tuple[NativeRunner, MemoryPlan]:
    cache, tokens = CacheMap(program, config.kv_cache_dtype == "f32"), config.step_tokens
    model_bytes = sum(program.weight_bytes().values()) + activation_bytes(program, tokens)
    plan = plan_memory(config, cache.layout, program.context, model_bytes, available_memory())
    pool, packer = shared_pool(config.threads or usable_cores()), Packer()
    isa = isa or _native.instruction_sets()[0]
    resources = Resources(pool, isa, packer, cache, cache.allocate(plan.cache_bytes), ResidentExperts)
    try:
        runner = NativeRunner(program, resources, tokens, config.logprobs_mode == "processed_logprobs")
    except (ValueError, ModelError) as error:
        raise ModelError(f"{config.model}: {error}") from None
    with progress_bar(packer.arena.nbytes, progress) as advance:
        packer.fill(pool.threads, advance)
    first = Chunk([0], 0, [[0]] * len(cache.layout.reaches), state=0)
    if runner.step(Batch([first], [Readout(0, 0, top=0)]))[0].token < 0:
        raise ModelError(f"{config.model}: the model's output is not finite, so its weights are probably corrupt")
    return runner, plan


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
