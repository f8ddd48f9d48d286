"""Each part of the examination has a process, so one that hangs or spoils its CUDA context costs only itself."""

import os
import pickle
import select
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from stoker.errors import StokerError
from stoker.system.children import Child, ChildError, Link
from stoker.tools.doctor.finding import Finding, Status

_MORE_TIME = "Run it again: compiled kernels are kept, so the next run gets further. If it stops here again, it hangs."


@dataclass(frozen=True)
class Part:
    """`findings` is pickled."""

    topic: str
    findings: Callable[[], Iterable[Finding]]


def run_apart(parts: Iterable[Part], deadline: float, at_once: int = 1) -> Iterator[Finding]:
    """`deadline` is on `time.monotonic`'s clock."""
    waiting = deque(parts)
    running: dict[socket.socket, tuple[Part, Child]] = {}
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            if waiting and len(running) < at_once:
                child = Child("its process", _report, part := waiting.popleft(), callers_code=True)
                running[child.link.socket] = part, child
                continue
            for ready in select.select(list(running), [], [], left)[0]:
                part, child = running[ready]
                try:
                    yield pickle.loads(child.ask())
                except ChildError as error:
                    del running[ready]
                    if child.status:
                        yield Finding(part.topic, str(error), Status.FAILED)
        for part in (*(part for part, _ in running.values()), *waiting):
            yield Finding(part.topic, "did not finish in time", Status.FAILED, _MORE_TIME)
    finally:
        for _, child in running.values():
            child.stop(patience=5)


def failure(topic: str, error: Exception, what: str = "") -> Finding:
    """An error that was not foreseen also leaves its traceback on stderr."""
    if not isinstance(error, StokerError):
        traceback.print_exception(error)
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return Finding(topic, f"{what}: {cause}" if what else cause, Status.FAILED)


def _report(link: Link, part: Part) -> None:
    os.dup2(2, 1)  # a library's chatter must not get into the report
    try:
        for finding in part.findings():
            link.send(pickle.dumps(finding))
    except Exception as error:
        link.send(pickle.dumps(failure(part.topic, error)))
    os._exit(0)  # tearing down a spoilt context can hang
