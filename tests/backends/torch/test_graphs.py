"""Padding, static buffers and replay, with a tape of dispatched operations in place of a CUDA graph."""

import numpy as np
import pytest

from stoker.backends import staged
from stoker.backends.runner import Batch, Readout, Sampling
from stoker.backends.torch import lowering
from stoker.backends.torch.kernels import Handler
from stoker.graph.limits import graph_rows, graph_shapes
from stoker.planning.plan import ExpertPlan
from tests.backends.torch.staging import NATIVE, TORCH, Traffic, mixed_traffic, open_native, open_staged, with_adapters
from tests.backends.torch.tape import Tape, use_tapes
from tests.backends.torch.test_runner import HYBRID, Negate, failing, with_negations

STEPS, DECODING_STEPS = 7, 4  # in `mixed_traffic`


@pytest.fixture
def replays(monkeypatch):
    """Graphs are captured when they are first needed, between steps that have filled the cache."""
    monkeypatch.setattr(staged, "make_ready", lambda *_: None)
    return use_tapes(monkeypatch)


def check(runner, expected):
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)


def test_sizes():
    assert graph_rows(1) == [1]
    assert graph_rows(20) == [1, 2, 4, 8, 16, 20]
    assert graph_rows(256) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert graph_shapes(1, 512, 4) == [(1, 1), (2, 2), (4, 4), (5, 5)]
    assert graph_shapes(2, 3, 4) == [(1, 1), (2, 1), (2, 2), (3, 3)]
    assert graph_shapes(2, 40, 0, prompts=True) == [(1, 1), (2, 1), (16, 16), (32, 32), (40, 40)]


def test_two_stages_warm_up(small, monkeypatch):
    use_tapes(monkeypatch)
    folder, expected = small("ministral")
    check(open_staged(folder, [(*TORCH, 1), (*TORCH, 1)]), expected)


def test_after_warm_up_a_short_step_is_one_replay(small, monkeypatch):
    replays, (folder, expected) = use_tapes(monkeypatch), small(HYBRID)
    runner = open_staged(folder, step_tokens=160)
    assert runner.stages[0].captures == 4 + 6
    replays.clear()
    check(runner, expected)
    assert (len(replays), runner.stages[0].captures) == (STEPS, 4 + 6)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_graphs_on_each_of_several_stages(small, replays, family):
    folder, expected = small(family)
    stages = [(*TORCH, 1), (*NATIVE, 2), (*TORCH, 1)] if family == "llama4_text" else [(*TORCH, 1), (*TORCH, 1)]
    check(open_staged(folder, stages, embed_on_host=True), expected)
    assert len(set(replays)) == 2 * 6


def test_guesses_are_checked_by_graphs(small, replays):
    folder, expected = small(HYBRID)
    runner = open_staged(folder, settings={"draft": "ngram", "draft_tokens": 4})
    check(runner, expected)
    assert runner.stages[0].graph_shape([Traffic(runner).chunk(0, 5)]) == (8, 5)
    assert len(replays) - len(set(replays)) == STEPS  # each is replayed once when it is captured


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_row_has_its_own_adapter(tmp_path, replays):
    adapt, adapters = with_adapters(tmp_path)[1], (1, -1, 0)
    expected = mixed_traffic(open_native(tmp_path, adapt), adapters)
    np.testing.assert_allclose(mixed_traffic(open_staged(tmp_path, change=adapt), adapters), expected, atol=1e-4)
    assert replays


def test_graphs_are_cut_around_what_needs_the_host(small, replays, monkeypatch):
    seen = []

    class OnHost(lowering.DeviceExperts):
        def __init__(self, *args):
            super().__init__(*args)
            self.capturable = False

        def __call__(self, x, chosen, shares):
            assert not Tape.recording
            seen.append(chosen.tolist())
            return super().__call__(x, chosen, shares)

    monkeypatch.setattr(lowering, "DeviceExperts", OnHost)
    folder, expected = small(HYBRID)
    check(open_staged(folder), expected)
    assert len(set(replays)) == 6 * 5
    assert min(map(min, seen[-1][:7])) >= 0 and seen[-1][7] == [-1] * 3  # padding is routed nowhere


