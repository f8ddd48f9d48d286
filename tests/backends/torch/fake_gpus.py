"""CUDA devices that have shapes but no data. The back end runs unchanged, and Triton's launches are only noted."""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from stoker.backends import readying
from stoker.backends.torch import graphs
from stoker.backends.torch import triton as triton_kernels
from stoker.backends.torch.weights import Uploader
from tests.backends.torch.triton.launches import recorded_launches

aten = torch.ops.aten


def tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


class Gpus(TorchDispatchMode):
    """Fails on a misplaced tensor. `events` has what the host did that matters to a GPU, in order."""

    def __init__(self):
        super().__init__()
        self.current, self.capturing, self.events = 0, False, []
        self._unguarded = False
        self.launches = Counter()  # by device
        self.held = self.peak = 0  # bytes, outside graphs' pools
        self.pool_held = self.pool_peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func.namespace == "prim":
            return torch.device("meta") if self._unguarded and isinstance(out, torch.device) else out
        inputs = tensors(args, kwargs)
        places = {each.device for each in tensors(inputs, out) if each.dim() or each.is_cuda}
        gpus = {place.index for place in places if place.type == "cuda"}
        assert gpus <= {self.current} or func.is_view, f"misplaced: {func} on {places}, with {self.current} current"
        if len(places) > 1:
            assert func in (aten.copy_.default, aten._to_copy.default), f"misplaced: {func} on {places}"
            assert not self.capturing, "a graph would copy from the host"
            waits = not (args[2:] == (True,) or (kwargs or {}).get("non_blocking"))
            self.events.append("wait" if waits else "upload" if out.is_cuda else "download")
        known = [each.untyped_storage() for each in inputs]
        for each in tensors(out):
            if each.is_cuda and not any(each.untyped_storage() is storage for storage in known):
                self._count(size := each.untyped_storage().nbytes(), self.capturing)
                weakref.finalize(each.untyped_storage(), self._count, -size, self.capturing)
        return out

    def _count(self, size, in_pool):
        self.held, self.pool_held = self.held + size * (not in_pool), self.pool_held + size * in_pool
        self.peak, self.pool_peak = max(self.peak, self.held), max(self.pool_peak, self.pool_held)

    def unguarded(self, method):
        """Its binding first selects the tensor's device, which a build without CUDA cannot do."""

        def call(*args, **kwargs):
            before, self._unguarded = self._unguarded, True
            try:
                return method(*args, **kwargs)
            finally:
                self._unguarded = before

        return call

    def launch(self, kernel, arguments):
        places = {each.device for each in tensors(arguments)}
        assert places == {torch.device("cuda", self.current)}, f"misplaced: {kernel.__name__} on {places}"
        self.launches[self.current] += 1

    @contextmanager
    def device(self, place):
        before, self.current = self.current, place.index
        try:
            yield
        finally:
            self.current = before

    def graph(self):
        device = self.current

        def capturing(value):
            return lambda *_, **__: setattr(self, "capturing", value)

        def replay():
            assert self.current == device, "misplaced: a replay"
            self.events.append("replay")

        return mock.Mock(capture_begin=capturing(True), capture_end=capturing(False), replay=replay)


@contextmanager
def fake_gpus(arch=86, triton=True, experts_used=2):
    """Every row is routed to the same `experts_used` experts. `specialisations` are those that Triton would compile."""
    gpus = Gpus()
    cuda = {
        "device": gpus.device,
        "CUDAGraph": gpus.graph,
        "current_device": lambda: gpus.current,
        "synchronize": lambda _: gpus.events.append("wait"),
        "get_device_capability": lambda _: divmod(arch, 10),
        "is_current_stream_capturing": lambda: True,  # so that no kernel asks how many groups of experts are in use
        "memory_reserved": lambda _: gpus.held,
        "stream": lambda _: nullcontext(),
        "Event": lambda: mock.Mock(synchronize=lambda: gpus.events.append("wait")),
    }
    cuda |= {
        name: mock.Mock() for name in ("current_stream", "graph_pool_handle", "current_blas_handle", "empty_cache")
    }
    with pytest.MonkeyPatch.context() as patch, recorded_launches(arch) as gpus.specialisations:
        note = JITFunction.run

        def run(kernel, *arguments, **settings):
            gpus.launch(kernel, arguments)
            note(kernel, *arguments, **settings)

        for name, value in cuda.items():
            patch.setattr(torch.cuda, name, value)
        for name in ("copy_", "contiguous", "__getitem__", "__setitem__"):
            patch.setattr(FakeTensor, name, gpus.unguarded(getattr(FakeTensor, name)))
        patch.setattr(graphs, "_capture_stream", mock.Mock())
        patch.setattr(triton_kernels, "find_obstacle", lambda _: None if triton else "This one is fake.")
        patch.setattr(readying, "Verdict", lambda *_: mock.Mock(recall=set))  # there are no results to compare
        patch.setattr(Uploader, "fill", lambda *_: None)
        patch.setattr(FakeTensor, "numpy", _zeros)
        patch.setattr(FakeTensor, "tolist", lambda x: (np.arange(len(x)) * experts_used // len(x)).tolist())
        patch.setattr(FakeTensor, "data_ptr", lambda x: x.storage_offset() * x.element_size())
        with mock.patch.object(JITFunction, "run", run), FakeTensorMode(allow_non_fake_inputs=True), gpus:
            yield gpus


def _zeros(tensor):
    assert tensor.is_cpu
    return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))
