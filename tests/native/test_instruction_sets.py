"""Instruction sets that this processor may lack give the portable kernels' bits, under SIMDe and QEMU."""

import platform
import shutil
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stoker import _native
from tests.support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for an x86 host"),
]

HERE, NATIVE = Path(__file__).parent, ROOT / "native"
FLAGS = ["-std=c++20", "-Og", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", f"-I{NATIVE}"]
ARM = "aarch64-linux-gnu-g++"


def build(compiler, folder, sources):
    """`sources` maps each file to its own flags."""

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([compiler, *FLAGS, *sources[source], "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([compiler, "-static", *objects, "-o", folder / "digests"], check=True)
    return folder / "digests"


def digests(*command):
    found = defaultdict(dict)
    for line in subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines():
        isa, kernel, digest = line.split()
        found[isa][kernel] = digest
    return found


def x86_digests(folder, name, table, flags=()):
    sources = {HERE / "digests.cpp": [f"-DKERNELS={table}"], NATIVE / f"isa/{name}.cpp": flags}
    return digests(build("g++", folder, sources))[name]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    found = x86_digests(tmp_path_factory.mktemp("portable"), "portable", "kPortableKernels")
    assert len(set(found.values())) == len(found) > 20
    return found


@pytest.mark.parametrize(("name", "table"), [("avx_vnni", "kAvxVnniKernels"), ("avx512_vnni", "kAvx512VnniKernels")])
def test_vnni_matches_the_reference(name, table, tmp_path, request):
    if not Path("/usr/include/simde").exists() or "avx2" not in _native.instruction_sets():
        pytest.skip("needs SIMDe (Debian's libsimde-dev) and AVX2")
    flags = ["-mavx2", "-mfma", "-mf16c", f"-I{HERE / 'emulated'}"]
    assert x86_digests(tmp_path, name, table, flags) == request.getfixturevalue("reference")


def test_arm_chooses_neon_only_where_it_runs_and_matches_the_reference(tmp_path, request):
    if not shutil.which(ARM) or not shutil.which("qemu-aarch64"):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    plain = [HERE / "digests.cpp", NATIVE / "kernels.cpp", NATIVE / "isa/portable.cpp"]
    tuned = {
        NATIVE / "isa/neon.cpp": ["-march=armv8.2-a+dotprod"],
        NATIVE / "isa/neon_i8mm.cpp": ["-march=armv8.2-a+dotprod+i8mm"],
    }
    program = build(ARM, tmp_path, tuned | dict.fromkeys(plain, ()))
    reference = request.getfixturevalue("reference")
    newest = digests("qemu-aarch64", "-cpu", "max", program)
    assert list(newest.items()) == [("neon_i8mm", reference), ("neon", reference), ("portable", reference)]
    assert digests("qemu-aarch64", "-cpu", "neoverse-n1", program) == {"neon": reference, "portable": reference}
    assert digests("qemu-aarch64", "-cpu", "cortex-a53", program) == {"portable": reference}


def test_the_operations_compile_for_arm():
    if not shutil.which(ARM):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu")
    sources = [source for folder in (".", "ops", "weights") for source in (NATIVE / folder).glob("*.cpp")]
    assert subprocess.run([ARM, *FLAGS, "-fsyntax-only", "-Wall", "-Werror", *sources]).returncode == 0
