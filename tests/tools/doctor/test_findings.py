import json
import os
import signal
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.errors import ConfigError
from stoker.planning.torch_build import TorchBuild
from stoker.tools.doctor import examine
from stoker.tools.doctor.apart import Part, run_apart
from stoker.tools.doctor.finding import Finding, Status
from stoker.tools.doctor.machine import card_findings, host_findings, runs_on, torch_findings
from tests.planning.machines import GIB, machine

CUDA_13 = TorchBuild("2.13.0", (13, 0))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def troubles(findings):
    found = [each for each in findings if each.status != Status.OK]
    assert all(each.cure for each in found)
    return "\n".join(f"{each.status} {each.text} {each.cure}" for each in found)


@pytest.mark.parametrize(
    ("hardware", "build", "words"),
    [
        (machine(8), None, ("FAILED", "not installed", "`pip install 'stoker[gpu]'`")),
        (machine(8), TorchBuild("2.13.0+cpu", None), ("FAILED", "built without CUDA", "its cu130 build")),
        (machine(32, capability=(7, 0), driver=(13, 0)), CUDA_13, ("FAILED", "no kernels for", "its cu126 build")),
        (machine(8, driver=(12, 4)), CUDA_13, ("FAILED", "needs a driver for CUDA 13")),
        (machine(driver_problem="version mismatch"), CUDA_13, ("FAILED", "version mismatch", "Restart")),
        (machine(8, wsl=True), CUDA_13, ("warning", "paged to RAM")),
    ],
)
def test_a_fault_comes_with_its_cure(tmp_path, hardware, build, words):
    report = troubles(card_findings(hardware, build, tmp_path))
    assert [each for each in words if each not in report] == []


def test_a_card_that_is_crowded_or_held(tmp_path):
    good = machine(8, driver=(13, 0))
    assert troubles(card_findings(good, CUDA_13, tmp_path)) == ""
    for change, words in (({"free": 2 * GIB}, "2.0 GiB free of 8.0"), ({"problem": "busy"}, "cannot be opened: busy")):
        bad = replace(good, gpus=(replace(good.gpus[0], **change),))
        assert words in troubles(card_findings(bad, CUDA_13, tmp_path))


def test_a_card_without_a_driver_is_noticed(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    card = "sys/bus/pci/devices/0000:01:00.0"
    write(tmp_path, {f"{card}/vendor": "0x10de\n", f"{card}/class": "0x040300\n"})
    assert troubles(card_findings(machine(), None, tmp_path)) == ""
    write(tmp_path, {f"{card}/class": "0x030200\n"})
    assert "no driver" in troubles(card_findings(machine(), None, tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in troubles(card_findings(machine(), None, tmp_path))


def test_which_builds_run_on_which_cards():
    cards = [(7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]
    assert [card for card in cards if runs_on(["sm_75", "sm_80", "sm_100a"], card)] == [(7, 5), (8, 9), (10, 0)]
    assert [card for card in cards if runs_on(["compute_90"], card)] == cards[3:]


def test_pytorch_itself_is_asked_whether_it_has_the_card(monkeypatch):
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_90"])
    report = troubles(torch_findings(machine(32, capability=(7, 0)).gpus[0], (13, 0)))
    assert "has kernels for sm_75 sm_90, and cuda:0 is sm_70" in report
    assert "its cu126 build" in report


def test_the_host(tmp_path):
    write(tmp_path, {"sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]\n"})
    report = troubles(host_findings(machine(ram=40, wsl=True), tmp_path, tmp_path))
    assert "huge pages are off" in report
    assert "at most 16.0 GiB" in report


def test_the_command_fails_only_for_a_failure(monkeypatch):
    def doctor(hardware, *flags):
        monkeypatch.setattr(examine, "probe", lambda: hardware)
        return CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)

    healthy, broken = doctor(machine(wsl=True)), doctor(machine(driver_problem="mismatch"), "--json")
    assert (healthy.exit_code, broken.exit_code, doctor(machine(), "--device", "cpu").exit_code) == (0, 1, 2)
    assert "physical core" in healthy.stdout
    assert json.loads(broken.stdout)["findings"][-1]["status"] == "FAILED"
    with pytest.raises(ConfigError, match="no GPU that can be used"):
        doctor(machine(), "--gpu")


def crashing():
    yield Finding("crash", "before")
    os.kill(os.getpid(), signal.SIGKILL)


def raising():
    raise ConfigError("refused")


def hanging():
    yield Finding("hang", str(os.getpid()))
    time.sleep(600)


@pytest.mark.slow
def test_a_part_that_dies_or_hangs_costs_only_itself(monkeypatch):
    found = list(run_apart([Part("crash", crashing), Part("raise", raising)], time.monotonic() + 600))
    killed = "its process was killed by SIGKILL, perhaps for want of memory"
    assert [each.text for each in found] == ["before", killed, "ConfigError: refused"]

    findings = run_apart([Part("hang", hanging), Part("next", raising)], time.monotonic() + 600)
    child = int(next(findings).text)
    monkeypatch.setattr("stoker.tools.doctor.apart.time", type("Late", (), {"monotonic": lambda: float("inf")}))
    assert [(each.topic, each.status) for each in findings] == [("hang", Status.FAILED), ("next", Status.FAILED)]
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
