"""Running out of memory, and a device that slows instead. The devices are simulated."""

import logging
import random
from queue import SimpleQueue

import numpy as np
import pytest

import stoker
from stoker.backends.cpu.runner import NativeRunner
from stoker.engine import backoff
from stoker.engine.engine import Engine
from stoker.engine.request import Failed, Media, Request, SamplingParams
from stoker.engine.validation import Limits
from stoker.errors import EngineError
from tests.engine.fake import Letters, add, finish, new_core
from tests.engine.simulated import BUDGET, LAYOUT, Clock, Device, finished, size
from tests.models.families import SMALL
from tests.tiny import random_tokens, save_tiny

CHUNK = 2048


class Card(Device):
    """Its memory holds expert slots, activations and whatever else runs. Beyond that it pages, or it `fails`."""

    def __init__(self, fails=False, copies=0.0):
        super().__init__(Clock(), self._cost)
        self.fails, self.copies = fails, copies
        self.slots, self.other, self.busy, self.paged = 2000, 0, 1, 0

    def _cost(self, batch):
        over = self.slots + size(batch) + self.other > 4200
        if over and self.fails:
            raise MemoryError("out of memory\nand a page of advice")
        self.paged += over
        attention = sum(len(chunk.tokens) * (chunk.position + len(chunk.tokens)) for chunk in batch.chunks)
        fixed = 0.004 if size(batch) == len(batch.chunks) else 0.05 + self.copies
        keys = sum(chunk.position for chunk in batch.chunks)
        return (fixed + 4e-4 * size(batch) + 1e-7 * attention + 1e-6 * keys) * (7 if over else self.busy)

    def shed_memory(self):
        if self.slots <= 1000:
            return None
        self.slots -= 250
        return "gave back 250 expert slots"

    def restore_memory(self):
        self.slots += 250


@pytest.fixture(autouse=True)
def never_kept_waiting(monkeypatch, caplog):
    monkeypatch.setattr(backoff, "seconds_without_a_core", lambda: 0.0)
    caplog.set_level(logging.INFO, "stoker")


def core_on(card, watch_paging=True):
    return new_core(LAYOUT, BUDGET, 64, CHUNK, card, clock=card.clock, watch_paging=watch_paging)


def work(core, seconds, prompt=3 * CHUNK, reply=30):
    """Returns the prompts finished in a second."""
    clock, count = core.runner.clock, 0
    began = clock()
    while clock() < began + seconds:
        events = add(core, "request", [0] * prompt, max_tokens=reply)
        finish(core)
        assert finished(events)
        count += 1
    return count / (clock() - began)


def test_a_card_that_pages_is_relieved_and_later_used_in_full(caplog):
    speeds = {}
    for watch_paging in (False, True):
        core = core_on(card := Card(), watch_paging)
        healthy = work(core, 30)
        card.other = 1000
        speeds[watch_paging] = work(core, 1200) / healthy
    assert speeds[False] < 0.2 and speeds[True] > 0.75
    assert core.scheduler.chunk < CHUNK and card.slots < 2000
    card.other = 0
    work(core, 900)
    assert (core.scheduler.chunk, card.slots) == (CHUNK, 2000)
    warning, recovery = caplog.messages
    assert "cut the prefill chunk to 1024 tokens and gave back 250 expert slots" in warning
    assert "back to full steps" in recovery


def test_paging_during_decode_gives_back_slots():
    core = core_on(card := Card())
    work(core, 5, prompt=10, reply=300)
    card.other = 2600
    work(core, 14, prompt=10, reply=300)
    paged = card.paged
    work(core, 1, prompt=10, reply=100)
    assert card.slots == 1500 and card.paged == paged


def test_slowness_that_is_not_paging_is_accepted(caplog):
    core = core_on(card := Card())
    work(core, 30)
    card.busy = 12
    work(core, 900)
    assert (core.scheduler.chunk, card.slots) == (CHUNK, 2000)
    assert "does not help" in caplog.messages[-1]
    assert set(card.sizes[-100:]) == {CHUNK, 1}


