"""The stages that time a deployment."""

import asyncio
import math
import time
from itertools import cycle, islice

import httpx2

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


def stress_check(attempt: Attempt) -> None:
    address, count = deploy(attempt), attempt.config.stress_requests
    latencies, failures = [], []

    async def send_in_turn() -> None:
        async with async_client() as http:
            for prompt in islice(cycle(attempt.shop.prompts), count):
                attempt.check()
                began = time.perf_counter()
                try:
                    await reply_to(attempt, http, address, prompt)
                    latencies.append(time.perf_counter() - began)
                except StokerError as error:
                    failures.append(error)

    asyncio.run(send_in_turn())
    if latencies:
        attempt.keep(stress_check=(found := summarise_stress(latencies, len(failures))))
        attempt.log(f"{count} requests, {found.failed} failed; mean latency {found.mean:.3f} s")
    if failures:
        raise StokerError(f"{len(failures)} of {count} requests failed: {failures[0]}")


def profile(attempt: Attempt) -> None:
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
        attempt.log(f"Batch size {size}: {rate:.2f} requests/s, mean latency {mean:.3f} s")
    attempt.keep(latencies=tuple(latencies))


def _batch_sizes(most: int) -> list[int]:
    """Each one up to 8, and then by doubling."""
    return sorted({*range(1, min(most, 8) + 1), *(2**power for power in range(int(math.log2(most)) + 1)), most})


async def _tokens_a_word(attempt: Attempt, address: Address) -> float:
    body = {"model": attempt.name, "prompt": WORDS, "add_special_tokens": False}
    async with async_client() as http, attempt.patience():
        return int((await ask(http, address, "/tokenize", body))["count"]) / len(WORDS.split())
