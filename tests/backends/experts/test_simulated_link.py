"""Every time here is simulated."""

from functools import cache

import numpy as np
import pytest

from stoker.backends.experts.device import TransferBuffers
from stoker.backends.experts.split import Cost, DecodeSplit
from stoker.backends.experts.tiers import StrategyTuner
from tests.backends.experts.rig import SimulatedLink, Simulation, routes

CPU = 100e-6
TRACE = routes(300, 4, 32, 8)
SETTLED = 100
SLOWNESSES = (10, 3, 1, 0.2)  # a copy's time over the CPU's
SHARES = (0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1)


@cache
def with_fixed_share(share):
    """Seconds, [step, slowness]. It starts with a warm cache, which a small share would never get by itself."""
    simulation, misses = Simulation(SimulatedLink(np.array(SLOWNESSES) * CPU, CPU), "hybrid"), np.arange(33)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DecodeSplit, "margin", np.inf)
        patch.setattr(TransferBuffers, "note", lambda *_: None)
        for fixed, steps in ((1, TRACE[SETTLED - 40 : SETTLED]), (share, TRACE[SETTLED:])):
            quotas = np.round(fixed * misses).astype(np.int32)
            patch.setattr(DecodeSplit, "revise", lambda self, quotas=quotas: setattr(self, "quotas", quotas))
            seconds = simulation.decode(steps)
    return seconds


def best_fixed(slowness):
    """Each step's seconds, with the best share of misses to copy."""
    return min((with_fixed_share(share)[:, SLOWNESSES.index(slowness)] for share in SHARES), key=np.mean)


@pytest.mark.slow
@pytest.mark.parametrize("slowness", SLOWNESSES)
def test_the_split_is_within_a_tenth_of_the_best_fixed_one(slowness):
    for strategy, adaptive in (("hybrid", False), ("offload", True)):
        seconds = Simulation(SimulatedLink(slowness * CPU, CPU), strategy, adaptive=adaptive).decode(TRACE)
        ratio = seconds[SETTLED:].mean() / best_fixed(slowness).mean()
        print(f"\nsimulated, a copy {slowness}× the CPU's time, {'auto' if adaptive else strategy}: {ratio:.3f}")
        assert ratio < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0.2, 10), (10, 0.2)])
def test_the_split_follows_a_link_that_changes(before, after):
    simulation = Simulation(SimulatedLink(before * CPU, CPU), "hybrid")
    simulation.decode(TRACE[:SETTLED])
    simulation.link.copy_time = after * CPU
    ratio = simulation.decode(TRACE[SETTLED:])[100:].mean() / best_fixed(after)[100:].mean()
    print(f"\nsimulated, from 100 steps after a change from {before}× to {after}×: {ratio:.3f}")
    assert ratio < 1.1


@pytest.mark.parametrize(("first", "wake", "copy", "best"), [("hybrid", 0, 0.1, None), ("offload", 30e-6, 5, "hybrid")])
def test_auto_finds_the_quicker_strategy(first, wake, copy, best):
    link = SimulatedLink(copy * CPU, CPU, wake=wake)
    if best is None:  # waking the host is dear, which no measurement of the split can see
        wait, best = link.host_waits, "offload"
        link.host_waits = lambda mark: (wait(mark), setattr(link, "host", link.host + 500e-6))
    simulation = Simulation(link, first, adaptive=True)
    simulation.decode(TRACE[:80])
    waits = link.waits
    simulation.decode(TRACE[80:100])
    assert (link.waits == waits) == (best == "offload")


def test_noise_does_not_flip_the_strategy_and_a_change_does():
    rng, choice, history = np.random.default_rng(0), StrategyTuner("offload", "hybrid"), []
    for times in [{"offload": 1, "hybrid": 1.02}] * 20_000 + [{"offload": 2, "hybrid": 1.02}] * 100:
        history.append(choice.current)
        choice.record(times[choice.current] * rng.lognormal(0, 0.05))
    assert history[:20_000].count("hybrid") < 200
    assert choice.preferred == "hybrid"


def test_trials_of_a_hopeless_rival_cost_little():
    choice, spent = StrategyTuner("hybrid", "offload"), 0
    for _ in range(20_000):
        spent += (seconds := 1 if choice.current == "hybrid" else 20)
        choice.record(seconds)
    assert spent < 1.04 * 20_000


def test_a_cost_is_fitted_and_shrugs_off_a_pause():
    cost = Cost(1.0)
    for index in range(300):
        cost.record(experts := index % 5 + 1, 1, 1000 if index == 290 else 2 * experts + 3)
    assert cost(np.arange(6)) == pytest.approx([0, 5, 7, 9, 11, 13], rel=0.05)


def test_prefill_overlaps_copies_with_compute():
    link = SimulatedLink(CPU, CPU, compute=CPU, noise=0)
    seconds = Simulation(link, "offload").step(TRACE, decoding=False)
    assert link.copied > 100
    assert seconds < 0.7 * link.copied * (link.copy_time + link.compute_time)


def test_a_short_prompt_goes_to_the_cpu_and_a_long_one_to_the_device():
    link = SimulatedLink(5 * CPU, CPU)
    simulation, shares = Simulation(link, "hybrid"), {}
    for rows in (4, 400) * 8:
        link.copied = link.computed = 0
        simulation.step(TRACE[:rows], decoding=False)
        shares[rows] = link.computed / (link.computed + link.copied)
    assert shares[4] > 0.7 > 0.5 > shares[400]
