"""Placements made by hand, runners built from them, and batches to run."""

from collections import Counter, defaultdict
from itertools import accumulate, pairwise

import numpy as np

from stoker.backends.runner import NO_PAGE, Chunk
from stoker.backends.runners import load_runner
from stoker.backends.staged import load_staged
from stoker.checkpoint.open import open_adapter
from stoker.config import Config
from stoker.graph.adapters import adapt_program
from stoker.llm.bundle import open_program
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Placement, Stage
from tests.lora import save_adapter
from tests.tiny import random_tokens, save_tiny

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


def open_on(device, folder, **options):
    """With every layer on that device."""
    layers = open_program(Config(model=str(folder)))[1].layers()
    return open_staged(folder, [(device, "torch", len(layers))], **options)


def open_native(folder, change=lambda program: program, **settings):
    config = Config(
        model=str(folder), **{"kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "threads": 1} | settings
    )
    return load_runner(config, change(open_program(config)[1]))[0]


def with_adapters(folder):
    """Writes a model and two unlike adapters. Returns PEFT's view of each, and the pass that adds them."""
    base, options = save_tiny(folder), {"a": {}, "b": {"r": 7, "target_modules": ["lm_head", "q_proj", "down_proj"]}}
    oracles = {name: save_adapter(folder / name, base, len(own), **own) for name, own in options.items()}
    adapters = [open_adapter(str(folder / name)) for name in options]
    return oracles, lambda program: adapt_program(program, adapters)


class Traffic:
    """Sequences on scattered pages. Each call runs some more tokens of some of them, and gives every row's logits."""

    def __init__(self, runner, adapters=(-1,), pages=160):
        self._runner, self._adapters = runner, adapters
        self._free = np.random.default_rng(0).permutation(pages).tolist()
        self._tables, self._lengths = defaultdict(list), Counter()

    def __call__(self, counts, snapshots=()):
        chunks = [self.chunk(sequence, count, dict(snapshots).get(sequence, ())) for sequence, count in counts.items()]
        return np.concatenate([block.copy() for block in self._runner.logits(chunks, range(sum(counts.values())))])

    def chunk(self, sequence, count, snapshots=()):
        layout, start, table = self._runner.layout, self._lengths[sequence], self._tables[sequence]
        self._lengths[sequence] += count
        while len(table) < layout.pages(start + count):
            table.append(self._free.pop())
        left = [reach.first_key(start) // layout.page_tokens for reach in layout.reaches]
        tables = [[NO_PAGE] * gone + table[gone:] for gone in left]
        tokens, adapter = (
            random_tokens(count, 10_000 * sequence + start),
            self._adapters[sequence % len(self._adapters)],
        )
        return Chunk(tokens, start, tables, sequence, snapshots, adapter)

    def branch(self, parent, length, child):
        """`child` goes on from `length` tokens of `parent`. Its state is a snapshot that was taken there."""
        self._lengths[child] = length
        for page in self._tables[parent][: self._runner.layout.pages(length)]:
            self._tables[child].append(self._free.pop())
            for group in range(len(self._runner.layout.reaches)):
                self._runner.copy_slot(group, page, self._tables[child][-1])


def mixed_traffic(runner, adapters=(-1,)):
    """Prompts beside decoding, snapshots in mid-chunk and after one token, and sequences that resume from them."""
    run = Traffic(runner, adapters)
    blocks = [run({0: 70, 1: 1, 2: 33}), run({2: 1, 3: 150, 1: 2, 0: 1}, {3: [(1, 6), (101, 7)], 0: [(71, 8)]})]
    blocks += [run({0: 1, 1: 1, 2: 1, 3: 1, 4: 1}, {1: [(4, 9)]}), run({3: 1})]
    for parent, length, child in ((3, 1, 6), (3, 101, 7), (0, 71, 8), (1, 4, 9)):
        run.branch(parent, length, child)
    blocks += [run({6: 1, 7: 1, 9: 1}), run({8: 5, 7: 3}), run(dict.fromkeys([0, 1, 2, 3, 4, 6, 7], 1))]
    return np.concatenate(blocks)
