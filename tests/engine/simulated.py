"""A device that computes nothing, and moves a virtual clock on by what each step would cost."""

import random

from stoker.backends.runner import Reading
from stoker.engine.cache.blocks import CacheBudget
from stoker.engine.request import Failed
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach

LAYOUT = CacheLayout(32, (Reach(),), (1,))
BUDGET = CacheBudget(10**6, 0)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Device:
    """`cost` gives a batch's seconds, and `text` the token at each position."""

    layout, vocab_size = LAYOUT, 50_000

    def __init__(self, clock, cost, text=lambda position: 0):
        self.clock, self.cost, self.text, self.rng = clock, cost, text, random.Random(0)
        self.sizes = []

    def copy_slot(self, pool, source, target):
        pass

    def discard_slot(self, pool, slot):
        pass

    def step(self, batch):
        self.sizes.append(size(batch))
        interrupted = 6 if self.rng.random() < 0.005 else 1
        self.clock.now += self.cost(batch) * self.rng.uniform(0.9, 1.1) * interrupted
        positions = [chunk.position + offset for chunk in batch.chunks for offset in range(len(chunk.tokens))]
        return [Reading(self.text(positions[readout.row] + 1)) for readout in batch.readouts]


def size(batch):
    return sum(len(chunk.tokens) for chunk in batch.chunks)


def finished(events):
    return not isinstance(events[-1], Failed) and events[-1].finish_reason == "length"
