"""Rank 0's links to the other ranks. A thread reads each, so a death is noticed while idle or inside a collective."""

import subprocess
import threading
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from stoker.backends.parallel import messages
from stoker.backends.parallel.network import LONGEST_REPLY
from stoker.engine.process_host import give_up
from stoker.engine.process_link import Link, how_it_ended
from stoker.errors import EngineError

_DYING_SECONDS = 0.25
_CLOSE_SECONDS = 5.0


class Followers:
    def __init__(self) -> None:
        self._links: list[Link] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._replies: SimpleQueue[tuple[int, messages.Reply] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def add(self, rank: int, link: Link, process: subprocess.Popen[bytes] | None = None) -> None:
        self._links.append(link)
        self._processes += [process] if process else []
        threading.Thread(target=self._read, args=(rank, link, process), name=f"stoker-rank-{rank}", daemon=True).start()

    def send(self, order: messages.Order) -> None:
        self._raise_if_failed()
        data = messages.encode(order)
        for link in self._links:
            link.send(data)

    def gather(self) -> dict[int, messages.Reply]:
        """The next reply of each rank."""
        replies: dict[int, messages.Reply] = {}
        while len(replies) < len(self._links):
            self._raise_if_failed()
            if reply := self._replies.get():
                replies[reply[0]] = reply[1]
        return replies

    def fail(self, reason: str) -> EngineError:
        """Hangs up on every rank, which ends them. The error has the first reason that was given."""
        if self._set_failure(reason):
            give_up(reason)
            self._hang_up()
        return EngineError(self._failure)

    def close(self, *, for_good: bool = True) -> None:
        """Unless it is for good, other hosts will try to join again."""
        if self._set_failure("the engine was closed") and for_good:
            for link in self._links:
                link.send(messages.encode(messages.Stop()))
        self._hang_up()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSE_SECONDS)
            process.kill()
            process.wait()

    def _set_failure(self, reason: str) -> bool:
        with self._lock:
            first, self._failure = self._failure is None, self._failure or reason
        return first

    def _hang_up(self) -> None:
        self._replies.put(None)
        for link in self._links:
            link.close()

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise EngineError(self._failure)

    def _read(self, rank: int, link: Link, process: subprocess.Popen[bytes] | None) -> None:
        with suppress(msgspec.DecodeError):
            while data := link.receive(LONGEST_REPLY):
                reply = messages.decode_reply(data)
                if isinstance(reply, messages.Done) and reply.failure == "fatal":
                    self.fail(f"rank {rank} failed: {reply.text}")
                    return
                self._replies.put((rank, reply))
        how = "was lost"
        if process and not self._failure:
            with suppress(subprocess.TimeoutExpired):
                how = how_it_ended(process.wait(_DYING_SECONDS))
        self.fail(f"rank {rank} {how}")
