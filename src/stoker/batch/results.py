"""The output file, which is also the only record of what has been done."""

import codecs
import fcntl
import os
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

import msgspec

from stoker.batch.lines import ID_PREFIX, Line
from stoker.errors import ConfigError, RequestError
from stoker.server.bodies import Json, parse_object

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Results:
    """Appends one line for each request. Opening checks what is there, and drops a last line that a kill tore."""

    def __init__(self, path: Path, expected_ids: Set[str], model_names: Sequence[str]) -> None:
        self.done: set[str] = set()
        self.failed = 0
        self._path = path
        self._expected_ids = expected_ids
        self._model_names = model_names
        with self._explaining_failure():
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                if path.is_file():
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._resume()
            except BaseException:
                self.close()
                raise

    def add(self, line: Line, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        data = msgspec.json.encode(result) + b"\n"
        with self._explaining_failure():
            while data:
                data = data[os.write(self._descriptor, data) :]
        self._count(result)

    def close(self) -> None:
        os.close(self._descriptor)

    def _resume(self) -> None:
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                data, whole = raw.removeprefix(codecs.BOM_UTF8).strip(), raw.endswith(b"\n")
                if not data:
                    continue
                try:
                    result = parse_object(data)
                except RequestError:
                    if whole or not _LINE_START.startswith(data[: len(_LINE_START)]):
                        raise self._foreign(number, "is not a batch result") from None
                    os.ftruncate(self._descriptor, file.tell() - len(raw))
                    return
                self._recognise(result, number)
                if not whole:
                    os.write(self._descriptor, b"\n")
                    return

    def _recognise(self, result: Json, number: int) -> None:
        match result:
            case {"response": {"body": {"model": model}}} if model not in self._model_names:
                raise self._foreign(number, f"was answered by another model, {model!r}")
            case {"id": str(line_id)} if line_id in self._expected_ids:
                self._count(result)
            case _:
                raise self._foreign(number, "answers no request in this input")

    def _count(self, result: Json) -> None:
        self.done.add(result["id"])
        self.failed += result.get("error") is not None

    def _foreign(self, number: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {number} {problem}; choose another output file, or remove that line")

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise ConfigError(f"another batch is writing to {self._path}") from None
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None
