"""Every kernel against its reference. On a card these are Triton's; on the CPU, the references in 16 bits."""

import pytest
import torch

from stoker.backends.experts.check import check_cache_kernels
from stoker.backends.experts.link import open_link
from stoker.backends.staged import kernels_for
from stoker.backends.torch.device import Device
from stoker.backends.torch.triton.check import TOLERANCES, case_names, check_kernels
from stoker.graph.tiles import Card

TILED = tuple(name for name in case_names() if name.startswith(("att", "delta", "gated", "experts")) or "long" in name)


def check(record_property, kernels, device, name):
    error = check_kernels(kernels, torch.device(device), kernels.dtype, name)[name]
    record_property("error", error)
    assert error <= TOLERANCES[kernels.dtype]


def usual_kernels(device):
    bf16 = device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)
    kernels = kernels_for(Device(device), torch.bfloat16 if bf16 else torch.float16)
    assert kernels.capturable or device == "cpu", "Triton does not run here"
    return kernels


@pytest.mark.parametrize("name", case_names(large=True))
def test_at_real_shapes(device, record_property, name):
    if device == "cpu":
        pytest.skip("needs a GPU")
    check(record_property, usual_kernels(device), device, name)


@pytest.mark.parametrize("name", case_names())
def test_at_awkward_shapes(device, record_property, name):
    check(record_property, usual_kernels(device), device, name)


@pytest.mark.parametrize("name", TILED)
@pytest.mark.parametrize("arch", [75, 86])
def test_with_a_smaller_cards_tiles(device, record_property, arch, name):
    if device == "cpu" or torch.cuda.get_device_capability(device) < divmod(arch, 10):
        pytest.skip(f"needs a GPU from sm_{arch}")
    from stoker.backends.torch.triton.kernels import TritonKernels

    check(record_property, TritonKernels(torch.float16, Card.of(divmod(arch, 10))), device, name)


def test_the_expert_caches_lookup_and_gather(device):
    assert check_cache_kernels(open_link(device, triton=True)) is None
