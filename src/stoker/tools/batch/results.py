"""The output file, which is also the only record of what has been done."""

from collections.abc import Sequence, Set
from os.path import normpath
from pathlib import Path

import msgspec

from stoker.server.http.bodies import Json
from stoker.system.journal import Journal
from stoker.tools.batch.lines import ID_PREFIX, Line

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Results(Journal):
    """Appends one line for each request. Opening checks what is there, and drops a last line that a kill tore."""

    def __init__(self, path: Path, expected_ids: Set[str], model_names: Sequence[str]) -> None:
        self.done: set[str] = set()
        self.failed = 0
        self._expected_ids = expected_ids
        self._model_names = set(map(normpath, model_names))  # ./model/ is model
        super().__init__(path)

    def add(self, line: Line, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._append(msgspec.json.encode(result) + b"\n")
        self._count(result)

    def _resume(self) -> None:
        for number, result in self._objects(_LINE_START, "a batch result"):
            match result:
                case {"response": {"body": {"model": model}}} if normpath(str(model)) not in self._model_names:
                    raise self._foreign(number, f"was answered by another model, {model!r}")
                case {"id": str(line_id)} if line_id in self._expected_ids:
                    self._count(result)
                case _:
                    raise self._foreign(number, "answers no request in this input")

    def _count(self, result: Json) -> None:
        self.done.add(result["id"])
        self.failed += result.get("error") is not None
