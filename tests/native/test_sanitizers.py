"""The tests of the kernels, the plan runner and the thread pool, on builds that stop at the first fault."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.release

TESTS = [
    "tests/native/test_bindings.py",
    *(f"tests/backends/test_{name}.py" for name in ("formats", "sampling", "runner", "encoder_ops")),
    "tests/checkpoint/test_quantize.py",
    "tests/models/test_families.py",
    "tests/engine/test_determinism.py",
    *("-k", "not real"),  # real weights reach no more code, and take ten minutes
]
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python does not free everything at exit
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1",
    "OMP_NUM_THREADS": "1",  # PyTorch's threads are not instrumented, and would look like races
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}
# With every check inline, a file of unrolled tiles takes over six minutes to compile. Each access is still checked.
QUICKER = [
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fno-sanitize-address-use-after-scope",
    "-fno-sanitize=pointer-overflow,null,object-size",
]


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize(("sanitizers", "runtime"), [("address,undefined", "libasan.so"), ("thread", "libtsan.so")])
def test_no_fault_is_found(sanitizers, runtime):
    folder = ROOT / "build" / runtime.removesuffix(".so")
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -g1 -w {' '.join(QUICKER)}"
    settings = {
        "CMAKE_CXX_FLAGS": flags,
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": output_of(sys.executable, "-m", "nanobind", "--cmake_dir"),
    }
    output_of("cmake", "-S", ROOT / "native", "-B", folder, *(f"-D{name}={value}" for name, value in settings.items()))
    output_of("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    # Python does not link the C++ library, without which the runtime cannot follow an exception.
    libraries = [output_of("g++", f"-print-file-name={name}") for name in (runtime, "libstdc++.so")]
    variables = OPTIONS | {"SANITIZED_EXTENSION": next(folder.glob("_native*.so")), "LD_PRELOAD": " ".join(libraries)}
    # ThreadSanitizer needs fixed addresses.
    command = ["setarch", "-R", "env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
    subprocess.run(
        [*command, "-m", "pytest", "-p", "tests.native.sanitized", "-q", "--capture=sys", *TESTS], check=True
    )
