"""The links between rank 0 and the other ranks, on this host or on others."""

import logging
import socket
import threading
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from stoker.backends.parallel import messages
from stoker.backends.parallel.terms import difference
from stoker.errors import ConfigError, EngineError
from stoker.system.children import Child, Link, give_up

log = logging.getLogger("stoker")
LOOPBACK = "127.0.0.1"
JOIN_SECONDS = 1800
LONGEST_ORDER, LONGEST_REPLY = 1 << 32, 1 << 16
_HELLO_SECONDS = 5
_DYING_SECONDS = 0.25
_CLOSE_SECONDS = 5.0


def listen(address: str, port: int) -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen for other ranks at {address}:{port}: {error.strerror}") from None


def admit(listener: socket.socket, ranks: range, identity: Mapping[str, str]) -> Iterator[tuple[messages.Hello, Link]]:
    """Until each of `ranks` has come. A host that differs is turned away, and may be started again."""
    missing, deadline = set(ranks), time.monotonic() + JOIN_SECONDS
    log.info("Ranks    waiting at %s:%d for the other hosts", *listener.getsockname()[:2])
    while missing:
        listener.settimeout(max(0.001, deadline - time.monotonic()))
        try:
            connection, (host, *_) = listener.accept()
        except TimeoutError:
            raise ConfigError(f"rank {min(missing)} has not joined after {JOIN_SECONDS // 60} minutes") from None
        connection.settimeout(_HELLO_SECONDS)
        link = Link(connection)
        hello = _hello(link)
        if hello is None or (reason := _objection(hello, identity, missing)):
            reason = "it is not a rank of this version of stoker" if hello is None else reason
            log.warning("Refused %s: %s", host, reason)
            link.send(messages.encode(messages.Refusal(str(reason))))
            link.close()
            continue
        missing.remove(hello.rank)
        yield hello, Link.over_tcp(connection)


def dial(address: str, port: int) -> Link:
    """Hosts may be started in any order."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return Link.over_tcp(socket.create_connection((address, port), _HELLO_SECONDS))
        except OSError as error:
            unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
            if unknown or time.monotonic() > deadline:
                raise ConfigError(f"cannot reach host 0 at {address}:{port}: {error}") from None
        time.sleep(0.25)


def _hello(link: Link) -> messages.Hello | None:
    try:
        message = messages.decode_reply(link.receive(LONGEST_REPLY) or b"")
    except msgspec.DecodeError:
        return None
    return message if isinstance(message, messages.Hello) else None


def _objection(hello: messages.Hello, identity: Mapping[str, str], missing: Container[int]) -> str | None:
    taken = f"rank {hello.rank} is taken; give each host its own --node-rank"
    return difference(identity, hello.identity, hello.rank) or (None if hello.rank in missing else taken)


class Followers:
    """Rank 0's links to the other ranks. A thread reads each, so a death is noticed even inside a collective."""

    def __init__(self) -> None:
        self._links: list[Link] = []
        self._children: list[Child] = []
        self._replies: SimpleQueue[tuple[int, messages.Reply] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def add(self, rank: int, link: Link, child: Child | None = None) -> None:
        self._links.append(link)
        if child:
            child.awaited = True  # for good, since any collective would wait for it
            self._children.append(child)
        threading.Thread(target=self._read, args=(rank, link, child), name=f"stoker-rank-{rank}", daemon=True).start()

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
        for child in self._children:
            child.stop(_CLOSE_SECONDS)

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

    def _read(self, rank: int, link: Link, child: Child | None) -> None:
        with suppress(msgspec.DecodeError):
            while data := link.receive(LONGEST_REPLY):
                reply = messages.decode_reply(data)
                if isinstance(reply, messages.Done) and reply.failure == "fatal":
                    self.fail(f"rank {rank} failed: {reply.text}")
                    return
                self._replies.put((rank, reply))
        died = child and not self._failure and child.ended.wait(_DYING_SECONDS)
        self.fail(child.ending if child and died else f"rank {rank} was lost")
