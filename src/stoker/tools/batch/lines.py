"""The input file: one request a line."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stoker.errors import ConfigError, RequestError
from stoker.server.http.bodies import Json, parse_object
from stoker.system.textfile import read_text

ID_PREFIX = "batch_req_"


@dataclass(frozen=True, slots=True)
class Line:
    """`id` is a digest of the content, so a result is recognised as this line's however the file is saved again."""

    id: str
    number: int
    custom_id: str | None
    data: bytes

    def parse(self) -> Json:
        return parse_object(self.data, "the line")


def name_of(content: bytes, copies: Counter[bytes]) -> str:
    """A digest. `copies` counts the contents named so far, so that equal lines get names of their own."""
    digest = hashlib.sha256(content).digest()
    copies[digest] += 1
    return hashlib.sha256(b"%b%d" % (digest, copies[digest])).hexdigest()[:32]


def read_lines(path: Path) -> list[Line]:
    """Every line that is not blank. A bad one is kept, to be answered with its error."""
    lines: list[Line] = []
    numbers: dict[str, int] = {}
    copies: Counter[bytes] = Counter()
    any_object, problem = False, ""
    for number, text in enumerate(read_text(path, keep_bad_bytes=True).split("\n"), 1):
        data = text.strip().encode(errors="surrogateescape")
        if not data:
            continue
        try:
            request = parse_object(data, f"line {number}")
        except RequestError as error:
            content, custom_id, problem = data, None, problem or f" ({error})"
        else:
            content, any_object = msgspec.json.encode(request, order="sorted"), True
            custom_id = request["custom_id"] if isinstance(request.get("custom_id"), str) else None
        if custom_id and numbers.setdefault(custom_id, number) != number:
            raise ConfigError(f"{path}: lines {numbers[custom_id]} and {number} have the same custom_id {custom_id!r}")
        lines.append(Line(ID_PREFIX + name_of(content, copies), number, custom_id, data))
    if not any_object:
        raise ConfigError(f"{path} holds no requests: it must have one JSON object on each line{problem}")
    return lines
