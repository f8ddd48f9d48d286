"""What keeping experts on disk costs: speed, bytes read, and misses beside those of two other policies."""

import heapq
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stoker.backends.cpu.loading import load_native
from stoker.backends.experts.host import HostExperts
from stoker.backends.runner import Chunk
from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.llm.bundle import open_program
from stoker.planning.hardware import probe_host
from stoker.planning.plan import ModelOutline
from stoker.planning.planner import plan_model
from stoker.system.progress import Progress, no_progress
from stoker.system.resources import bytes_read_from_disk, usable_cores
from stoker.tools.corpus import read_chunks

Visit = Sequence[tuple[int, int]]
"""Each (layer, expert) that one layer needs in one step. All of them must be cached at once."""


@dataclass(frozen=True)
class ExpertFigures:
    """All but the prefill speed are of decoding. `disk_bytes` is the system's own count, if it keeps one."""

    slots: int
    experts: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    disk_bytes_per_token: float | None
    miss_rate: float
    lru_miss_rate: float
    optimal_miss_rate: float


def measure_experts(
    config: Config, text: Path, *, prompt: int, tokens: int, progress: Progress = no_progress
) -> ExpertFigures:
    """Prefills the text's first `prompt` tokens, then feeds it the next `tokens` one at a time."""
    checkpoint, program = open_program(config)
    experts = HostExperts(program.body, config.expert_memory, config.threads or usable_cores())
    if not experts.sizes.counts:
        raise ConfigError(f"{config.model} has no routed experts")
    if experts.disk is None:
        raise ConfigError(f"give an --expert-memory below the experts' size, {human(experts.sizes.total_bytes)}")
    ids = read_chunks(text, checkpoint.load_tokenizer(), prompt + tokens, 1)[0]
    outline = ModelOutline(replace(config, max_model_len=len(ids), backend="native"), program)
    plan = plan_model(outline, probe_host())
    runner = load_native(config, program, plan.placement, experts=experts)
    tables = [list(range(runner.layout.pages(len(ids))))] * len(runner.layout.reaches)
    fetches = experts.disk.log = []

    def timed(stage: str, positions: range, step: int) -> float:
        began = time.perf_counter()
        with progress(stage, len(positions)) as advance:
            for start in positions[::step]:
                chunk = Chunk(ids[start : min(start + step, positions.stop)], start, tables, state=0)
                next(runner.logits([chunk], [len(chunk.tokens) - 1]))
                advance(len(chunk.tokens))
        return len(positions) / (time.perf_counter() - began)

    prefill_speed = timed("Prefill", range(prompt), config.step_tokens)
    first, read_before = len(fetches), bytes_read_from_disk()
    decode_speed = timed("Decode", range(prompt, len(ids)), 1)
    read_after, slots = bytes_read_from_disk(), experts.disk.slots
    visits = [[(each.layer, expert) for expert in np.unique(each.chosen).tolist()] for each in fetches]

    def rate(misses: Iterable[int]) -> float:
        return sum(list(misses)[first:]) / sum(map(len, visits[first:]))

    return ExpertFigures(
        slots,
        sum(experts.sizes.counts),
        prefill_speed,
        decode_speed,
        None if read_before is None or read_after is None else (read_after - read_before) / tokens,
        rate(each.misses for each in fetches),
        rate(lru_misses(visits, slots)),
        rate(optimal_misses(visits, slots)),
    )


def lru_misses(visits: Sequence[Visit], slots: int) -> Iterator[int]:
    cached: OrderedDict[tuple[int, int], None] = OrderedDict()
    for visit in visits:
        yield sum(key not in cached for key in visit)
        for key in visit:
            cached[key] = None
            cached.move_to_end(key)
        while len(cached) > slots:
            cached.popitem(last=False)


def optimal_misses(visits: Sequence[Visit], slots: int) -> Iterator[int]:
    """Belady's rule, which knows the future: evict what is needed last."""
    upcoming: dict[tuple[int, int], int] = {}
    next_uses = []
    for index in reversed(range(len(visits))):
        next_uses.append({key: upcoming.get(key, len(visits)) for key in visits[index]})
        upcoming |= dict.fromkeys(visits[index], index)
    cached: dict[tuple[int, int], int] = {}
    for visit in reversed(next_uses):
        yield sum(cached.pop(key, None) is None for key in visit)
        for key in heapq.nlargest(len(cached) + len(visit) - slots, cached, key=cached.__getitem__):
            del cached[key]
        cached |= visit
