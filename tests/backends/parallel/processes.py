"""Watching processes that a test has started."""

import time
from contextlib import suppress

import psutil


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def all_gone(processes):
    """A container may have nobody to reap orphans, so a zombie counts as gone."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
