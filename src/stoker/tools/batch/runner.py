"""Keeps the engine fed from a batch's lines, and records each answer as it comes."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

from stoker.errors import EngineError, RequestError
from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import for_tenant
from stoker.server.http.errors import describe
from stoker.server.protocols.openai.routes import ROUTES
from stoker.tools.batch.lines import Line
from stoker.tools.batch.results import Results


class Runner:
    def __init__(self, model: Model, results: Results, on_result: Callable[[], None]) -> None:
        self._model = model
        self._results = results
        self._on_result = on_result
        self._running: dict[Line, tuple[Exchange, ExitStack]] = {}
        self._ended: SimpleQueue[Line] = SimpleQueue()
        self._warned_of_model = False

    def run(self, lines: Iterable[Line], at_once: int) -> None:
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
        if not isinstance(url, str) or url not in ROUTES:
            raise RequestError(f"url must be {' or '.join(ROUTES)}", "url")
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
        return ROUTES[url](*for_tenant(self._model, body))

    def _finish_one(self) -> None:
        line = self._ended.get()
        exchange, running = self._running.pop(line)
        running.close()
        try:
            answer = exchange.answer()
        except EngineError as error:
            if not all(engine.healthy for engine in self._model.engines):
                raise  # No fault of the line's, so it is left for the next run.
            self._record_failure(line, error)
        else:
            self._results.add(line, {"status_code": 200, "request_id": exchange.job.id, "body": answer}, None)
            self._on_result()

    def _record_failure(self, line: Line, error: Exception) -> None:
        status, body = describe(error)
        detail = body["error"]
        summary = {"code": detail["code"] or detail["type"], "message": f"line {line.number}: {detail['message']}"}
        self._results.add(line, {"status_code": status, "request_id": line.id, "body": body}, summary)
        self._on_result()
