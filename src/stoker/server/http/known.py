"""Every field of a request is honoured, harmless or refused. One that no list knows gets a line in the log."""

import logging
import re
from collections.abc import Iterator, Mapping

import msgspec

from stoker.errors import RequestError
from stoker.server.http.bodies import Json

logger = logging.getLogger("stoker")

MOST_LINES = 256
_warned: set[str] = set()


class Fields:
    """The fields of an object in a request, or of each object in a list. Names are separated by spaces.

    The fields of `structs` are honoured, and so are those in `inner`, whose own fields are listed in turn. Each of
    `refused` comes with the values, beyond null, false and the empty ones, at which it changes nothing, and `instead`
    may say what to use. `noted` ones are harmless, but a client may expect more of them, so each has a line for the
    log. An object whose `type` matches `whole` is its reader's to refuse, leave out or show as it is.
    """

    def __init__(
        self,
        *structs: type[msgspec.Struct],
        honoured: str = "",
        harmless: str = "",
        refused: Mapping[str, tuple[object, ...]] | None = None,
        instead: Mapping[str, str] | None = None,
        noted: Mapping[str, str] | None = None,
        whole: str | None = None,
        **inner: "Fields",
    ) -> None:
        self.honoured = {*honoured.split(), *inner, *(name for each in structs for name in each.__struct_fields__)}
        self._noted = noted or {}
        self.harmless = {*harmless.split(), *self._noted}
        self.refused, self.inner = dict(refused or {}), inner
        self._instead, self._whole = instead or {}, whole

    def takes_whole(self, kind: object) -> bool:
        return bool(self._whole and isinstance(kind, str) and re.fullmatch(self._whole, kind))

    def check(self, body: Json) -> None:
        for path in dict.fromkeys(re.sub(r"\[\d+\]", "[]", each[:200]) for each in self._unknown(body, "")):
            warn_once(f"the request field {path!r:.100} is unknown, and is ignored")

    def _unknown(self, given: Json, prefix: str) -> Iterator[str]:
        """Raises at a refused field."""
        if self.takes_whole(given.get("type")):
            return
        for name, value in given.items():
            if name in self.refused:
                if value and value not in self.refused[name]:
                    hint = f"; use {self._instead[name]}" if name in self._instead else ""
                    raise RequestError(f"{prefix}{name} is not supported{hint}", prefix + name, "unsupported_parameter")
            elif name in self.inner:
                for place, each in _objects(value):
                    yield from self.inner[name]._unknown(each, f"{prefix}{name}{place}.")
            elif value and name in self._noted:
                warn_once(self._noted[name])
            elif value is not None and name not in self.honoured and name not in self.harmless:
                yield prefix + name


def _objects(value: object) -> list[tuple[str, Json]]:
    if isinstance(value, list):
        return [(f"[{index}]", each) for index, each in enumerate(value) if isinstance(each, dict)]
    return [("", value)] if isinstance(value, dict) else []


def warn_once(message: str) -> None:
    """For what an agent sends with every request, so that to refuse it would shut the agent out."""
    if message not in _warned and len(_warned) < MOST_LINES:
        _warned.add(message)
        last = f". After these {MOST_LINES} warnings of ignored input there will be no more"
        logger.warning("%s%s", message, last if len(_warned) == MOST_LINES else "")
