"""Files of requests in OpenAI's batch format, run to a file of results that is also the record of what is done."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os.path import normpath
from pathlib import Path
from queue import SimpleQueue

import msgspec

from stoker.checkpoint.identity import find_identity
from stoker.config import Config
from stoker.errors import ConfigError, DeadEndError, EngineError, InvalidReplyError, ModelError, RequestError
from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json, for_tenant, parse_object
from stoker.server.http.errors import describe
from stoker.server.protocols.openai import chat, completions, embeddings
from stoker.system.journal import Journal, check_distinct, name_of
from stoker.system.textfile import read_text

ID_PREFIX = "batch_req_"
_IDENTITY = "model_identity"
_LINE_START = b'{"id":"' + ID_PREFIX.encode()


@dataclass(frozen=True, slots=True)
class Line:
    """`id` is a digest of the content, so a result is recognised as this line's however the file is saved again."""

    id: str
    number: int
    custom_id: str | None
    data: bytes

    def parse(self) -> Json:
        return parse_object(self.data, "the line")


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


class Results(Journal):
    """Appends one line for each request. Opening checks what is there, and drops a last line that a kill tore."""

    def __init__(self, path: Path, expected_ids: Set[str], config: Config) -> None:
        self.done: set[str] = set()
        self.failed = 0
        self._expected_ids = expected_ids
        self._model_names = set(map(normpath, [config.model, *config.adapters]))  # ./model/ is model
        self._config, self._identity = config, ""
        super().__init__(path, "batch")

    def add(self, line: Line, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._append(msgspec.json.encode(result | {_IDENTITY: self._identity}) + b"\n")
        self._count(result)

    def _resume(self) -> None:
        identities: dict[str, int] = {}  # with the first line of each
        for number, result in self._objects(_LINE_START, "a batch result"):
            match result:
                case {"response": {"body": {"model": model}}} if normpath(str(model)) not in self._model_names:
                    raise self._foreign(number, f"was answered by another model, {model!r}")
                case {"id": str(line_id)} if line_id in self._expected_ids:
                    self._count(result)
                    identities.setdefault(str(result.get(_IDENTITY, "")), number)
                case _:
                    raise self._foreign(number, "answers no request in this input")
        try:
            self._identity = find_identity(self._config)
        except ModelError:
            if self.done == self._expected_ids:  # a finished batch needs no model
                return
            raise
        for identity, number in identities.items():
            if identity not in (self._identity, ""):  # 0.1.0 recorded none
                raise self._foreign(number, "was answered by another model, quantisation, adapter or template")

    def _count(self, result: Json) -> None:
        self.done.add(result["id"])
        self.failed += result.get("error") is not None


class BatchRunner:
    def __init__(self, model: Model, results: Results, on_result: Callable[[], None], offline: bool) -> None:
        self._routes: dict[str, Callable[[Model, Json], Exchange]] = {
            "/v1/chat/completions": chat.prepare,
            "/v1/completions": completions.prepare,
            "/v1/embeddings": partial(embeddings.prepare, offline=offline),
        }
        self._model = model
        self._results = results
        self._on_result = on_result
        self._running: dict[Line, tuple[Exchange, ExitStack]] = {}
        self._ended: SimpleQueue[Line] = SimpleQueue()
        self._warned_of_model = False
        self._faults: dict[Line, EngineError] = {}  # no fault of the line's, so never a result

    def run(self, lines: Iterable[Line], at_once: int) -> None:
        """A line that meets a fault is tried once more, and then left for the next run."""
        self._run(lines, at_once)
        again, self._faults = list(self._faults), {}
        self._run(again, at_once)
        for line, error in self._faults.items():
            raise EngineError(f"line {line.number}: {error}; {len(self._faults)} are left for the next run")

    def _run(self, lines: Iterable[Line], at_once: int) -> None:
        try:
            for line in lines:
                while len(self._running) >= at_once or not self._ended.empty():
                    self._finish_one()
                self._start(line)
            while self._running:
                self._finish_one()
        finally:
            for _, running in self._running.values():
                running.close()

    def _start(self, line: Line) -> None:
        try:
            exchange = self._prepare(line)
        except RequestError as error:
            self._record_failure(line, error)
        except EngineError as error:
            self._faults[line] = error
        else:
            running = ExitStack()
            self._running[line] = exchange, running
            running.enter_context(exchange.job.running(partial(self._ended.put, line), each_event=False))

    def _prepare(self, line: Line) -> Exchange:
        request = line.parse()
        method, url, body = request.get("method") or "POST", request.get("url"), request.get("body")
        if not line.custom_id:
            raise RequestError("custom_id must be a string that is not empty", "custom_id")
        if str(method).upper() != "POST":
            raise RequestError("method must be POST", "method")
        if not isinstance(url, str) or url not in self._routes:
            raise RequestError(f"url must be {' or '.join(self._routes)}", "url")
        if not isinstance(body, dict):
            raise RequestError("body must be a JSON object", "body")
        if body.get("stream"):
            raise RequestError("stream is not supported in a batch", "stream")
        # Among adapters, a name that is not known is an error: the base's answer would pass for a fine-tune's.
        named = None if self._model.variants else body.pop("model", None)
        if named and named != self._model.name and not self._warned_of_model:
            self._warned_of_model = True
            message = "line %d asks for the model %r; every line is answered by %s"
            logging.getLogger("stoker").warning(message, line.number, named, self._model.name)
        return self._routes[url](*for_tenant(self._model, body))

    def _finish_one(self) -> None:
        line = self._ended.get()
        exchange, running = self._running.pop(line)
        running.close()
        try:
            answer = exchange.answer()
        except (DeadEndError, InvalidReplyError) as error:
            self._record_failure(line, error)
        except EngineError as error:
            if not all(engine.healthy for engine in self._model.engines):
                raise
            self._faults[line] = error
        else:
            self._results.add(line, {"status_code": 200, "request_id": exchange.job.id, "body": answer}, None)
            self._on_result()

    def _record_failure(self, line: Line, error: Exception) -> None:
        status, body = describe(error)
        detail = body["error"]
        summary = {"code": detail["code"] or detail["type"], "message": f"line {line.number}: {detail['message']}"}
        self._results.add(line, {"status_code": status, "request_id": line.id, "body": body}, summary)
        self._on_result()


class BatchFiles:
    """Both files are checked on opening, before any time goes into loading a model."""

    def __init__(self, config: Config, source: Path, output: Path) -> None:
        self._config = config
        self.lines = read_lines(source)
        check_distinct(output, source)
        self.results = Results(output, {line.id for line in self.lines}, config)
        self.pending = [line for line in self.lines if line.id not in self.results.done]

    def run(self, model: Model, on_result: Callable[[], None]) -> None:
        # Twice what can run, so that the engine always has a request waiting.
        runner = BatchRunner(model, self.results, on_result, self._config.offline)
        runner.run(self.pending, at_once=2 * self._config.sequences)

    def close(self) -> None:
        self.results.close()
