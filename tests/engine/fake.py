"""A model whose next token is a hash of all that it reads back from the cache, so that any wrong page shows."""

import pickle
from functools import partial
from types import MappingProxyType

import numpy as np
from msgspec.structs import replace

from stoker.backends.runner import Reading
from stoker.engine.cache.blocks import Cache
from stoker.engine.cache.disk import DiskCache
from stoker.engine.core import Core
from stoker.engine.overlap import OverlappedCore
from stoker.engine.request import Request, SamplingParams
from stoker.engine.scheduler import Scheduler
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.task import Task

VOCAB = 3


class Letters:
    stop_ids, suppressed_ids, special_ids = frozenset(), frozenset(), MappingProxyType({})

    def stream(self, prompt, skip_special_tokens, shown):
        return self

    def push(self, token):
        return "abc"[token % VOCAB]

    def flush(self):
        return ""


def _reading(prefix, readout):
    choice, penalties = readout.choice, readout.penalties
    counted = (*penalties.history.reply, *penalties.guesses) if penalties else ()
    token = choice if isinstance(choice, int) else hash((prefix, choice.uniform, *counted)) % VOCAB
    return Reading(token, float(hash(prefix) % 1000))


class FakeRunner:
    """A cached entry is the whole prefix that produced it."""

    vocab_size = VOCAB

    def __init__(self, layout, budget):
        self.layout = layout
        self.pools = [{} for _ in layout.slot_bytes]
        self.capacities = budget.slots or [budget.total // size for size in layout.slot_bytes]
        self.batches = []

    def copy_slot(self, pool, source, target):
        self._entry(pool, target)
        self.pools[pool][target] = dict(self.pools[pool][source])

    def discard_slot(self, pool, slot):
        self.pools[pool].pop(slot, None)

    def read_slot(self, pool, slot):
        return np.frombuffer(pickle.dumps(self.pools[pool][slot]).ljust(self.layout.slot_bytes[pool]), np.uint8)

    def write_slot(self, pool, slot, data):
        self._entry(pool, slot)
        self.pools[pool][slot] = pickle.loads(data)

    def step(self, batch):
        return self.start(batch.chunks, batch.rows)(batch)()

    def start(self, chunks, rows):
        self.batches.append([len(chunk.tokens) for chunk in chunks])
        fed = [replace(each, tokens=[self._readings[each.drawn].token]) if each.drawn >= 0 else each for each in chunks]
        prefixes = [self._run(chunk, offset) for chunk in fed for offset in range(len(chunk.tokens))]
        return partial(self._read, {row: prefixes[row] for row in rows})

    def _read(self, prefixes, batch):
        batch.states = np.array([[hash(prefixes[row]) % 1000] for row in batch.probed], np.float32)
        self._readings = readings = [_reading(prefixes[readout.row], readout) for readout in batch.readouts]
        return lambda: readings

    def _entry(self, pool, slot):
        assert 0 <= slot < self.capacities[pool]
        return self.pools[pool].setdefault(slot, {})

    def _run(self, chunk, offset):
        position, size = chunk.position + offset, self.layout.page_tokens

        def page(group, at):
            return self._entry(group, chunk.tables[group][at // size])

        token = chunk.tokens[offset]
        if token < 0:
            token = float(chunk.embeddings[chunk.tokens[:offset].count(-1), 0])
        if chunk.rope_positions is not None and set(turns := chunk.rope_positions[:, offset].tolist()) != {position}:
            token = token, *turns
        if not chunk.causal:  # it sees as far as its chunk goes
            assert all(each < 0 for each in chunk.tokens)
            token = token, chunk.position + len(chunk.tokens)
        before = page(0, position - 1)[(position - 1) % size] if position else (chunk.adapter,)
        prefix = (*before, token)
        for group, reach in enumerate(self.layout.reaches):
            page(group, position)[position % size] = prefix
            for at in range(reach.first_key(position), position):
                assert page(group, at)[at % size] == prefix[: at + 2]
        if self.layout.state_bytes:
            assert position == 0 or self._entry(-1, chunk.state)["state"] == before
            for slot in (chunk.state, *(slot for at, slot in chunk.snapshots if at == position + 1)):
                self._entry(-1, slot)["state"] = prefix
        return prefix


class FlakyRunner(FakeRunner):
    """A share of its steps of several tokens run out of memory part of the way through, and of its draws are wrong."""

    def __init__(self, layout, budget, rng, failing=0.0, wrong=0.0):
        super().__init__(layout, budget)
        self.rng, self.failing, self.wrong = rng, failing, wrong

    def start(self, chunks, rows):
        read = super().start(chunks, rows)
        if sum(self.batches[-1]) > 1 and self.rng.random() < self.failing:
            if self.rng.random() < 0.3:
                return _run_out_of_memory  # in the head
            for chunk in chunks if self.layout.state_bytes else ():
                for slot in (chunk.state, *(slot for _, slot in chunk.snapshots)):
                    self._entry(-1, slot)["state"] = "half updated"
            raise MemoryError
        return read

    def step(self, batch):
        readings = super().step(batch)
        return [Reading(self.rng.randrange(VOCAB)) if self.rng.random() < self.wrong else each for each in readings]


def _run_out_of_memory(batch):
    raise MemoryError


class Eager(Speculator):
    """Guesses whether or not it pays, so that no test depends on a clock."""

    def __init__(self, drafters, most, rng):
        super().__init__(drafters, most)
        self.rng = rng

    def draft(self, choices, room, timed):
        plans = {drafter: {} for drafter in self._drafters}
        for drafter, counts in plans.items():
            left = room
            for choice in choices:
                most = min(self._most, choice.task.max_tokens - choice.generated - 1)
                if count := min(left, len(drafter.chances(choice, most)), self.rng.randint(0, 2 * self._most)):
                    counts[choice] = count
                    left -= count
        drafter = self.rng.choice(self._drafters)
        return drafter.draft(plans[drafter]) if self.rng.random() < 0.9 else {}

    def record(self, choices, guesses, seconds):
        pass


def new_core(layout, budget, max_sequences=8, max_tokens=16, runner=None, overlap=False, store=None, **options):
    runner = runner or FakeRunner(layout, budget)
    disk = store and DiskCache(layout, runner, store)
    scheduler = Scheduler(Cache(layout, runner, budget, disk), max_sequences, max_tokens)
    return (OverlappedCore if overlap else Core)(runner, scheduler, **options)


def add(core, name, prompt, probe=None, media=(), group=None, adapter=-1, salt=b"", prompt_index=0, **params):
    """Returns the list that the request's events go to."""
    events = []
    sampling = SamplingParams(**{"seed": 1, "max_tokens": 0 if probe else 4} | params)
    request = Request(
        name, prompt, sampling, adapter, probe=probe, media=media, group=group, salt=salt, prompt_index=prompt_index
    )
    core.add(Task(request, events.append, {}, Letters(), 1_000_000))
    return events


def finish(core):
    for _ in range(20_000):
        if not core.busy:
            return
        core.step()
    raise AssertionError("the scheduler makes no progress")


def replies(events):
    """Each choice's steps, whatever their interleaving."""
    assert events[-1].finish_reason
    hidden = None if events[0].hidden is None else events[0].hidden.tolist()
    return (events[0].logprobs, hidden), sorted(events[1:], key=lambda event: event.choice_index)