@pytest.mark.parametrize("capturable", [False, True])
def test_handlers(small, replays, capturable):
    folder, expected = small("ministral")
    check(open_staged(folder, change=with_negations, handlers={Negate: Handler(lambda _, x: -x, capturable)}), expected)
    assert len(set(replays)) == 3 * (1 if capturable else 11)


@pytest.mark.parametrize("read", ["item", "tolist"])
def test_the_tape_catches_a_wait_for_the_device(small, replays, read):
    handlers = {Negate: Handler(lambda _, x: -x + 0 * getattr(x.sum(), read)(), capturable=True)}
    with pytest.raises(AssertionError, match="cannot be captured"):
        mixed_traffic(open_staged(small("ministral")[0], change=with_negations, handlers=handlers))


def test_a_failed_capture_is_reported_once_and_costs_only_speed(small, replays, monkeypatch, caplog):
    use_tapes(monkeypatch, failing(RuntimeError("operation not permitted when stream is capturing")))
    folder, expected = small("ministral")
    check(open_staged(folder), expected)
    assert caplog.text.count("could not be captured") == 1


def test_256_sequences(small, replays):
    def tokens(runner):
        run, chosen = Traffic(runner, pages=256), []
        for count in (256, 200, 256):
            chunks = [run.chunk(sequence, 1) for sequence in range(count)]
            readouts = [Readout(row, Sampling(0.8, 40, 0.9, 0, row / 256)) for row in range(count - 1, 0, -1)]
            chosen += runner.step(Batch(chunks, readouts))
        return chosen

    folder = small("ministral")[0]
    assert tokens(open_staged(folder, sequences=256)) == tokens(open_native(folder))
    assert len(set(replays)) == 1


@pytest.mark.parametrize("strategy", ["resident", "offload"])
def test_experts_do_not_cut_the_graph(small, replays, strategy):
    """So the tape, which refuses whatever waits for the device, has seen the whole body."""
    folder, expected = small(HYBRID)
    check(
        open_staged(folder, experts=ExpertPlan(strategy, device_bytes={"cpu": 5 << 20}, pinned_bytes=1 << 30)), expected
    )
    assert len(replays) - len(set(replays)) == (STEPS if strategy == "resident" else DECODING_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["offload", "hybrid", "cpu"])
def test_expert_tiers_through_a_shed_and_a_restore(small, replays, strategy):
    folder, expected = small(HYBRID)
    runner = open_staged(folder, experts=ExpertPlan(strategy, device_bytes={"cpu": 5 << 20}, pinned_bytes=1 << 30))
    check(runner, expected)
    assert strategy == "cpu" or "expert slots" in runner.shed_memory()
    check(runner, expected)
    runner.restore_memory()
    check(runner, expected)


@pytest.mark.parametrize("stages", [None, [(*NATIVE, 1), (*TORCH, 1)], [(*TORCH, 1), (*NATIVE, 1)]])
def test_probed_rows_come_back_beside_readouts(small, replays, stages):
    def states(runner):
        traffic, found = Traffic(runner), []
        for counts, read, probed in (({0: 9, 1: 4}, [8], [12, 2, 8]), ({0: 1, 1: 1}, [0], [1]), ({1: 1}, [], [0])):
            batch = Batch([traffic.chunk(*each) for each in counts.items()], [Readout(row, 5) for row in read], probed)
            assert len(runner.step(batch)) == len(read)
            found.append(batch.states)
        return np.concatenate(found)

    folder, _ = small("gpt_oss")
    np.testing.assert_allclose(states(open_staged(folder, stages)), states(open_native(folder)), atol=1e-4)
    assert replays
