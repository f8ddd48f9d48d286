import numpy as np
import pytest
import torch

from stoker.backends.experts.cache import Loan
from stoker.backends.experts.link import DeviceLink
from stoker.errors import ConfigError
from stoker.planning.experts import ExpertSizes
from tests.backends.experts.rig import WIDTH, SimulatedLink, Simulation, open_tiers, random_layers, routes

OPS = random_layers(3, 12, 4, inners=(32, 72))
SIZES = ExpertSizes.of(OPS)
TRACE = routes(200, 3, 12, 4)


def expected(op, x, chosen, shares):
    out = torch.zeros_like(x)
    for row, rank in zip(*np.nonzero(chosen.numpy() >= 0), strict=True):
        gate, up, down = (torch.tensor(p.weight.floats()) for p in op.projections[3 * chosen[row, rank] :][:3])
        out[row] += shares[row, rank] * down @ (torch.nn.functional.silu(gate @ x[row]) * (up @ x[row]))
    return out


def check_steps(tiers, layers, sizes=((20, False), (1, True), (1, True), (5, True), (2, False), (1, True))):
    first = 0
    for rows, decoding in sizes:
        tiers.begin_step(rows + 1, decoding)
        for index, (op, layer) in enumerate(zip(OPS, layers, strict=True)):
            chosen = torch.tensor([*TRACE[first : first + rows, index].tolist(), [-1] * 4], dtype=torch.int32)
            x, shares = torch.randn(rows + 1, WIDTH), torch.rand(rows + 1, 4)
            torch.testing.assert_close(layer(x, chosen, shares), expected(op, x, chosen, shares), atol=1e-5, rtol=1e-5)
        tiers.end_step()
        first += rows


@pytest.mark.parametrize("strategy", ["offload", "hybrid", "cpu"])
@pytest.mark.parametrize("host", [{}, {"pinned_bytes": 0}, {"host_bytes": SIZES.least_host_bytes}], ids=str)
def test_each_strategy_computes_the_experts(strategy, host):
    check_steps(*open_tiers(OPS, strategy, 12, **host))


@pytest.mark.parametrize("wait", ["device_waits", "host_waits"])
def test_the_stand_in_shows_a_missing_wait(wait):
    link = DeviceLink("cpu")
    setattr(link, wait, lambda mark: None)
    with pytest.raises(AssertionError):
        check_steps(*open_tiers(OPS, "offload", 12, link))


def test_only_offloaded_decoding_of_pinned_layers_can_be_captured(caplog):
    tiers, layers = open_tiers(OPS, "offload", 12, pinned_bytes=SIZES.total_bytes - 1)
    assert "1 of 3 layers' experts are not pinned" in caplog.text
    for decoding, flags in ((True, [True, True, False]), (False, [False] * 3)):
        tiers.begin_step(1, decoding)
        assert [layer.capturable for layer in layers] == flags


def test_offloaded_decoding_never_waits_for_the_device():
    simulation = Simulation(SimulatedLink(1e-4, 1e-4), "offload")
    simulation.decode(routes(10, 4, 32, 8))
    assert simulation.link.copied > 0 == simulation.link.waits


def test_a_refusal_to_pin_is_survived_and_leaves_a_margin(caplog):
    link, pinned = DeviceLink("cpu"), []
    link.pin = lambda memory: memory.any(1).all() and len(pinned) < 2 and not pinned.append(memory)
    link.unpin = lambda memory: pinned.pop()
    tiers, layers = open_tiers(OPS, "hybrid", 12, link)
    assert len(pinned) == len(caplog.records) == 1
    assert "2 of 3 layers' experts are not pinned" in caplog.text and "refused" in caplog.text
    check_steps(tiers, layers)


