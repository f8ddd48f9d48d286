"""A model's first start on a card finds a wrong kernel or graph, runs the reference instead, and remembers."""

import logging
from unittest import mock

import numpy as np
import pytest

from stoker.backends import staged
from stoker.backends.experts import tiers
from stoker.backends.runner import Batch, Readout, Sampling
from stoker.backends.torch import first_start
from stoker.backends.torch.kernels import Handler
from stoker.errors import ConfigError
from stoker.planning.plan import ExpertPlan
from tests.backends.torch.staging import Traffic, mixed_traffic, open_native, open_on
from tests.backends.torch.test_runner import HYBRID, Negate, with_negations


def forgetful(kernel, *arguments):
    """Right results, but the state is not saved."""
    return kernel(*arguments[:-1], arguments[-1][:16].clone())


def refusing(*_):
    raise RuntimeError("out of resource: shared memory")


FAULTS = {
    "rope": lambda kernel, x, angles, *rest: kernel(x, angles.flip(1), *rest),
    "linear": lambda kernel, x, *rest: kernel(x, *rest) * (1.02 if len(x) == 1 else 1),
    "attention": lambda kernel, batch, q, k, v, pages, scale, *rest: kernel(batch, q, k, v, pages, 1.1 * scale, *rest),
    "delta_rule": forgetful,
    "experts": refusing,
    "draw": lambda kernel, logits, draws: kernel(logits * 0.3, draws),
}


def plant(monkeypatch, name):
    kernels_for = staged.kernels_for

    def spoilt(device, dtype):
        kernels = kernels_for(device, dtype)
        right = getattr(kernels, name)
        setattr(kernels, name, lambda *arguments: FAULTS[name](right, *arguments))
        return kernels

    monkeypatch.setattr(staged, "kernels_for", spoilt)


def start(card, small, **options):
    folder, expected = small(HYBRID)
    runner = open_on(card, folder, step_tokens=160, **options)
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)
    return runner


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def drawn(runner):
    readouts = [Readout(4, Sampling(1, 0, 1, 0, (index + 0.5) / 8)) for index in range(8)]
    return runner.step(Batch([Traffic(runner).chunk(0, 5)], readouts))


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_gives_way_to_its_reference_with_one_line(card, small, monkeypatch, caplog, name):
    plant(monkeypatch, name)
    assert drawn(start(card, small)) == drawn(open_native(small(HYBRID)[0]))
    [line] = warnings(caplog)
    assert f"On {card}, {name} differed from the reference" in line


def test_a_wrong_graph_gives_way_to_single_launches(card, small, monkeypatch, caplog):
    recorders_for = staged.recorders_for

    def never_replaying(*arguments):
        record = recorders_for(*arguments)()
        return lambda: lambda work: record(work) and (lambda: None)

    monkeypatch.setattr(staged, "recorders_for", never_replaying)
    assert not start(card, small).stages[0].graph_shapes
    [line] = warnings(caplog)
    assert "CUDA graphs differed" in line


def test_a_wrong_lookup_of_experts_gives_way_too(card, small, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "check_cache_kernels", lambda _: "a slot does not hold its expert")
    runner = start(card, small, experts=ExpertPlan("offload", device_bytes={card: 1 << 20}, pinned_bytes=1 << 30))
    assert not runner.tiers.devices[card].link.gathers
    [line] = warnings(caplog)
    assert "the expert cache's lookup differed" in line


@pytest.mark.slow
def test_a_verdict_is_remembered_for_one_card_and_one_set_of_shapes(card, small, monkeypatch, caplog):
    monkeypatch.setattr(first_start, "check_kernels", checks := mock.Mock(wraps=first_start.check_kernels))

    def is_checked(**options):
        checks.reset_mock()
        start(card, small, **options)
        return checks.called

    assert [is_checked(), is_checked(), is_checked(context=1024), is_checked(sequences=7)] == [True, False, False, True]
    for path in first_start.verdicts_folder().iterdir():
        path.write_text("[")
    assert is_checked()
    monkeypatch.setattr(first_start, "describe_card", lambda _: "another driver")
    assert is_checked()
    assert not warnings(caplog)


def test_a_remembered_fault_is_avoided_and_named_again(card, small, monkeypatch, caplog):
    plant(monkeypatch, "rope")
    start(card, small)
    monkeypatch.setattr(first_start, "check_kernels", refusing)
    start(card, small)
    first, second = warnings(caplog)
    assert first == second and first.endswith(str(next(first_start.verdicts_folder().iterdir())))


def test_a_verdict_that_cannot_be_kept_stops_nothing(card, small, caplog):
    first_start.verdicts_folder().write_text("a file in the folder's place")
    assert start(card, small).stages[0].graph_shapes
    assert not warnings(caplog)


def test_ranks_stop_rather_than_differ(card, small, monkeypatch):
    plant(monkeypatch, "rope")
    with pytest.raises(ConfigError, match=r"rope differed .* add --no-triton"):
        start(card, small, change=with_negations, handlers={Negate: Handler(lambda _, x: -x, True)})
