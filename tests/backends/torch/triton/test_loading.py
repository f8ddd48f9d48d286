"""Start-up finds out whether Triton runs, says once what would mend it, and falls back to the references."""

import functools
import sys

import pytest
import torch
import triton

from stoker.backends.torch import triton as loading
from stoker.backends.torch.reference import ReferenceKernels
from stoker.backends.torch.triton import check, load_kernels

CARD = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """An sm_86 card, about which nothing is known yet."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setenv("CC", sys.executable)
    for name in ("find_obstacle", "_warn"):
        monkeypatch.setattr(loading, name, functools.cache(getattr(loading, name).__wrapped__))


def trial_gives(monkeypatch, outcome):
    def trial(*_):
        if isinstance(outcome, Exception):
            raise outcome
        return {"trial": outcome}

    monkeypatch.setattr(check, "check_kernels", trial)


def only_warning(caplog, device=CARD):
    assert all(isinstance(load_kernels(device, dtype), ReferenceKernels) for dtype in (torch.float16, torch.float32))
    (message,) = caplog.messages
    return message


@pytest.mark.parametrize(("capability", "tensor_cores"), [((7, 0), False), ((7, 5), False), ((8, 0), True)])
def test_a_card_that_passes_the_trial_gets_triton(monkeypatch, caplog, capability, tensor_cores):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    trial_gives(monkeypatch, 1e-4)
    assert load_kernels(CARD, torch.float16).tensor_cores == tensor_cores
    assert not caplog.messages


def test_the_cpu_gets_the_references_without_a_word(caplog):
    assert isinstance(load_kernels(torch.device("cpu"), torch.float32), ReferenceKernels)
    assert not caplog.messages


def test_old_cards(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert "sm_61, which is too old" in only_warning(caplog)


def test_other_devices(caplog):
    assert "does not support mps" in only_warning(caplog, torch.device("mps"))


@pytest.mark.parametrize(
    ("outcome", "cure"),
    [
        (ModuleNotFoundError(name="triton"), "pip install 'stoker[gpu]'"),
        (AssertionError("libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
        (RuntimeError("first\ndevice kernel image is invalid"), "image is invalid). Update the NVIDIA driver"),
        (0.5, "wrong result"),
        (float("nan"), "wrong result"),
    ],
)
def test_a_failed_trial_is_explained(monkeypatch, caplog, outcome, cure):
    trial_gives(monkeypatch, outcome)
    assert cure in only_warning(caplog)


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (lambda patch: (patch.delenv("CC"), patch.setenv("PATH", "")), "apt install gcc"),
        (lambda patch: patch.setattr(loading.sysconfig, "get_path", lambda _: "/nowhere"), "-dev`"),
        (lambda patch: patch.setattr(triton, "__version__", "3.1.0+git"), "3.1.0+git is too old"),
    ],
)
def test_what_the_machine_lacks_is_named(monkeypatch, caplog, spoil, cure):
    trial_gives(monkeypatch, RuntimeError())
    spoil(monkeypatch)
    assert cure in only_warning(caplog)


def test_a_full_card_is_not_blamed_on_triton(monkeypatch):
    trial_gives(monkeypatch, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        load_kernels(CARD, torch.float16)


def test_each_case_can_be_picked_by_its_name():
    names = check.case_names()
    assert all(sum(other.startswith(name) for other in names) == 1 for name in names)
