"""Children and their supervision, with programs that do nothing else."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from stoker.chat import renderer
from stoker.errors import StokerError
from stoker.system.children import Child, ChildError, SilenceError
from stoker.system.supervisor import Backoff, keep_running
from tests.backends.parallel.processes import all_gone, eventually

PROGRAMS = """
import os, subprocess, sys, time

def echo(link, prefix):
    print("started", flush=True)
    while message := link.receive():
        link.send(prefix + message)
    sys.exit(3)

def with_a_child(link):
    other = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    link.send(b"%d %d" % (os.getpid(), other.pid))
    time.sleep(600)
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    (tmp_path / "programs.py").write_text(PROGRAMS)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_a_child_answers_prints_and_exits_within_its_grace(programs):
    lines = []
    child = Child("the echo", "programs:echo", b"> ", output=lines.append)
    assert child.ask(b"a" * 2**20) == b"> " + b"a" * 2**20
    child.link.close()
    child.stop(grace=120)
    assert (lines, child.ending) == (["started"], "the echo exited with status 3")


def test_a_death_is_described_and_takes_the_childs_own_children(programs):
    child = Child("it", "programs:with_a_child")
    family = [psutil.Process(int(pid)) for pid in child.ask().split()]
    os.kill(child.pid, signal.SIGTERM)
    with pytest.raises(ChildError, match="it died of signal 15"):
        child.ask()
    eventually(lambda: all_gone(family))


def test_children_end_with_a_parent_that_is_killed(programs):
    code = (
        "from stoker.system.children import Child; "
        "print(Child('it', 'programs:with_a_child', callers_code=True).ask().decode(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=programs, **pipes) as parent:
        family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert len(family) == 2
    eventually(lambda: all_gone(family))


def test_the_working_folder_is_not_imported_from(programs, monkeypatch):
    monkeypatch.chdir(programs)
    lines = []
    with pytest.raises(ChildError, match="exited with status 1"):
        Child("it", "programs:echo", b"", output=lines.append).ask(b"a")
    assert "No module named 'programs'" in lines[-1]


def test_a_service_that_dies_is_asked_again_and_one_that_hangs_is_replaced(monkeypatch):
    def render():
        return renderer.render("{{ 1 + 1 }}", {})

    renderer._service.stop()
    assert render() == (True, "2")
    os.kill(renderer._service.children[-1].pid, signal.SIGKILL)
    assert render() == (True, "2")
    (stopped := psutil.Process(renderer._service.children[-1].pid)).suspend()
    with monkeypatch.context() as patch:
        patch.setattr(renderer, "_PATIENCE", 0.01)
        with pytest.raises(SilenceError, match="the chat template's process gave no answer"):
            render()
    assert all_gone([stopped])
    assert render() == (True, "2")


@pytest.mark.parametrize("gives_up", [True, False])
def test_pauses_grow_until_it_gives_up_or_is_stopped(gives_up):
    stopping, announced = threading.Event(), []

    def announce(*news):
        announced.append(news)
        if len(announced) == 3:
            stopping.set()

    def restart():
        if len(announced) == 1:
            raise StokerError("no room")

    cause = keep_running(lambda: "it died", restart, Backoff((0, 0.001), gives_up), stopping, announce)
    assert announced[:2] == [("it died", 1, 0), ("a restart failed: no room", 2, 0.001)]
    assert (cause, announced[2:]) == (("it died", []) if gives_up else (None, [("it died", 3, 0.001)]))
