"""The engine in a child process, with a fake model standing for the device."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue

import psutil
import pytest

from stoker.engine import process
from stoker.engine.process import ProcessEngine
from stoker.engine.request import Delta, Failed, Request, SamplingParams
from stoker.errors import EngineError, ModelError, RequestError
from stoker.system import children
from tests.backends.parallel.processes import all_gone, eventually
from tests.engine import in_child
from tests.support import ROOT

WAIT = 120


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr(process, "_RESTART_PAUSE_SECONDS", 0)


@pytest.fixture
def engine():
    with closing(ProcessEngine(in_child.load)) as engine:
        yield engine


def start(engine, name="a", adapter=-1, **params):
    events = SimpleQueue()
    params = SamplingParams(**{"seed": 1, "max_tokens": 6} | params)
    engine.submit(Request(name, [0, 1, 2] * 5, params, adapter), events.put)
    return events


def reply(engine, **params):
    events, steps = start(engine, **params), []
    while sum(bool(step[-1]) for step in steps) < params.get("n", 1):
        event = events.get(timeout=WAIT)
        assert not isinstance(event, Failed), event
        if isinstance(event, Delta):
            steps.append((event.choice_index, event.token_id, event.text, event.logprob, event.finish_reason))
    return steps


def test_it_does_what_an_engine_on_a_thread_does(caplog):
    shown = []

    @contextmanager
    def progress(stage, total):
        shown.append((stage, total))
        yield shown.append
        shown.append("end")

    caplog.set_level(logging.INFO, "stoker")
    with closing(ProcessEngine(in_child.load, progress)) as engine, closing(in_child.new_engine()) as local:
        assert (shown, caplog.messages) == ([("Loading", 5), 2, 3, "end"], ["Loaded 100%"])
        assert engine.extras == engine.pid != os.getpid()
        assert (engine.max_model_len, engine.vocab_size) == (local.max_model_len, local.vocab_size)
        assert reply(engine, n=3, logprobs=0) == reply(local, n=3, logprobs=0)
        with pytest.raises(RequestError, match="temperature"):
            start(engine, temperature=-1)

        eventually(lambda: engine.stats().generated_tokens == 18 and engine.stats().cache_idle_bytes)
        engine.flush_cache()
        assert engine.stats().cache_idle_bytes == 0

        start(engine, max_tokens=9000).get(timeout=WAIT)
        assert "already running" in start(engine).get(timeout=WAIT).message
        engine.abort("a")
        assert len(reply(engine)) == 6  # under the same id, with none of the aborted one's events
        child = psutil.Process(engine.pid)
    assert all_gone([child])
    with pytest.raises(EngineError, match="closed"):
        start(engine)


@pytest.mark.parametrize(("fault", "cause"), [(in_child.SEGFAULT, "signal 11"), (in_child.POISON, "illegal address")])
def test_a_death_fails_the_requests_and_is_followed_by_a_restart(engine, caplog, fault, cause):
    expected, first = reply(engine), engine.pid
    seen = SimpleQueue()
    engine.submit(Request("b", [1], SamplingParams(), fault), lambda event: seen.put((event, engine.healthy)))
    event, healthy = seen.get(timeout=WAIT)
    assert cause in event.message
    assert not healthy
    eventually(lambda: engine.healthy)
    assert engine.pid != first
    assert reply(engine) == expected
    assert sum("restarting it (1 of 3)" in line for line in caplog.messages) == 1


def test_restarts_are_bounded(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(process, "_RESTARTS", 2)
    with closing(ProcessEngine(partial(in_child.load_unless, tmp_path / "broken"))) as engine:
        (tmp_path / "broken").touch()
        os.kill(engine.pid, signal.SIGKILL)
        eventually(lambda: "stays down" in caplog.text)
        assert len(caplog.messages) == 3
        assert not engine.healthy
        with pytest.raises(EngineError, match="truncated; it was restarted 2 times"):
            start(engine)


def test_closing_does_not_wait_for_a_stuck_step(engine, caplog, monkeypatch):
    monkeypatch.setattr(process, "_CLOSE_SECONDS", 0.1)
    events, child = start(engine, adapter=in_child.HANG), psutil.Process(engine.pid)
    eventually(lambda: "hanging" in caplog.messages)
    engine.close()
    assert events.get(timeout=WAIT) == Failed("the engine was closed")
    assert all_gone([child])


def test_load_errors_arrive_as_they_were_raised(tmp_path):
    with pytest.raises(ModelError, match=r"^the file is truncated$"):
        ProcessEngine(partial(in_child.load_unless, tmp_path))
    with pytest.raises(EngineError, match=r"^the model failed to load: KeyError\('engine'\)$"):
        ProcessEngine(in_child.load_wrongly)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_needs_no_main_guard_and_leaves_no_process(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(
        f"import signal, sys; sys.path.append({str(ROOT)!r})\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from stoker.engine.process import ProcessEngine\n"
        "from tests.engine import in_child\n"
        "ProcessEngine(in_child.load_for_ever)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(ending)
    eventually(lambda: all_gone([child]))


def test_a_stopped_child_turns_unhealthy_and_is_replaced(monkeypatch):
    monkeypatch.setattr(children, "_LOOK_SECONDS", 0.4)
    with closing(ProcessEngine(in_child.load)) as engine:
        expected, stopped = reply(engine), psutil.Process(engine.pid)
        stopped.suspend()
        events = start(engine)
        eventually(lambda: not engine.healthy)
        assert events.get(timeout=WAIT) == Failed("the engine's process hung, and was killed")
        eventually(lambda: engine.healthy)
        assert all_gone([stopped]) and reply(engine) == expected


def test_a_step_that_never_ends_ends_its_process():
    with closing(ProcessEngine(in_child.load_impatiently)) as engine:
        assert start(engine, adapter=in_child.HANG).get(timeout=WAIT) == Failed("a step of the engine hung")
