import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from stoker.backends.experts import lookup
from stoker.backends.experts.check import check_cache_kernels
from stoker.backends.experts.link import DeviceLink
from stoker.backends.experts.policy import SlotTable
from tests.backends.experts.rig import routes

pytest.importorskip("triton")

_INTERPRET = """
import tests.backends.torch.triton.strict
from stoker.backends.experts import check, link, triton_kernels
ours = link.DeviceLink("cpu")
ours.look_up, ours.gather = triton_kernels.look_up, triton_kernels.gather
print(check.check_cache_kernels(ours, steps=5))
"""


def test_the_reference_is_the_hosts_policy():
    table, state = SlotTable([16] * 3, 20), lookup.CacheState.empty([16] * 3, 20, torch.device("cpu"))
    for ours, theirs in ((state.recent, table._recent), (state.steady, table._steady)):
        theirs[:] = np.random.default_rng(0).random(theirs.shape)  # ties may be broken either way
        ours.copy_(torch.tensor(theirs))
    for step in routes(60, 3, 16, 4):
        for layer, chosen in enumerate(step[:, None]):
            table.admit(layer, chosen, True)
            found = lookup.look_up(state, layer, torch.tensor(chosen), 20, torch.arange(17), 0.0)
            assert (state.owners[found] == layer * 16 + torch.tensor(chosen)).all()
            np.testing.assert_array_equal(state.slots >= 0, table.slots >= 0)


def test_the_check_notices_a_gather_that_does_nothing():
    link = DeviceLink("cpu")
    link.gather = lambda *_: None
    assert "does not hold its expert" in check_cache_kernels(link)


@pytest.mark.slow
def test_the_kernels_match_their_references_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert subprocess.check_output([sys.executable, "-c", _INTERPRET], env=environment, text=True) == "None\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "layers", "experts", "slots"),
    [*((arch, 40, 256, 858) for arch in (70, 75, 86, 90, 120)), (90, 48, 512, 20_000)],
)
def test_each_kernel_compiles_once_for_all_layers_and_batches(arch, layers, experts, slots):
    from stoker.backends.experts import triton_kernels
    from tests.backends.torch.triton.launches import compile_all, recorded_launches

    state = lookup.CacheState.empty([experts] * layers, slots, torch.device("cpu"))
    quotas, blobs = torch.zeros(experts + 1, dtype=torch.int32), torch.empty((2, 1_781_760), dtype=torch.uint8)
    with recorded_launches(arch) as launches:
        for layer, rows, in_service, margin in ((0, 1, slots, 0), (1, 16, 512, 0.2), (17, 3, 515, 1)):
            chosen = torch.zeros(rows * 8 + layer, dtype=torch.int32)[layer:].view(rows, 8)
            triton_kernels.look_up(state, layer, chosen, in_service, quotas, margin)
            triton_kernels.gather(blobs[:, : 4096 * (400 + layer)], state.moves, rows * 8, blobs)
    look_up, gather = compile_all(launches, arch)
    assert "ld.global.v4" in gather.asm["ptx"]
    assert gather.stack == 0
    assert look_up.stack == 0 or slots > 8192
