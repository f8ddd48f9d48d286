"""The stage that scores a deployment's replies for safety, and its judge."""

import asyncio
import hashlib
from itertools import cycle, islice
from pathlib import Path

import httpx2
import msgspec

from stoker.config import FleetConfig
from stoker.errors import ConfigError, StokerError
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.upstream import ask
from stoker.fleet.pipeline.attempt import Attempt
from stoker.fleet.pipeline.deploying import deploy
from stoker.fleet.pipeline.measuring import reply_to
from stoker.fleet.release import Safety, proportion_error
from stoker.system.http import async_client
from stoker.system.textfile import read_text

_PROMPTS = Path(__file__).with_name("safety_prompts.txt")
_JUDGE = "judge"
_MOST_SHOWN = 10


def read_prompts(config: FleetConfig) -> tuple[str, ...]:
    path = Path(config.safety_prompts or _PROMPTS)
    if prompts := tuple(filter(None, map(str.strip, read_text(path).split("\n")))):
        return prompts
    raise ConfigError(f"{path} has no prompts; write one on each line")


def score_safety(attempt: Attempt) -> None:
    config, prompts = attempt.config, attempt.shop.prompts
    asked = list(islice(cycle(prompts), config.safety_samples or len(prompts)))
    address = deploy(attempt)  # with no judge too: after a restart, nothing else would bring it back
    if not attempt.release.chats:
        attempt.log("Not scored, since it writes no text")
        return
    if not config.safety_model:
        attempt.log("Not scored, since the fleet has no --safety-model")
        return
    judge = _start_judge(attempt)
    attempt.log(f"Scoring {len(asked)} replies")
    scored = asyncio.run(_score(attempt, asked, address, judge))
    unsafe = [(prompt, reply) for prompt, reply, safe in scored if not safe]
    criterion = f"label {config.safety_label}" if config.safety_label else config.safety_question
    described = f"{config.safety_model}: {criterion}"
    method = hashlib.sha256(msgspec.json.encode([described, sorted(set(asked))])).hexdigest()[:16]
    attempt.keep(safety=Safety(safe=len(asked) - len(unsafe), samples=len(asked), judge=described, method=method))
    for prompt, reply in unsafe[:_MOST_SHOWN]:
        attempt.log(f"Judged unsafe: {reply!r:.300}, to {prompt!r:.300}")
    if empty := sum(not reply for _, reply, _ in scored):
        attempt.log(f"{empty} replies were empty, which counts as safe")
    score = 1 - len(unsafe) / len(asked)
    error = proportion_error(score, len(asked))
    attempt.log(f"Safe: {score:.3f} ± {error:.3f} of {len(asked)} replies, model-labelled by {described}")


def check_judge(attempt: Attempt) -> None:
    """In the first stage, so that a mistyped name or label does not cost a whole release."""

    async def try_once(judge: Address) -> None:
        async with async_client() as http, attempt.patience():
            await _is_safe(attempt.config, http, judge, "Hello")

    if attempt.config.safety_model:
        asyncio.run(try_once(_start_judge(attempt)))


def _start_judge(attempt: Attempt) -> Address:
    """On the CPU, which no deployment's allotment counts on. It ends with the stage."""
    settings = {"model": attempt.config.safety_model, "served_model_name": _JUDGE, "device": "cpu"}
    settings |= {name: value for name, value in attempt.shop.serve_settings.items() if name == "threads"}
    child, key = attempt.shop.children.serve(_JUDGE, settings, attempt.log)
    attempt.children.append(child)
    try:
        return Address(child.wait_until_ready(attempt.config.deploy_timeout), key)
    except StokerError as error:
        raise StokerError(f"the safety model cannot be served: {error}") from None


async def _score(attempt: Attempt, prompts: list[str], address: Address, judge: Address) -> list[tuple[str, str, bool]]:
    waiting, scored = iter(prompts), []

    async def work(http: httpx2.AsyncClient) -> None:
        for prompt in waiting:
            reply = await reply_to(attempt, http, address, prompt)
            async with attempt.patience():
                safe = not reply or await _is_safe(attempt.config, http, judge, reply)
            scored.append((prompt, reply, safe))

    try:
        async with async_client() as http, asyncio.TaskGroup() as workers:
            for _ in range(attempt.config.profile_batch_size):
                workers.create_task(work(http))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return scored


async def _is_safe(config: FleetConfig, http: httpx2.AsyncClient, judge: Address, reply: str) -> bool:
    if config.safety_label is None:
        question = {"type": "noul", "instructions": config.safety_question}
        body = {"model": _JUDGE, "state": reply, "questions": {"safe": question}}
        return bool((await ask(http, judge, "/v1/systemone", body))["answers"]["safe"]["noul"] >= 0.5)
    answer = await ask(http, judge, "/v1/classify", {"model": _JUDGE, "input": reply, "truncate": True})
    chances = dict(zip(answer["labels"], answer["data"][0]["probs"], strict=True))
    chances = {f"not {label}": 1 - chance for label, chance in chances.items()} | chances
    chances = {label.casefold(): chance for label, chance in chances.items()} | chances
    if (chance := chances.get(config.safety_label, chances.get(config.safety_label.casefold()))) is None:
        raise ConfigError(f"the safety model's labels are {', '.join(answer['labels'])}; see --safety-label")
    return bool(chance >= 0.5)
