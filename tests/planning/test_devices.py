import json
import os
import shutil
import subprocess
import sys

import pytest

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.llm.loading import load_model
from stoker.planning import devices, torch_build
from stoker.planning.devices import map_layers
from stoker.planning.torch_build import TorchBuild
from tests.planning.machines import machine
from tests.tiny import save_tiny

# Two cards, of which the second is held by another process. It notes each process that makes a context.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int cuInit(unsigned flags) { return atoi(getenv("INIT_STATUS")); }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Card %d", device); return 0; }
int cuDeviceGetAttribute(int *value, int key, int device) { *value = key == 75 ? 8 : key == 76 ? 9 : 0; return 0; }
int cuGetErrorString(int status, const char **text) { *text = status == 46 ? "busy" : "mismatch"; return 0; }
int cuCtxSetCurrent(void *context) { return context == (void *)0x123456789a ? 0 : 1; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 7ull << 30; *total = 8ull << 30; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
    FILE *file = fopen(getenv("CONTEXTS"), "a");
    fprintf(file, "%d\n", getpid());
    fclose(file);
    *context = (void *)0x123456789a;
    return device ? 46 : 0;
}
"""
PROBE = """
import dataclasses, json, os, sys
from stoker.planning.hardware import probe
print(json.dumps(dataclasses.asdict(probe()) | {"pid": os.getpid(), "torch": "torch" in sys.modules}))
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_the_driver_is_asked_in_another_process(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER.encode(), check=True
    )

    def probed(status):
        variables = {"LD_LIBRARY_PATH": str(tmp_path), "CONTEXTS": str(tmp_path / "contexts"), "INIT_STATUS": status}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | variables))

    found = probed("0")
    first, second = found["gpus"]
    assert (first["name"], first["free"], first["total"], first["capability"]) == ("Card 0", 7 << 30, 8 << 30, [8, 9])
    assert (first["problem"], second["problem"], found["driver"], found["torch"]) == (None, "busy", [12, 8], False)
    assert str(found["pid"]) not in (tmp_path / "contexts").read_text().split()
    hidden, broken = probed("100"), probed("803")
    assert (hidden["gpus"], hidden["driver_problem"], broken["driver_problem"]) == ([], None, "mismatch")


@pytest.fixture
def find(monkeypatch):
    def find(hardware, build=TorchBuild("2.13.0", (12, 8)), **settings):  # noqa: B008
        monkeypatch.setattr(devices, "probe", lambda _: hardware)
        monkeypatch.setattr(torch_build, "installed_torch", lambda: build)
        return [gpu.device for gpu in devices.find_hardware(Config(model="m", **settings)).gpus]

    return find


def test_settings_choose_among_gpus(find):
    cards = machine(8, 8, 8)
    assert find(cards) == find(cards, device="cuda") == ["cuda:0", "cuda:1", "cuda:2"]
    assert find(cards, device="cuda:1") == ["cuda:1"]
    assert find(cards, device="cuda:1", tensor_parallel_size=2) == ["cuda:1", "cuda:2"]
    assert find(cards, device_map="2:3;cpu:1;0:4") == ["cuda:2", "cuda:0"]
    assert find(cards, device="cpu") == find(cards, backend="native") == find(machine()) == []


@pytest.mark.parametrize(
    ("build", "capability", "driver", "advice"),
    [
        (None, (8, 9), (13, 0), "PyTorch is not installed; run pip install 'stoker[gpu]'"),
        (TorchBuild("2.13.0+cpu", None), (8, 9), (13, 0), "built without CUDA; reinstall torch in its cu130 build"),
        (TorchBuild("2.13.0", (13, 0)), (7, 0), (13, 0), "its cu126 build"),
        (TorchBuild("2.13.0", (12, 6)), (12, 0), (13, 0), "no kernels for compute capability 12.0"),
        (TorchBuild("2.13.0", (13, 0)), (8, 9), (12, 4), "needs a driver for CUDA 13"),
    ],
)
def test_a_gpu_that_torch_cannot_drive_gets_one_line(find, caplog, build, capability, driver, advice):
    cards = machine(8, 8, capability=capability, driver=driver)
    assert find(cards, build) == []
    assert len(caplog.messages) == 1
    assert advice in caplog.text
    with pytest.raises(ConfigError, match=r"cuda:0 .* cannot be used"):
        find(cards, build, device="cuda")


def test_the_installed_torch_is_known_without_importing_it():
    import torch

    assert torch_build.installed_torch().version == torch.__version__


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"device_map": "0:4;3:4"}, "asks for cuda:3, which this machine lacks: it has cuda:0, cuda:1"),
        ({"device_map": "0:4;0:4"}, "names cuda:0 twice"),
        ({"device_map": "0:4,1:4"}, "is not DEVICE:LAYERS"),
        ({"device_map": "4;4"}, "is not DEVICE:LAYERS"),
        ({"device_map": "0:-4"}, "is not DEVICE:LAYERS"),
        ({"device_map": "0:4", "device": "cpu"}, "uses cuda:0, but device is cpu"),
        ({"device_map": "0:4", "backend": "native"}, "runs only on the CPU"),
        ({"device": "mps"}, "asks for mps"),
        ({"device": "gpu"}, "device must be auto, cpu, cuda, cuda:N or mps"),
    ],
)
def test_wrong_devices_are_refused_with_the_reason(find, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        find(machine(8, 8), **settings)


def test_a_map_must_not_miscount_layers():
    assert map_layers("cpu:2; 1:3 ;0:0", 5) == {"cpu": range(2), "cuda:1": range(2, 5)}
    for text in ("0:4;1:4", "0:2;cpu:2"):
        with pytest.raises(ConfigError, match=r"places \d layers, but the model has 5"):
            map_layers(text, 5)


@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"tensor_parallel_size": 2}])
def test_a_missing_torch_gives_the_install_line(settings, tmp_path, monkeypatch):
    save_tiny(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"needs PyTorch; run pip install 'stoker\[gpu\]'"):
        load_model(Config(model=str(tmp_path), device="cpu", **settings))
