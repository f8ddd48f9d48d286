"""One life of an engine's process, as its parent sees it."""

import logging
import os
import pickle
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from stoker.engine import process_messages as messages
from stoker.engine.process_link import how_it_ended, spawn
from stoker.errors import EngineError
from stoker.system.progress import Advance, Progress

log = logging.getLogger("stoker")

_DYING_SECONDS = 1.0


class Child:
    def __init__(self, start: messages.Start) -> None:
        first = pickle.dumps(start)
        self._process, self._link = spawn("stoker.engine.process_host", own_session=True)
        self.pid = self._process.pid
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(first)
        self._ending, self._gone = threading.Lock(), False
        threading.Thread(target=self._write, name="stoker-submitter", daemon=True).start()

    def post(self, message: messages.Submit | messages.Call | None) -> None:
        """Never waits for the child. None asks it to close."""
        self._outbox.put(pickle.dumps(message))

    def receive(self) -> messages.Report:
        """Passes on its log lines. If the process has died, the report says how."""
        if (data := self._link.receive()) is None:
            status = self.end(_DYING_SECONDS)
            return messages.Report([], [], None, EngineError(f"the engine's process {how_it_ended(status)}"))
        report: messages.Report = pickle.loads(data)
        for note in report.notes:
            if isinstance(note, messages.Logged):
                log.log(note.level, "%s", note.text)
        return report

    def wait_until_ready(self, progress: Progress) -> tuple[messages.Ready, messages.Report]:
        advances: list[Advance] = []
        with ExitStack() as stage:
            while True:
                report = self.receive()
                if report.ended:
                    raise report.ended
                for note in report.notes:
                    match note:
                        case messages.Stage(name, total):
                            advances.append(stage.enter_context(progress(name, total)))
                        case messages.Advanced(None):
                            stage.close()
                        case messages.Advanced(int(amount)):
                            advances[-1](amount)
                        case messages.Ready():
                            return note, report

    def end(self, patience: float = 0.0) -> int:
        """Waits that long for it to exit, then kills it and all that it started. Returns its status."""
        with self._ending:
            if not self._gone:
                try:
                    with suppress(subprocess.TimeoutExpired):
                        self._process.wait(patience)
                finally:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(self.pid, signal.SIGKILL)
                    self._gone = True
                    self._outbox.put(None)
                    self._link.close()
            return self._process.wait()

    def _write(self) -> None:
        while message := self._outbox.get():
            self._link.send(message)