def test_prefill_moves_only_routed_misses_and_leaves_the_cache_alone():
    simulation, trace = Simulation(SimulatedLink(1e-4, 1e-4), "offload"), routes(25, 4, 32, 8)
    simulation.decode(trace[:20])
    state, copied = simulation.tiers.devices["cpu"].cache.state, simulation.link.copied
    before = state.slots.clone()
    simulation.step(trace[20:], decoding=False)
    routed = {(layer, expert) for layer in range(4) for expert in trace[20:, layer].ravel().tolist()}
    assert simulation.link.copied - copied == sum(before[each] < 0 for each in routed) < len(routed)
    assert torch.equal(state.slots, before)


def test_a_long_prompt_sends_busy_experts_before_their_router_has_run():
    tiers, layers = open_tiers(OPS, "offload", 12)
    check_steps(tiers, layers, [(70, False)])
    second, early = tiers.devices["cpu"].layers[1], []

    def spy(*inputs):
        early.extend(tiers.devices["cpu"]._prefill._ahead[second])
        return layers[1](*inputs)

    check_steps(tiers, [layers[0], spy, layers[2]], [(130, False)])
    assert len(early) == 2


def test_slots_are_shed_and_regained():
    tiers, layers = open_tiers(OPS, "offload", 24)
    cache, sizes = tiers.devices["cpu"].cache, []
    for change in [tiers.shed_memory] * 3 + [tiers.regain_memory] * 3:
        check_steps(tiers, layers, [(6, True), (3, False)])
        held, generation = cache.blobs.nbytes, tiers.generation
        assert change() == abs(cache.blobs.nbytes - held)
        assert (tiers.generation != generation) == (cache.blobs.nbytes != held)
        sizes.append(cache.slots)
    assert sizes == [18, 12, 12, 18, 24, 24]


def test_memory_that_cannot_be_regained_is_done_without(monkeypatch):
    tiers, layers = open_tiers(OPS, "offload", 24)
    tiers.shed_memory()
    zeros, generation = torch.zeros, tiers.generation

    def scarce(shape, **options):
        if shape[0] > 24 * SIZES.slot_bytes:
            raise torch.OutOfMemoryError
        return zeros(shape, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", scarce)
        assert tiers.regain_memory() == 0
    assert tiers.generation != generation
    check_steps(tiers, layers)


LENT = {"lent_bytes": {"cpu": 8 * SIZES.slot_bytes}}


@pytest.mark.parametrize("strategy", ["offload", "hybrid"])
def test_the_prefill_reserve_holds_experts_only_while_decoding(strategy):
    """The stand-in spoils the lent memory in each prefill, so a slot that outlived one would give a wrong result."""
    tiers, layers = open_tiers(OPS, strategy, 12, **LENT)
    cache, cached = tiers.devices["cpu"].cache, []
    for steps in ([(9, True)] * 6, [(4, False)], [(9, True)] * 6):
        check_steps(tiers, layers, steps)
        cached.append(int((cache.state.slots >= 0).sum()))
    assert cached == [12 + 2 * SIZES.wave_slots + 8, 12, 12 + 2 * SIZES.wave_slots + 8]
    assert tiers.generation == 0


def test_a_reserve_that_is_not_free_again_is_done_without(monkeypatch, caplog):
    tiers, layers = open_tiers(OPS, "offload", 12, **LENT)
    check_steps(tiers, layers, [(9, True), (4, False)])
    monkeypatch.setattr(Loan, "take", lambda _: False)
    check_steps(tiers, layers)
    assert (tiers.devices["cpu"].cache.state.slots.max(), tiers.generation) == (11, 1)
    assert caplog.text.count("cannot be lent") == 1


def test_a_failed_copy_leaves_no_false_hit():
    link = DeviceLink("cpu")
    tiers, layers = open_tiers(OPS, "offload", 36, link)
    gather, link.gather = link.gather, None
    with pytest.raises(TypeError):
        check_steps(tiers, layers, [(3, True)])
    link.gather = gather
    check_steps(tiers, layers, [(3, True)])


def test_too_few_slots_are_refused():
    with pytest.raises(ConfigError, match="the strategy hybrid needs"):
        open_tiers(OPS, "hybrid", 11)
