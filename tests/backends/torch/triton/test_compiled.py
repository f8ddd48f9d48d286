"""Kernels compile at real models' shapes, for cards that are not here, within each card's shared memory."""

import importlib
import pkgutil
import re

import pytest
import torch
from triton.runtime.jit import JITFunction

from stoker.backends.torch import triton as package
from stoker.backends.torch.triton.check import LAYOUTS
from stoker.graph.program import Reach
from stoker.tools.doctor.timings import compilations
from tests.backends.torch.triton.launches import SHARED_BYTES, compile_all, recorded_launches
from tests.backends.torch.triton.shapes import Step

ARCHS = list(SHARED_BYTES)


def every_kernel(arch):
    """Decoding and prefill, at the shapes of Qwen3.5-35B-A3B in NVFP4."""
    decode, prefill = Step(arch, 1), Step(arch, 2048)
    decode.embed("BF16", 248320, 2048)
    decode.linear("NVFP4_PAIRS", 248320, 2048, fp32=True)
    decode.rowwise(2048, 64)
    decode.recurrent(16, 32, 128)
    decode.attention(16, 2, 256)
    decode.sampling(248320)
    prefill.recurrent(16, 32, 128)
    prefill.attention(16, 2, 256)
    prefill.linear("F8_E4M3", 8192, 2048)
    prefill.experts("NVFP4_PAIRS", 256, 8, 2048, 512, slots=5000)


def test_the_cards_between_them_meet_every_kernel():
    launched, defined, called = set(), set(), ""
    for arch in ARCHS:
        with recorded_launches(arch) as launches:
            every_kernel(arch)
        launched |= {name for name, _ in launches}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for name, each in vars(importlib.import_module(module.name)).items():
            if isinstance(each, JITFunction):
                defined.add(name)
                called += each.src.partition("(")[2]
    assert launched == {name for name in defined if not re.search(rf"\b{name}\b", called)}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_every_kernel(arch):
    with recorded_launches(arch) as launches:
        every_kernel(arch)
    for kernel in compile_all(launches, arch):
        ptx = kernel.asm["ptx"]
        assert "mul.ftz" not in ptx  # FP8 and FP4 values pass through subnormals
        assert kernel.stack <= 64, f"{kernel.name} spills {kernel.stack} bytes"
        if kernel.name in ("_by_tile", "_attend", "_solve_blocks", "_by_block") and arch >= 80:
            assert "mma" in ptx
        if kernel.name in ("_by_row", "_attend"):
            assert "ld.global.v4" in ptx


@pytest.mark.slow
def test_the_doctor_learns_what_is_compiled():
    with recorded_launches(86) as launches:
        Step(86, 1).linear("Q4_0", 64, 64)
    with compilations(uses_triton=True) as names:
        compile_all(launches, 86)
    assert names == ["_by_row"]


@pytest.mark.slow
@pytest.mark.parametrize("format", LAYOUTS)
def test_every_layout(format):
    """The cards take turns, and so do a row's kernel and that of many."""
    turn = LAYOUTS.index(format)
    arch = ARCHS[turn % len(ARCHS)]
    with recorded_launches(arch) as launches:
        Step(arch, 16 if turn % 2 else 1).linear(format, 14336, 4096)
    assert not any(kernel.stack for kernel in compile_all(launches, arch))


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 86])
def test_the_widest_types_fit_the_least_shared_memory(arch):
    with recorded_launches(arch) as launches:
        Step(arch, 2048).linear("F32", 256, 2048, fp32=True)
        Step(arch, 16).attention(16, 8, 256, Reach(1024), sinks=True, stored=torch.float32)
        Step(arch, 1).linear("BF16", 1, 2048)  # Triton makes a constant of a 1
    compile_all(launches, arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [86, 90])
def test_the_widest_heads_and_the_scan(arch):
    """Gemma 4's full layers, GLM-4.7-Flash's latent, and Nemotron 3 Nano's Mamba2."""
    with recorded_launches(arch) as launches:
        step = Step(arch, 1)
        step.attention(16, 2, 512)
        step.attention(20, 1, 576)
        step.scan(8, 64, 64, 128)
    assert compile_all(launches, arch)
