"""The server's socket: reserved before the model loads, and opened to clients after."""

import ipaddress
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker.errors import ConfigError


class Listener:
    def __init__(self, host: str, port: int, on_listening: Callable[[str], None] | None = None) -> None:
        self._wanted, self._on_listening = f"{host}:{port}", on_listening
        with self._explaining_failure():
            addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
            self.socket = socket.socket(family, kind, protocol)
            try:
                self._bind(address)
            except OSError:
                self.socket.close()
                raise
        self._address, self._port = self.socket.getsockname()[:2]

    @property
    def on_loopback(self) -> bool:
        return ipaddress.ip_address(self._address).is_loopback

    @property
    def url(self) -> str:
        host = f"[{self._address}]" if ":" in self._address else self._address
        return f"http://{host}:{self._port}"

    def listen(self) -> None:
        with self._explaining_failure():
            self._allow_reuse()
            self.socket.listen(socket.SOMAXCONN)
        if self._on_listening:
            self._on_listening(self.url)

    def close(self) -> None:
        self.socket.close()

    def _bind(self, address: tuple[object, ...]) -> None:
        # Linux lets two sockets bind one port if both allow reuse and neither listens yet, so reuse is
        # only the fallback, for a port on which an earlier server's connections linger.
        try:
            self.socket.bind(address)
        except OSError:
            self._allow_reuse()
            self.socket.bind(address)

    def _allow_reuse(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not a valid host name")
            raise ConfigError(f"cannot listen on {self._wanted}: {cause}; see --host and --port") from None