def test_time_spent_waiting_for_a_core_is_not_paging(monkeypatch, caplog):
    core = core_on(card := Card())
    work(core, 30)
    card.busy, since = 10, card.clock()
    monkeypatch.setattr(backoff, "seconds_without_a_core", lambda: 0.9 * (card.clock() - since))
    work(core, 300)
    assert not caplog.messages


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2, 3))])
def test_ordinary_work_raises_no_alarm(seed, caplog):
    rng, core = random.Random(seed), core_on(card := Card(copies=seed % 2))
    for turn in range(2500):
        if not core.scheduler or rng.random() < 0.01:
            length = rng.choice([1, 30, 500, 3000, 9000] * 3 + [65_000])
            add(core, str(turn), [0] * length, max_tokens=rng.choice([1, 20, 400]), n=rng.choice([1, 1, 1, 24]))
        if turn % 100 == 0:
            card.busy = rng.uniform(1, 2)
        core.step()
    assert not caplog.messages


def test_running_out_of_memory_shrinks_the_chunk_until_memory_returns(caplog):
    core = core_on(card := Card(fails=True), watch_paging=False)
    card.other = 1900
    work(core, 600)
    assert core.scheduler.chunk == 256
    assert 3 < sum(tokens > 300 for tokens in card.sizes) < 12  # it tries again, ever more rarely
    assert len(caplog.messages) == 1
    card.other = 0
    work(core, 700)
    assert core.scheduler.chunk == CHUNK


def test_too_many_sequences_are_preempted_and_all_finish():
    core = core_on(card := Card(fails=True))
    requests = [add(core, str(index), [index], max_tokens=20) for index in range(16)]
    core.step()
    card.other = 2195
    finish(core)
    assert all(finished(events) and len(events) == 21 for events in requests)
    assert core.stats().preemptions >= 12


def test_slots_go_before_a_request_fails_and_the_next_starts_afresh():
    core = core_on(card := Card(fails=True))
    card.other = 2500
    work(core, 0.001, prompt=9)
    assert card.slots == 1500
    card.other = 4000
    events = add(core, "request", [0] * 9)
    finish(core)
    assert events == [Failed("there is not enough memory to compute one token. out of memory")]
    assert (core.scheduler.chunk, card.slots, core.stats().cache_used_bytes) == (CHUNK, 2000, 0)


def test_a_real_model_that_runs_out_of_memory_answers_as_before(tmp_path, monkeypatch, caplog):
    save_tiny(tmp_path, "qwen3_5_moe_text", **SMALL["qwen3_5_moe_text"])
    prompts, step = [random_tokens(100, seed) for seed in range(3)], NativeRunner.step

    def replies():
        with stoker.LLM(str(tmp_path), threads=1) as llm:
            return [each.choices for each in llm.generate(prompts, max_tokens=6, seed=0, logprobs=2)]

    def cramped(runner, batch):
        readings = step(runner, batch)  # which leaves the recurrent state changed
        if size(batch) > 40 or len(batch.chunks) > 2:
            raise MemoryError
        return readings

    expected = replies()
    monkeypatch.setattr(NativeRunner, "step", cramped)
    assert replies() == expected
    assert sum("A step ran out of memory" in line for line in caplog.messages) == 1


def test_a_fault_of_the_device_fails_every_request_at_once():
    events, gate = SimpleQueue(), SimpleQueue()

    def fault(batch):
        gate.get(timeout=60)
        raise EngineError("an illegal address")

    core = new_core(LAYOUT, BUDGET, 1, runner=Device(Clock(), fault))
    engine = Engine(core, Letters(), {}, Limits(100, 3, 0))
    for name in "abc":
        engine.submit(Request(name, [0], SamplingParams()), events.put)
    gate.put(None)
    assert [events.get(timeout=60) for _ in "abc"] == [Failed("the engine stopped: an illegal address")] * 3
    assert not engine.healthy


def test_an_image_that_cannot_be_cut_and_does_not_fit_fails():
    card = Card(fails=True)
    card.other, media = 3000, [Media(2, np.zeros((256, 1), np.float32), b"k", bidirectional=True)]
    events = add(core := core_on(card), "image", [1] * 300, media=media)
    finish(core)
    assert isinstance(events[-1], Failed) and "not enough memory" in events[-1].message
