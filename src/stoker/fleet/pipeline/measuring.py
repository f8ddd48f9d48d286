"""The stages that time a deployment."""

import asyncio
import math
import time
from itertools import cycle, islice

import httpx2
import numpy as np

from stoker.errors import StokerError
from stoker.fleet.chat_form import USER_NAME, ChatForm, Line
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.chat import converse
from stoker.fleet.gateway.upstream import ask
from stoker.fleet.pipeline.attempt import Attempt
from stoker.fleet.pipeline.deploying import deploy
from stoker.fleet.release import Latency, summarise_stress
from stoker.system.http import async_client
from stoker.tools.bench.load import WORDS, Sweep, measure_load


async def reply_to(attempt: Attempt, http: httpx2.AsyncClient, address: Address, prompt: str) -> str:
    """By the gateway's own path, so with the submission's formatter and parameters."""
    form = ChatForm(chat_history=(Line(USER_NAME, prompt),))
    async with attempt.patience():
        return (await converse(http, attempt.release, address, form)).model_output


async def _try(attempt: Attempt, http: httpx2.AsyncClient, address: Address, prompt: str) -> float:
    """The seconds that a reply takes or, from a model that only decides, the answers to all its questions."""
    began, model = time.perf_counter(), attempt.release.model
    if model and model.questions:
        body = {"model": attempt.name, "state": prompt, "questions": model.questions}
        async with attempt.patience():
            await ask(http, address, "/v1/systemone", body)
    else:
        await reply_to(attempt, http, address, prompt)
    return time.perf_counter() - began


def stress_check(attempt: Attempt) -> None:
    address, count = deploy(attempt), attempt.config.stress_requests
    latencies, failures = [], []

    async def send_in_turn() -> None:
        async with async_client() as http:
            for prompt in islice(cycle(attempt.shop.prompts), count):
                attempt.check()
                try:
                    latencies.append(await _try(attempt, http, address, prompt))
                except StokerError as error:
                    failures.append(error)

    asyncio.run(send_in_turn())
    if latencies:
        attempt.keep(stress_check=(found := summarise_stress(latencies, len(failures))))
        attempt.log(f"{count} requests, {found.failed} failed; mean latency {found.mean:.3f} s")
    if failures:
        raise StokerError(f"{len(failures)} of {count} requests failed: {failures[0]}")


def profile(attempt: Attempt) -> None:
    if attempt.release.chats:
        latencies = _profile_replies(attempt)
    else:
        address, sizes = deploy(attempt), _batch_sizes(attempt.config.profile_batch_size)
        latencies = [asyncio.run(_profile_decisions(attempt, address, size)) for size in sizes]
    for each in latencies:
        rates = f"{each.throughput:.2f} requests/s, mean latency {each.latency_mean:.3f} s"
        attempt.log(f"Batch size {each.batch_size}: {rates}")
    attempt.keep(latencies=tuple(latencies))


async def _profile_decisions(attempt: Attempt, address: Address, size: int) -> Latency:
    """Every request has the same state, so that runs can be compared."""

    async def send_in_turn(http: httpx2.AsyncClient) -> list[float]:
        return [await _try(attempt, http, address, WORDS) for _ in range(attempt.config.profile_requests)]

    attempt.check()
    async with async_client() as http:
        began = time.perf_counter()
        seconds = np.ravel(await asyncio.gather(*(send_in_turn(http) for _ in range(size))))
        rate = len(seconds) / (time.perf_counter() - began)
    p50, p90 = np.percentile(seconds, (50, 90)).tolist()
    return Latency(
        batch_size=size, throughput=rate, latency_mean=float(seconds.mean()), latency_p50=p50, latency_p90=p90
    )


def _profile_replies(attempt: Attempt) -> list[Latency]:
    """Every request has the longest input and output that the submission allows, so that runs can be compared."""
    address, config, params = deploy(attempt), attempt.config, attempt.release.submission.generation_params
    sweep = Sweep(
        url=address.url + "/v1",
        model=attempt.name,
        endpoint="completions",
        concurrency=_batch_sizes(config.profile_batch_size),
        prompt_tokens=max(1, int(params.max_input_tokens / asyncio.run(_tokens_a_word(attempt, address)))),
        max_tokens=params.max_output_tokens,
        requests=config.profile_requests,
        rounds=1,
        timeout=config.request_timeout,
        api_key=address.key,
        fields=params.request_fields() | {"stop": []},
    )
    sizes = ", ".join(map(str, sweep.concurrency))
    attempt.log(f"Sending {sum(sweep.concurrency) * sweep.requests} requests, at batch sizes {sizes}")
    latencies = []
    for size, case in zip(sweep.concurrency, measure_load(sweep).cases, strict=True):
        if case.failures:
            raise StokerError(f"{case.failed} requests failed at batch size {size}: {next(iter(case.failures))}")
        rate, mean = (case.metrics[name].median for name in ("request_rate", "mean_latency"))
        percentiles = {name: case.details[name] for name in ("latency_p50", "latency_p90")}
        latencies.append(Latency(batch_size=size, throughput=rate, latency_mean=mean, **percentiles))
    return latencies


def _batch_sizes(most: int) -> list[int]:
    """Each one up to 8, and then by doubling."""
    return sorted({*range(1, min(most, 8) + 1), *(2**power for power in range(int(math.log2(most)) + 1)), most})


async def _tokens_a_word(attempt: Attempt, address: Address) -> float:
    body = {"model": attempt.name, "prompt": WORDS, "add_special_tokens": False}
    async with async_client() as http, attempt.patience():
        return int((await ask(http, address, "/tokenize", body))["count"]) / len(WORDS.split())
