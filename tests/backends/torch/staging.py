"""Placements made by hand, and a model served from one."""

from itertools import accumulate, pairwise

from stoker.config import Config
from stoker.loader import open_program
from stoker.loader.staged import load_staged
from stoker.placement.memory_plan import MemoryPlan
from stoker.placement.plan import Placement, Stage

NATIVE, TORCH = ("cpu", "native"), ("cpu", "torch")


def placed(program, stages=None, *, context=2048, pool_slots=None, step_tokens=512, sequences=8, **fields):
    """`stages` are (device, back end, layer count)."""
    stages = stages or [(*TORCH, len(program.layers()))]
    runs = pairwise(accumulate((count for *_, count in stages), initial=0))
    own = tuple(Stage(device, backend, range(*run)) for (device, backend, _), run in zip(stages, runs, strict=True))
    memory = MemoryPlan(context, 64 << 20, 16 << 20, 8 << 20, pool_slots)
    return Placement(own, memory, step_tokens, sequences=sequences, **fields)


def open_staged(folder, stages=None, *, settings=(), handlers=None, change=lambda program: program, **fields):
    config = Config(model=str(folder), **{"kv_cache_dtype": "f32", "threads": 1} | dict(settings))
    program = change(open_program(config)[1])
    return load_staged(config, program, placed(program, stages, **fields), handlers=handlers)
