"""How ranks on other hosts reach rank 0."""

import logging
import socket
import time
from collections.abc import Container, Iterator, Mapping

import msgspec

from stoker.backends.parallel import messages
from stoker.backends.parallel.terms import difference
from stoker.engine.process_link import Link
from stoker.errors import ConfigError

log = logging.getLogger("stoker")

LOOPBACK = "127.0.0.1"
JOIN_SECONDS = 1800
LONGEST_ORDER, LONGEST_REPLY = 1 << 32, 1 << 16

_HELLO_SECONDS = 5
# A host that loses power closes nothing. With these it is missed within about ten seconds, idle or not.
_LIVENESS = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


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
        yield hello, _tuned(connection)


def dial(address: str, port: int) -> Link:
    """Hosts may be started in any order."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return _tuned(socket.create_connection((address, port), _HELLO_SECONDS))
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


def _tuned(connection: socket.socket) -> Link:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _LIVENESS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Link(connection)
