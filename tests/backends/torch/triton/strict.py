"""Triton's interpreter, made to fail where a card would go wrong and it would not. Import it with TRITON_INTERPRET=1.

A launch fails if it touches memory outside its tensors, if two programs race, or if it shifts by more than a word.
Fresh memory, and masked loads with no `other`, hold NaN. bf16 is rounded and multiplied as a card does it.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle


class Hazard(Exception):
    pass


def _tensors(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _tensors(each)
        elif isinstance(each, torch.Tensor) and each.numel():
            yield each


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class _Accesses:
    """Of one launch."""

    def __init__(self, arguments):
        self._extents = [_extent(each) for each in _tensors(arguments)]
        self._programs, self.reads, self.writes = {}, [], []

    def note(self, log, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = addresses.min(), addresses.max() + size
        if not any(start <= low and high <= stop for start, stop in self._extents):
            raise Hazard("an access is out of bounds")
        if (addresses % size).any():
            raise Hazard("an access is misaligned")
        program = self._programs.setdefault(interpreter.interpreter_builder.grid_idx, len(self._programs))
        log.append((addresses, program, low, high))

    def check_races(self):
        """Programs run in any order, so what one writes, no other may touch."""
        if not self.writes:
            return
        written = np.concatenate([addresses for addresses, *_ in self.writes])
        writers = np.concatenate([np.full(len(addresses), program) for addresses, program, *_ in self.writes])
        written, first = np.unique(written, return_index=True)
        for addresses, program, low, high in self.writes + self.reads:
            if np.searchsorted(written, low) < np.searchsorted(written, high):
                at = np.searchsorted(written, addresses).clip(max=len(written) - 1)
                if ((written[at] == addresses) & (writers[first[at]] != program)).any():
                    raise Hazard("two programs race")


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return TensorHandle(handle.data.astype(np.float32), tl.float32)
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _replaces(owner, name):
    """The new method is given the old one first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *arguments, **named: new(original, *arguments, **named))


@_replaces(GridExecutor, "__call__")
def _launch(original, self, *arguments, **named):
    accesses = interpreter.interpreter_builder.accesses = _Accesses((*arguments, *named.values()))
    interpreter.interpreter_builder.patched = False
    with np.errstate(all="ignore"):
        original(self, *arguments, **named)
    accesses.check_races()


@_replaces(InterpreterBuilder, "create_masked_load")
def _load(original, self, pointers, mask, other, *rest):
    self.accesses.note(self.accesses.reads, pointers, mask)
    result = original(self, pointers, mask, other, *rest)
    if other is None and result.data.size > 1:  # the interpreter takes a lone `other` of 0 for none
        result.data.view(f"i{result.data.itemsize}")[~np.broadcast_to(mask.data, result.data.shape)] = -1
    return result


@_replaces(InterpreterBuilder, "create_masked_store")
def _store(original, self, pointers, values, mask, *rest):
    self.accesses.note(self.accesses.writes, pointers, mask)
    return original(self, pointers, values, mask, *rest)


def _shift(original, self, values, places):
    if (places.data.astype(np.uint64) >= 8 * values.data.itemsize).any():
        raise Hazard("a shift is out of range")
    return original(self, values, places)


for _name in ("create_shl", "create_lshr", "create_ashr"):
    _replaces(InterpreterBuilder, _name)(_shift)


@_replaces(InterpreterBuilder, "create_dot")
def _dot(original, self, a, b, *rest):
    return original(self, _widened(a), _widened(b), *rest)


@_replaces(InterpreterBuilder, "cast_impl")
def _cast(original, self, source, target):
    if source.dtype.scalar == tl.bfloat16:
        source = _widened(source)
    if target.scalar != tl.bfloat16:
        return original(self, source, target)
    return TensorHandle(torch.tensor(_widened(source).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


@_replaces(InterpretedFunction, "__call__")
def _call(original, self, *arguments, **named):
    """The original patches the whole language at every inner call, which takes most of the interpreter's time."""
    builder = interpreter.interpreter_builder
    if builder.patched or not self.fn.__module__.startswith("triton."):
        return self.rewrite()(*arguments, **named)
    builder.patched = True
    return original(self, *arguments, **named)


@_replaces(interpreter, "_patch_lang_tensor")
def _patch_tensor(original, tensor, scope):
    """Triton 3.6 takes `int` of an array of one element, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


# It would look for overflow, slowly, and drop the finding. A wrapped offset is out of bounds anyway.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
# It would copy each storage onto itself.
GridExecutor._restore_args_dev = lambda *_: None

torch.set_deterministic_debug_mode("error")  # which fills `torch.empty` with NaN
