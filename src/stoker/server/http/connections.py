"""Clients' connections, kept from using up the process's files or from holding a reply for ever."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger("stoker")

_UNREAD_SECONDS = 600  # a slow reader may take minutes to make room in the kernel's buffer
_STALLED_SECONDS = 10  # without reading, after which a client that is owed bytes may have to make way
_QUIET_SECONDS = 60  # between warnings


class Crowd:
    """At `most` connections, the one that has kept the server waiting longest makes way for a new one."""

    def __init__(self, most: int) -> None:
        self._most, self._warned_at = most, -math.inf
        self._members: OrderedDict[Connection, None] = OrderedDict()  # the longest silent first

    def join(self, connection: "Connection") -> None:
        self._members[connection] = None
        if len(self._members) <= self._most:
            return
        leaving = next(each for each in self._members if each.keeps_waiting)  # the newest has sent nothing yet
        self.leave(leaving)
        leaving.transport.abort()
        if time.monotonic() - self._warned_at > _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%d connections are open, so idle ones are being closed; `ulimit -n` sets the most", self._most)

    def heard(self, connection: "Connection") -> None:
        if connection in self._members:
            self._members.move_to_end(connection)

    def leave(self, connection: "Connection") -> None:
        self._members.pop(connection, None)


class Connection(HttpToolsProtocol):
    """uvicorn has no limit that closes an idle connection rather than refuse a new one, and no deadline for writing."""

    def __init__(self, *arguments: Any, crowd: Crowd, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._crowd = crowd
        self._unread: asyncio.TimerHandle | None = None
        self._unsent, self._unsent_since = 0, 0.0

    @property
    def keeps_waiting(self) -> bool:
        """Whether the next move is the client's: to send a request or the rest of one, or to go on reading."""
        if self.transport.get_write_buffer_size():  # closing it would cut a reply short
            return self._seconds_unread() >= _STALLED_SECONDS
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._crowd.join(self)

    def data_received(self, data: bytes) -> None:
        self._crowd.heard(self)
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unsent, self._unsent_since = self.transport.get_write_buffer_size(), time.monotonic()
        self._unread = self.loop.call_later(_UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._crowd.leave(self)
        self._stop_waiting()
        if self.timeout_keep_alive_task:  # after a reset, uvicorn leaves it to hold the last request until it fires
            self.timeout_keep_alive_task.cancel()
        super().connection_lost(exc)

    def _seconds_unread(self) -> float:
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._unsent_since = unsent, time.monotonic()
        return time.monotonic() - self._unsent_since

    def _stop_waiting(self) -> None:
        if self._unread:
            self._unread.cancel()
            self._unread = None
