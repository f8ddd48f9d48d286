"""Requests that fork from one prefix, by the count of tokens and steps."""

import numpy as np
import pytest

from stoker.backends.runner import Chunk
from stoker.engine.cache.blocks import CacheBudget
from stoker.engine.media import PromptMedia
from stoker.engine.request import Failed, Group, Media, Probe
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach
from tests.engine.fake import add, finish, new_core
from tests.engine.test_scheduler import AMPLE, FULL, LAYOUTS, RECURRENT, tokens

DENSE, HYBRID = CacheLayout(32, (Reach(),), (10,)), CacheLayout(32, (Reach(),), (10,), state_bytes=25)
BUDGETS = {"ample": AMPLE, "small": CacheBudget(10**6, 20, 0), "no reuse": CacheBudget(10**6, 0)}


class Counting:
    """Computes nothing, so that prompts of a real length are quick."""

    vocab_size = 256

    def __init__(self):
        self.batches = []

    def copy_slot(self, *slots):
        pass

    discard_slot = copy_slot

    def step(self, batch):
        self.batches.append([len(chunk.tokens) for chunk in batch.chunks])
        batch.states = np.zeros((len(batch.probed), 1), np.float32)
        return []


def ask(core, state, count, length=25, name="q"):
    group, last = Group(name, count), Probe(positions=[len(state) + length - 1])
    return [add(core, f"{name}{i}", [*state, 10 + i, *tokens(length - 1)], last, group=group) for i in range(count)]


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("layout", [DENSE, HYBRID])
def test_eight_questions_cost_their_own_tokens_and_one_step(layout, budget):
    core = new_core(layout, BUDGETS[budget], 64, 512, Counting())
    answers = ask(core, tokens(600), 8)
    finish(core)
    assert core.runner.batches == [[512], [88], [25] * 8]
    assert [events[0].cached_tokens for events in answers] == [0] + [600] * 7


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("layout", [DENSE, HYBRID])
@pytest.mark.parametrize(("max_sequences", "steps"), [(64, 12), (1, 202)])
def test_two_hundred_questions_compute_the_state_once(layout, budget, max_sequences, steps):
    core = new_core(layout, BUDGETS[budget], max_sequences, 512, Counting())
    answers = ask(core, tokens(600), 200)
    while core.scheduler:
        core.step()
        assert len(core.scheduler.running) <= 2
    assert (sum(map(sum, core.runner.batches)), len(core.runner.batches)) == (600 + 200 * 25, steps)
    assert all(events[0].hidden is not None for events in answers)


@pytest.mark.parametrize("layout", [DENSE, HYBRID])
def test_a_state_outlasts_its_questions_in_the_cache(layout):
    core = new_core(layout, CacheBudget(10**6, 10**5, 2 * 25), 64, 512, Counting())
    ask(core, tokens(600), 50)
    finish(core)
    core.runner.batches.clear()
    ask(core, tokens(600), 8)
    finish(core)
    assert core.runner.batches == [[1 if layout is DENSE else 25] * 8]


@pytest.mark.parametrize("layout", [FULL, RECURRENT])
def test_the_least_cache_that_holds_one_question_still_computes_the_state_once(layout):
    core = new_core(layout, CacheBudget(layout.peak_bytes(30 + 6, 16), 0))
    ask(core, tokens(30), 5, length=6)
    finish(core)
    assert sum(map(sum, core.runner.batches)) == 30 + 5 * 6


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_group_goes_on_without_its_leader_and_leaks_nothing(kind):
    core = new_core(LAYOUTS[kind], CacheBudget(10**6, 0))
    leader, *others = ask(core, tokens(40), 3, length=2)
    core.step()
    core.abort("q0")
    finish(core)
    assert not leader
    assert [events[0].cached_tokens for events in others] == [0, 40]
    assert core.scheduler.cache.used_bytes == 0


def test_a_group_waits_until_it_is_whole_and_can_be_given_up():
    core = new_core(FULL, AMPLE)
    add(core, "first", tokens(9), group=Group("g", 2))
    assert not core.scheduler
    core.abort("first")
    assert not core.tasks
    assert not core._gathering


def test_other_requests_pass_questions_that_wait_for_their_state():
    core = new_core(FULL, AMPLE, max_sequences=4)
    answers, short = ask(core, tokens(200), 20, length=2), add(core, "short", [2] * 3, max_tokens=1)
    core.step()
    core.step()
    assert short[-1].finish_reason
    assert not any(answers)


def test_an_encoders_texts_are_packed_whole():
    core = new_core(FULL, CacheBudget(10**6, 0), runner=Counting())
    core.scheduler.causal = False
    for index, length in enumerate([5, 9, 1, 4, 16, 1, 1]):
        add(core, str(index), tokens(length), Probe(positions=[0]))
    finish(core)
    assert core.runner.batches == [[5, 9, 1], [4], [16], [1, 1]]


def test_an_encoders_text_that_finds_no_memory_fails(monkeypatch):
    def step(batch):
        raise MemoryError

    core = new_core(FULL, CacheBudget(10**6, 0))
    core.scheduler.causal = False
    monkeypatch.setattr(core.runner, "step", step)
    requests = [add(core, name, tokens(6), Probe(positions=[0])) for name in "ab"]
    finish(core)
    assert all(isinstance(events[0], Failed) for events in requests)


def test_rope_positions_follow_each_grid_and_go_on_into_the_reply():
    rows = np.zeros((6, 1), np.float32)
    media = PromptMedia([Media(1, rows, b"a", (2, 3)), Media(8, rows[:4], b"b", (2, 2))], [0] * 13)
    media.fill(chunk := Chunk([*media.tokens[2:], 5, 5], 2, []))
    assert chunk.tokens == [-1] * 5 + [0] + [-1] * 4 + [0, 5, 5]
    assert chunk.rope_positions.tolist() == [
        [1, 1, 1, 1, 1, 4, 5, 5, 5, 5, 7, 8, 9],
        [1, 1, 2, 2, 2, 4, 5, 5, 6, 6, 7, 8, 9],
        [2, 3, 1, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9],
    ]
