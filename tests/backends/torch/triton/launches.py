"""Catches the launches that real code makes, and compiles exactly those for a card that is not here."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, compute_cache_key, create_function_from_signature

# The most shared memory that a block may have.
SHARED_BYTES = {70: 96 << 10, 75: 64 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}
MOST_GRID = (2**31 - 1, 65535, 65535)


@dataclass
class Compiled:
    name: str
    shared: int
    registers: int
    stack: int  # bytes a thread, which spills take
    asm: dict


@contextlib.contextmanager
def recorded_launches(arch):
    """Inside, kernels do not run. Gives a dict from Triton's own key for each specialisation to its compiler."""
    target = GPUTarget("cuda", arch, 32)
    backend, binders, found = make_backend(target), {}, {}

    def run(kernel, *arguments, grid, warmup, **settings):
        assert all(0 < size <= most for size, most in zip(grid, MOST_GRID, strict=False)), grid
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = binders[kernel](*arguments, **settings)
        key = kernel.__name__, compute_cache_key({}, specialisation, options)
        if key not in found:
            options, *source = kernel._pack_args(backend, settings, bound, specialisation, options)
            found[key] = lambda: _describe(triton.compile(ASTSource(kernel, *source), target, options.__dict__))

    with mock.patch.object(JITFunction, "run", run):
        yield found


def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, kernel.metadata.shared, registers, stack, kernel.asm)


def compile_all(launches, arch):
    """Checks that each fits the card."""
    assert launches
    kernels = [compile() for compile in launches.values()]
    for kernel in kernels:
        assert kernel.shared <= SHARED_BYTES[arch], f"{kernel.name} needs {kernel.shared} bytes of shared memory"
    return kernels
