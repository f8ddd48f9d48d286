"""The memory plan's figure for each kernel's temporaries, against what its code really allocates."""

import weakref

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoker.graph.ops.attention import attention_scratch
from stoker.graph.ops.experts import experts_scratch
from stoker.graph.ops.products import linear_scratch
from stoker.graph.program import DeviceStep
from tests.backends.torch.triton import shapes
from tests.backends.torch.triton.launches import recorded_launches


class Peak(TorchDispatchMode):
    """Counts the storages that operations make, until each is freed. `torch.empty` makes only the inputs."""

    def __init__(self):
        super().__init__()
        self.most, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func.__name__ != "empty.memory_format" and not func.is_view:
            self._live.update((each.untyped_storage(), each.untyped_storage().nbytes()) for each in tree_leaves(out))
            self.most = max(self.most, sum(self._live.values()))
        return out


def traced(arch, rows, runs, method, *arguments):
    step = shapes.Step(arch, rows, runs)
    with recorded_launches(arch), Peak() as peak:
        getattr(step, method)(*arguments)
    return peak.most


def assert_close(predicted, found):
    slack = 256 << 10
    assert found - slack <= predicted <= 1.15 * found + slack


@pytest.mark.parametrize("arch", [75, 86])
@pytest.mark.parametrize("rows", [1, 16, 200, 2048])
def test_products(arch, rows):
    step = DeviceStep(rows, sequences=1, itemsize=2, triton=True, tensor_cores=arch >= 80)
    for method, outputs, columns in ("linear", 2048, 6144), ("gated_linear", 14336, 4096):
        predicted = linear_scratch(step, outputs, columns, method == "gated_linear")
        assert_close(predicted, traced(arch, rows, 1, method, "Q4_K", outputs, columns) - 2 * rows * outputs)
    predicted = experts_scratch(step, 8, 256, 2048, 512)
    found = traced(arch, rows, 1, "experts", "NVFP4_PAIRS", 256, 8, 2048, 512, 900)
    assert_close(predicted + 4 * rows * 2048, found)


@pytest.mark.parametrize("arch", [75, 86])
@pytest.mark.parametrize(("rows", "runs"), [(1, 1), (16, 16), (64, 1), (256, 256), (2048, 4)])
def test_attention(arch, rows, runs):
    found = traced(arch, rows, runs, "attention", 16, 2, 256) - 2 * rows * 16 * 256
    assert found - 4096 <= attention_scratch(rows, 16, 2, 256) <= 40 << 20
