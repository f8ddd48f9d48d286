"""Each part of the examination has a process, so one that hangs or spoils its CUDA context costs only itself."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from stoker.errors import StokerError
from stoker.tools.doctor.finding import Finding, Status

_MORE_TIME = "Run it again: compiled kernels are kept, so the next run gets further. If it stops here again, it hangs."


@dataclass(frozen=True)
class Part:
    """`findings` is pickled."""

    topic: str
    findings: Callable[[], Iterable[Finding]]


def run_apart(parts: Iterable[Part], deadline: float, at_once: int = 1) -> Iterator[Finding]:
    """`deadline` is on `time.monotonic`'s clock."""
    context, waiting = multiprocessing.get_context("spawn"), deque(parts)
    running: dict[Connection, tuple[Part, BaseProcess]] = {}
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            if waiting and len(running) < at_once:
                (reader, writer), part = context.Pipe(duplex=False), waiting.popleft()
                child = context.Process(target=_report, args=(part, writer), daemon=True)
                child.start()
                writer.close()
                running[reader] = part, child
                continue
            for ready in cast(list[Connection], wait(list(running), left)):
                part, process = running[ready]
                try:
                    yield ready.recv()
                except EOFError:
                    process.join()
                    del running[ready]
                    if code := process.exitcode:
                        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                        yield Finding(part.topic, f"its process died: {cause}", Status.FAILED)
        for part in (*(part for part, _ in running.values()), *waiting):
            yield Finding(part.topic, "did not finish in time", Status.FAILED, _MORE_TIME)
    finally:
        for _, process in running.values():
            process.kill()
            process.join(5)


def failure(topic: str, error: Exception, what: str = "") -> Finding:
    """An error that was not foreseen also leaves its traceback on stderr."""
    if not isinstance(error, StokerError):
        traceback.print_exception(error)
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return Finding(topic, f"{what}: {cause}" if what else cause, Status.FAILED)


def _report(part: Part, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.dup2(2, 1)  # a library's chatter must not get into the report
    try:
        for finding in part.findings():
            pipe.send(finding)
    except Exception as error:
        pipe.send(failure(part.topic, error))
    os._exit(0)  # tearing down a spoilt context can hang


def _end_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
