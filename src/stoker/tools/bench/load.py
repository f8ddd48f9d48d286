"""A sweep of concurrency against a server. Each client sends its next request when its last has ended."""

import asyncio
import json
import logging
import random
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import httpx2
import numpy as np

from stoker.errors import ConfigError, StokerError
from stoker.system.http import async_client, cause_of, server_url, shown
from stoker.system.progress import Advance, Progress, no_progress
from stoker.tools.bench.report import Case, Facts, Metric, Report, this_machine

Endpoint = Literal["chat", "completions"]
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
log = logging.getLogger("stoker")
TIMES = {"first_token": "Time to first token", "between_tokens": "Time between tokens", "latency": "Latency"}
PERCENTILES = (50, 90, 99)
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
# Each is one token in common vocabularies.
WORDS = "time water house light small river night people work city story road green music paper world"


class FailedRequestError(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(" ".join(cause.split())[:160])
        self.status = status


@dataclass
class Reply:
    """Times are seconds since it was sent. `arrivals` has one for each chunk that carried text."""

    arrivals: list[float] = field(default_factory=list)
    latency: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))


@dataclass
class Client:
    http: httpx2.AsyncClient
    model: str
    endpoint: Endpoint
    timeout: float
    ignore_eos: bool = True
    fields: Mapping[str, Any] = field(default_factory=dict)

    async def ask(self, prompt: str, max_tokens: int) -> Reply:
        try:
            async with asyncio.timeout(self.timeout):
                return await self._stream(prompt, max_tokens)
        except TimeoutError:
            raise FailedRequestError(f"no whole reply in {self.timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise FailedRequestError(f"{type(error).__name__}: {error}") from None
        except (ValueError, TypeError, AttributeError):
            raise FailedRequestError("the stream is not in OpenAI's format") from None

    async def _stream(self, prompt: str, max_tokens: int) -> Reply:
        body: dict[str, Any] = {"model": self.model, "max_tokens": max_tokens, "temperature": 1.0, **self.fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True} if self.ignore_eos else {}
        chat = self.endpoint == "chat"
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        reply, began = Reply(), time.perf_counter()
        async with self.http.stream("POST", "chat/completions" if chat else "completions", json=body) as response:
            if response.status_code != 200:
                said = (await response.aread()).decode(errors="replace")
                raise FailedRequestError(f"HTTP {response.status_code}: {said}", response.status_code)
            async for event in httpx2.EventSource(response):
                if event.data and event.data != "[DONE]":
                    _take(reply, json.loads(event.data), time.perf_counter() - began)
        reply.latency = time.perf_counter() - began
        if not reply.finished:
            raise FailedRequestError("the stream ended with no finish_reason")
        reply.arrivals = reply.arrivals or [reply.latency]
        return reply


def _take(reply: Reply, chunk: dict[str, Any], now: float) -> None:
    if error := chunk.get("error"):
        raise FailedRequestError(f"an error in the stream: {error}")
    reply.usage = chunk.get("usage") or reply.usage
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if choice.get("text") or any(delta.get(name) for name in _TEXT_FIELDS):
            reply.arrivals.append(now)
        reply.finished |= bool(choice.get("finish_reason"))


@dataclass(frozen=True)
class Sweep:
    url: str
    model: str | None
    endpoint: Endpoint
    concurrency: Sequence[int]
    prompt_tokens: int
    max_tokens: int
    requests: int  # of each client, in each round
    rounds: int
    timeout: float
    api_key: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # further ones, for every request


def measure_load(sweep: Sweep, progress: Progress = no_progress) -> Report:
    return asyncio.run(_measure(sweep, progress))


async def _measure(sweep: Sweep, progress: Progress) -> Report:
    base = _base_url(sweep.url)
    local = base.host in _LOOPBACK
    # A connection that the server has just closed as idle would count as its failure, so none is reused.
    async with async_client(base, sweep.api_key, reuse=False, proxies=not local) as http:
        model = sweep.model or await _first_model(http, sweep.timeout)
        client = await _warm_up(Client(http, model, sweep.endpoint, sweep.timeout, fields=sweep.fields), sweep)
        with progress("Requests", sum(sweep.concurrency) * sweep.requests * sweep.rounds) as advance:
            cases = [await _level(client, sweep, clients, advance) for clients in sweep.concurrency]
    workload: Facts = {name: getattr(sweep, name) for name in ("endpoint", "prompt_tokens", "max_tokens", "requests")}
    return Report(
        kind="load",
        machine=this_machine() | {"server": "this machine" if local else base.host},
        workload={"model": model, **workload, "ignore_eos": client.ignore_eos},
        subject={"url": shown(base)},
        cases=cases,
    )


def _base_url(given: str) -> httpx2.URL:
    if not (url := server_url(given)):
        raise ConfigError(f"{given!r} is not a URL, or not an HTTP URL such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.copy_with(path=path or "/v1")


async def _first_model(http: httpx2.AsyncClient, timeout: float) -> str:
    try:
        response = await http.get("models", timeout=timeout)
    except httpx2.HTTPError as error:
        raise StokerError(f"cannot reach {shown(http.base_url)}: {cause_of(error)}") from None
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        cure = "give --api-key" if response.status_code in (401, 403) else "check the URL, or give --model"
        raise StokerError(f"{shown(response.url)} lists no model (HTTP {response.status_code}); {cure}") from None


async def _warm_up(client: Client, sweep: Sweep) -> Client:
    try:
        reply = await client.ask(_prompt(sweep.prompt_tokens), sweep.max_tokens)
    except FailedRequestError as error:
        if client.ignore_eos and error.status in (400, 422):
            plain = await _warm_up(replace(client, ignore_eos=False), sweep)
            log.warning("The server refuses ignore_eos, so replies may end before --max-tokens.")
            return plain
        raise StokerError(f"the first request to {shown(client.http.base_url)} failed: {error}") from None
    if not reply.usage:
        log.warning("The server reports no usage, so each streamed chunk is counted as one token.")
    return client


def _prompt(words: int) -> str:
    """Never the same twice, even between runs, so that no cache can hold it."""
    return " ".join(random.choices(WORDS.split(), k=words))


async def _level(client: Client, sweep: Sweep, clients: int, advance: Advance) -> Case:
    failures: Counter[str] = Counter()

    async def send_in_turn(replies: list[Reply]) -> None:
        for _ in range(sweep.requests):
            try:
                replies.append(await client.ask(_prompt(sweep.prompt_tokens), sweep.max_tokens))
            except FailedRequestError as error:
                failures[str(error)] += 1
            advance(1)

    rounds = []
    for _ in range(sweep.rounds):
        replies: list[Reply] = []
        began = time.perf_counter()
        await asyncio.gather(*(send_in_turn(replies) for _ in range(clients)))
        rounds.append((replies, time.perf_counter() - began))
    case = summarize(f"{clients} client{'s' * (clients > 1)}", [each for each in rounds if each[0]])
    case.details |= {"clients": clients, "requests": clients * sweep.requests * sweep.rounds}
    case.failures = dict(failures)
    return case


def summarize(name: str, rounds: Sequence[tuple[list[Reply], float]]) -> Case:
    """A round is the replies that succeeded, and the seconds that it took."""
    if not rounds:
        return Case(name, {})
    metrics = {
        "throughput": Metric("tokens/s", "higher", [sum(r.tokens for r in some) / took for some, took in rounds]),
        "request_rate": Metric("requests/s", "higher", [len(some) / took for some, took in rounds]),
    }
    every = [reply for some, _ in rounds for reply in some]
    details = {"mean_reply_tokens": float(np.mean([reply.tokens for reply in every]))}
    if counts := [reply.usage["prompt_tokens"] for reply in every if reply.usage.get("prompt_tokens")]:
        details["mean_prompt_tokens"] = float(np.mean(counts))
    each_round = [_times(some) for some, _ in rounds]
    for kind, values in _times(every).items():
        means = [float(np.mean(times[kind])) for times in each_round if times.get(kind)]
        metrics[f"mean_{kind}"] = Metric("s", "lower", means)
        details |= {f"{kind}_p{percent}": float(np.percentile(values, percent)) for percent in PERCENTILES}
    return Case(name, metrics, details)


def _times(replies: Sequence[Reply]) -> dict[str, list[float]]:
    times = defaultdict(list)
    for reply in replies:
        times["first_token"].append(reply.arrivals[0])
        times["latency"].append(reply.latency)
        for earlier, later in pairwise(reply.arrivals):
            times["between_tokens"].append(later - earlier)
    return times
