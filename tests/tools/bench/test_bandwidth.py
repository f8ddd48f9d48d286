import json
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

from stoker.cli import app
from stoker.config import Config
from stoker.tools.bench import bandwidth, limits
from tests.tiny import save_tiny


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_STREAM_BYTES", 1 << 20)
    monkeypatch.setattr(bandwidth, "_TRIAL_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(bandwidth, "download_folder", lambda: tmp_path)


def bw(*flags):
    result = CliRunner().invoke(app, ["bench", "bw", "--seconds=0", "--device=cpu", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_without_a_model_the_35bs_experts_are_used_and_no_file_is_left(tmp_path):
    found = json.loads(bw("--json"))
    assert found["expert_bytes"] == pytest.approx(3 * 2048 * 512 * 9 / 16, rel=0.01)
    assert (list(found["alone"]), found["gpu"]) == (["ram", "disk", "experts_cpu"], None)
    assert min(*found["alone"].values(), found["contended"]["disk"]["experts_cpu"]) > 0
    assert not list(tmp_path.iterdir())


def test_a_models_own_experts_and_file_with_the_cpu_for_a_device(tmp_path):
    save_tiny(tmp_path, "granitemoe", num_local_experts=4, num_experts_per_tok=2)
    text = bw("--model", str(tmp_path))
    assert f"shaped as in {tmp_path}, 180 KiB each" in text
    assert "model.safetensors" in text
    config = Config(model=str(tmp_path), device="cpu", backend="torch")
    found = bandwidth.measure_bandwidths(config, has_model=True, seconds=0)
    assert {"experts_gpu", "pcie_pageable", "pcie_pinned", "pcie_gather"} < set(found.alone)
    assert set(found.contended["experts_cpu"]) == {"disk", "pcie_pinned", "pcie_gather"}


def test_contending_works_really_run_at_once():
    meeting, calls = threading.Barrier(2, timeout=60), []

    def work():
        calls.append(None)
        if len(calls) > 2:
            meeting.wait()
        return 1

    assert len(bandwidth.rates([work, work], 0)) == 2
    assert len(calls) == 4


def test_limits():
    assert np.isfinite(rates := list(vars(limits.LimitsGauge(1).read()).values())).all()
    assert min(rates) > 0
