"""Any server of the System One protocol, as a decider."""

import threading
from contextlib import suppress

import httpx2

from stoker.decisions.evaluation.card import Card
from stoker.errors import ConfigError, RequestError, StokerError
from stoker.system.http import cause_of, client, server_url, shown
from stoker.system.textfile import Json

_DEFAULT_MODEL = "jev-latest"
_BUSY = (429, 503, 529)
_PAUSES = (0.5, 1, 2, 4, 8, 16, 32)
_PATIENCE_SECONDS = 3600  # thinking on a CPU can take many minutes


class RemoteDecider:
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        self._model = model or _DEFAULT_MODEL
        self._closed = threading.Event()
        self._first: Json = {}
        if not (base := server_url(url.rstrip("/").removesuffix("/systemone").removesuffix("/v1"))):
            raise ConfigError("the server's URL is not valid")
        self._http, self._shown = client(base, key, seconds=_PATIENCE_SECONDS), shown(base)

    def check(self, body: Json) -> None:
        """Only the server knows its limits."""

    def decide(self, body: Json) -> Json:
        response = self._post(body)
        for pause in _PAUSES:
            if response.status_code not in _BUSY or self._closed.wait(pause):
                break
            response = self._post(body)
        if response.status_code == 401:
            raise self._refusal(response)
        said = f"{self._shown} answered HTTP {response.status_code}: {response.text:.300}"
        if response.status_code in (400, 413, 422):
            raise RequestError(said)
        try:
            reply: Json = response.json()
            if response.status_code == 200 and all(isinstance(reply["answers"][id], dict) for id in body["questions"]):
                return self._from_one_model(reply)
        except (ValueError, KeyError, TypeError):
            pass
        raise StokerError(f"no decision came back; {said}")

    def card(self) -> Card:
        """It is empty unless the server is stoker's."""
        try:
            response = self._http.get("/v1/systemone/identity", params={"model": self._model})
        except httpx2.HTTPError as error:
            raise self._unreachable(error) from None
        if response.status_code in (401, *_BUSY):  # it may have an identity, and keys without it would not be known
            raise self._refusal(response)
        with suppress(ValueError):
            match response.json():
                case {"model": str(name), "identity": str(digest), **more}:
                    questions = given if isinstance(given := more.get("questions"), dict) else {}
                    return Card(questions, bool(more.get("target_accuracy")), [name, digest])
        return Card()

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _from_one_model(self, reply: Json) -> Json:
        """An alias may move during a run."""
        if (first := self._first.setdefault("model", now := reply.get("model"))) != now:
            raise StokerError(f"{self._shown} answered as {first!r:.80}, and then as {now!r:.80}; name one of them")
        return reply

    def _post(self, body: Json) -> httpx2.Response:
        try:
            return self._http.post("/v1/systemone", json=body | {"model": self._model})
        except httpx2.HTTPError as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: httpx2.HTTPError) -> StokerError:
        return StokerError(f"cannot reach a server at {self._shown}: {cause_of(error)}")

    def _refusal(self, response: httpx2.Response) -> StokerError:
        if response.status_code == 401:
            return StokerError(f"{self._shown} needs its API key; see --api-key")
        return StokerError(f"{self._shown} is busy (HTTP {response.status_code}); run this again")
