"""CUDA graphs on the CPU. A replay runs no Python of the model's, and touches the tensors that the capture did."""

from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from stoker.backends import staged
from stoker.backends.experts import lookup
from stoker.backends.torch.kernels import DeviceBatch, Run
from stoker.backends.torch.reference import ReferenceKernels

aten = torch.ops.aten
# Each waits for the device, or brings host data that a replay would not refresh.
FORBIDDEN = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.lift_fresh}


class _NoReading(TorchFunctionMode):
    """These two reach a CPU tensor's memory without a dispatch."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.Tensor.tolist, torch.Tensor.numpy), f"{func} cannot be captured"
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    recording = None

    def __init__(self, work):
        super().__init__()
        self._entries, Tape.recording = [], self
        try:
            with _NoReading(), self:
                work()
        finally:
            Tape.recording = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in FORBIDDEN, f"{func} cannot be captured"
        return func(*args, **kwargs or {}) if func.is_view else self.launch(func, *args, **kwargs or {})

    def launch(self, function, *args, **kwargs):
        out = function(*args, **kwargs)
        self._entries.append((function, args, kwargs, out))
        return out

    def __call__(self):
        for function, args, kwargs, out in self._entries:
            for kept, new in zip(tree_leaves(out), tree_leaves(function(*args, **kwargs)), strict=True):
                if kept is not new:
                    kept.copy_(new)


def one_launch(kernel):
    def launch(*args):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return Tape.recording.launch(kernel, *args) if Tape.recording else kernel(*args)

    return launch


class Blind:
    """The references as a GPU's kernels would be: each is one launch, which knows the batch only by its tensors."""

    capturable = True

    def __init__(self, dtype):
        self._references = ReferenceKernels(dtype)

    def __getattr__(self, name):
        def kernel(*args):
            return getattr(self._references, name)(*(_reread(a) if isinstance(a, DeviceBatch) else a for a in args))

        return one_launch(kernel)


def _reread(batch):
    runs = [run for run in map(Run._make, batch.runs.tolist()) if run.tokens]
    assert all(run.tokens <= batch.most_tokens for run in runs)
    snapshots = [(row, slot) for row, slot in enumerate(batch.snapshots.tolist()) if slot >= 0]
    return replace(batch, host_runs=runs, host_snapshots=snapshots)


def use_tapes(monkeypatch, recorder=Tape):
    """Returns the list to which each replay is added."""
    replays = []

    def record(work):
        tape = recorder(work)
        return lambda: (replays.append(tape), tape())

    monkeypatch.setattr(lookup, "gather", one_launch(lookup.gather))
    monkeypatch.setattr(staged, "kernels_for", lambda _, dtype: Blind(dtype))
    monkeypatch.setattr(staged, "recorders_for", lambda _, kernels: (lambda: record) if kernels.capturable else None)
    return replays
