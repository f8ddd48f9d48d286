"""A sweep of concurrency against a server. Each client sends its next request when its last has ended."""

import asyncio
import logging
import random
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import httpx2
import numpy as np

from stoker.errors import ConfigError, StokerError
from stoker.system.progress import Advance, Progress, no_progress
from stoker.tools.bench.client import Client, Endpoint, FailedRequestError, Reply
from stoker.tools.bench.report import Case, Facts, Metric, Report, this_machine

log = logging.getLogger("stoker")

TIMES = {"first_token": "Time to first token", "between_tokens": "Time between tokens", "latency": "Latency"}
PERCENTILES = (50, 90, 99)

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_CONNECT_SECONDS = 10
# Each is one token in common vocabularies.
WORDS = "time water house light small river night people work city story road green music paper world"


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
    async with httpx2.AsyncClient(
        base_url=base,
        headers={"Authorization": f"Bearer {sweep.api_key}"} if sweep.api_key else None,
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        # A connection that the server has just closed as idle would count as its failure.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=not local,
    ) as http:
        model = sweep.model or await _first_model(http, sweep.timeout)
        client = await _warm_up(Client(http, model, sweep.endpoint, sweep.timeout, fields=sweep.fields), sweep)
        with progress("Requests", sum(sweep.concurrency) * sweep.requests * sweep.rounds) as advance:
            cases = [await _level(client, sweep, clients, advance) for clients in sweep.concurrency]
    workload: Facts = {name: getattr(sweep, name) for name in ("endpoint", "prompt_tokens", "max_tokens", "requests")}
    return Report(
        kind="load",
        machine=this_machine() | {"server": "this machine" if local else base.host},
        workload={"model": model, **workload, "ignore_eos": client.ignore_eos},
        subject={"url": str(base.copy_with(userinfo=b""))},
        cases=cases,
    )


def _base_url(given: str) -> httpx2.URL:
    try:
        url = httpx2.URL(given if "://" in given else f"http://{given}")
    except httpx2.InvalidURL as error:
        raise ConfigError(f"{given!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise ConfigError(f"{given!r} is not an HTTP URL, such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return url.copy_with(path=path or "/v1")


async def _first_model(http: httpx2.AsyncClient, timeout: float) -> str:
    try:
        response = await http.get("models", timeout=timeout)
    except httpx2.HTTPError as error:
        raise StokerError(f"cannot reach {http.base_url}: {str(error) or type(error).__name__}") from None
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        cure = "give --api-key" if response.status_code in (401, 403) else "check the URL, or give --model"
        raise StokerError(f"{response.url} lists no model (HTTP {response.status_code}); {cure}") from None


async def _warm_up(client: Client, sweep: Sweep) -> Client:
    try:
        reply = await client.ask(_prompt(sweep.prompt_tokens), sweep.max_tokens)
    except FailedRequestError as error:
        if client.ignore_eos and error.status in (400, 422):
            plain = await _warm_up(replace(client, ignore_eos=False), sweep)
            log.warning("The server refuses ignore_eos, so replies may end before --max-tokens.")
            return plain
        raise StokerError(f"the first request to {client.http.base_url} failed: {error}") from None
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
