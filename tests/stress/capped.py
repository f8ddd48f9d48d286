"""A server under limits on its memory and its open files, and the processes that it has started."""

import signal
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.process import serving
from tests.stress.rig import QUIET

MOST_BYTES, MOST_FILES = 2 << 30, 1024
# What a child's command line holds.
RENDERER, TOWER, ENGINE, RANK = "chat template", "vision tower", "stoker.engine.process_host", "stoker.llm.workers"
_CGROUPS = Path("/sys/fs/cgroup")


class Server:
    def __init__(self, address, process, cgroup):
        self.address, self.process, self.cgroup = address, process, cgroup
        self.peak = 0  # resident bytes, with its children's
        self._root, self._seen = psutil.Process(process.pid), set()

    def children(self, role=""):
        """Its living descendants. psutil will not signal one whose id has passed to another process."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in self._root.children(recursive=True):
                self._seen.add(child)
                with suppress(psutil.NoSuchProcess):
                    found += [child] * (is_alive(child) and role in " ".join(child.cmdline()))
        return found

    def survivors(self):
        """It and its children, even those that have outlived it."""
        return [each for each in (self._root, *self._seen.copy()) if is_alive(each)]

    @property
    def kills_for_memory(self):
        files = [self.cgroup / name for name in ("memory.events", "memory.oom_control")] if self.cgroup else []
        lines = [line.split() for file in files if file.exists() for line in file.read_text().splitlines()]
        return sum(int(count) for name, count in lines if name == "oom_kill")

    def watch_memory(self, done):
        while not done.wait(0.2):
            resident = 0
            for each in (self._root, *self.children()):
                with suppress(psutil.NoSuchProcess):
                    resident += each.memory_info().rss
            self.peak = max(self.peak, resident)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send_signal(processes, number):
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@contextmanager
def capped_server(*arguments):
    with _memory_cgroup() as cgroup:
        joining = f"echo $$ > '{cgroup}/cgroup.procs' && " if cgroup else ""
        launcher = "sh", "-c", f'{joining}ulimit -n {MOST_FILES} && exec "$@"', "sh"
        with serving(*arguments, *QUIET, launcher=launcher) as (url, process):
            server, done = Server(url.removeprefix("http://"), process, cgroup), threading.Event()
            threading.Thread(target=server.watch_memory, args=[done], daemon=True).start()
            try:
                yield server
            finally:
                done.set()
                send_signal(server.survivors(), signal.SIGKILL)


@contextmanager
def _memory_cgroup():
    """A group within this process's own, or None where that is not allowed."""
    with ExitStack() as stack:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if not (limit := {"memory": "memory.limit_in_bytes", "": "memory.max"}.get(controller)):
                continue
            parent = _CGROUPS / controller / own.lstrip("/")
            try:
                (parent / "cgroup.procs").stat()
                group = Path(tempfile.mkdtemp(prefix="stoker-soak-", dir=parent))
                stack.callback(_remove, group)
                with (group / limit).open("r+") as file:
                    file.write(str(MOST_BYTES))
            except OSError:
                continue
            yield group
            return
        yield None


def _remove(group):
    for _ in range(100):  # its last processes may still be dying
        with suppress(OSError):
            group.rmdir()
            return
        time.sleep(0.1)
