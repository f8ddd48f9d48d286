"""A kill, or more processes, must not change the result."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from accelerate import PartialState

from stoker.errors import ConfigError
from stoker.tune.trainer import Optimizer
from tests.tune.tasks import adapter_weights, events, read_lines, run

# Over two epochs, with shuffled options and batches of odd size.
OPTIONS = {"steps": 8, "batch_size": 7, "save_every": 3, "dev_passes": 2, "shuffle_options": True}
OPTIONS |= {"objective": "pointer", "learning_rate": 1e-3}
FORK = multiprocessing.get_context("fork")  # a fresh process would spend ten seconds on imports


@pytest.fixture(scope="module")
def whole(base, files, tmp_path_factory):
    return run(base, files[0], tmp_path_factory.mktemp("whole"), files[1], **OPTIONS)


def exit_codes(*tasks):
    processes = [FORK.Process(target=task) for task in tasks]
    try:
        for each in processes:
            each.start()
        for each in processes:
            each.join(120)
        return [each.exitcode for each in processes]
    finally:
        for each in processes:
            each.kill()


def log_without_times(output):
    return [each | {"seconds": None} for each in read_lines(output / "metrics.jsonl")]


def test_a_killed_run_resumes_to_the_same_weights(base, files, whole, tmp_path, caplog):
    def run_until_killed():
        apply, steps = Optimizer.apply, iter(range(99))
        Optimizer.apply = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 7 else apply(*given)
        run(base, files[0], tmp_path, files[1], **OPTIONS)

    assert exit_codes(run_until_killed) == [-signal.SIGKILL]
    assert len(events(tmp_path)) == 7
    assert not (tmp_path / "adapter_config.json").exists()
    with pytest.raises(ConfigError, match="unfinished run with another seed"):
        run(base, files[0], tmp_path, files[1], **OPTIONS, seed=1)

    with caplog.at_level("INFO", "stoker"):
        run(base, files[0], tmp_path, files[1], **OPTIONS)
    assert "Resuming after step 6" in caplog.text
    assert log_without_times(tmp_path) == log_without_times(whole.output)
    for name in ("adapter_model.safetensors", "head.pt", "decisions.json"):
        assert (tmp_path / name).read_bytes() == (whole.output / name).read_bytes()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_trained_alike(output, other):
    for kind, field in (("step", "loss"), ("step", "grad_norm"), ("dev", "uncalibrated_nll")):
        ours, theirs = ([each[field] for each in events(folder, kind)] for folder in (output, other))
        assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(adapter_weights(output), adapter_weights(other), atol=2e-5, rtol=0)


def test_two_processes_train_as_one_does(base, files, whole, tmp_path):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def member(rank):
        os.environ.update(place, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        PartialState._reset_state()
        run(base, files[0], tmp_path, files[1], **OPTIONS)
        assert PartialState().num_processes == 2

    assert exit_codes(lambda: member("0"), lambda: member("1")) == [0, 0]
    assert_trained_alike(tmp_path, whole.output)


@pytest.mark.slow
def test_the_command_runs_under_a_launcher(base, files, whole, tmp_path):
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in OPTIONS.items()]
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", free_port()]
    command = ["-m", "stoker", "tune", base, files[0], "--dev", files[1], "-o", tmp_path, "--device=cpu", *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-m", *launcher, *command], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Tuning: 100%") == 1
    assert "tokens/s" in done.stderr
    assert_trained_alike(tmp_path, whole.output)
