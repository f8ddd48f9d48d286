"""With steps overlapped, the torch back end gives the same events as with them in turn."""

import random
from dataclasses import replace

import pytest

from stoker.config import Config
from stoker.engine.overlap import OverlappedCore
from stoker.engine.request import Delta, Failed, Request, SamplingParams
from stoker.engine.task import Task
from stoker.engine.validation import Checker, Limits
from stoker.llm.assembly import new_core
from stoker.llm.bundle import open_program
from stoker.planning.memory_plan import MemoryPlan
from stoker.planning.plan import Placement
from tests.backends.torch.staging import open_on
from tests.engine.fake import finish
from tests.tiny import VOCAB, random_tokens

CONTEXT, PAGES = 128, 7
KINDS = [
    {"temperature": 0, "frequency_penalty": 2, "penalty_window": 9},
    {"stop": list("aeiouAEIOU0123456789")},
    {"stop_token_ids": range(0, 256, 12), "min_tokens": 3},
    {"regex": "[a-f]{2,20};[0-9]{3}"},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}},
    {"n": 3, "stop_token_ids": range(0, 256, 20)},
    {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5, "temperature": 0},
    {"top_k": 20, "top_p": 0.9, "presence_penalty": 1.5, "logprobs": 2, "prompt_logprobs": 1},
]


def serve(folder, runner, overlap, seed):
    """Each request's tokens and text, by choice. A quarter are aborted after a few tokens, and give only those."""
    config = Config(model=str(folder))
    tokenizer, rng, replies, limits = open_program(config)[0].load_tokenizer(), random.Random(seed), {}, {}
    slots = (PAGES,) * len(runner.layout.reaches) + (10,) * bool(runner.layout.state_bytes)
    memory = MemoryPlan(CONTEXT, 1 << 30, 1 << 30, 1 << 30, slots)
    core = new_core(runner, Placement((), memory, step_tokens=48, sequences=6), overlap=overlap)
    assert isinstance(core, OverlappedCore) == overlap
    check = Checker(Limits(CONTEXT, VOCAB, 5), tokenizer)
    for index in range(24):
        params = SamplingParams(max_tokens=rng.choice([1, 2, 30, 45]), seed=index, min_tokens=0)
        kind = KINDS[index % len(KINDS)]
        params = replace(params, **kind | {"min_tokens": min(kind.get("min_tokens", 0), params.max_tokens)})
        request = Request(str(index), random_tokens(25) + random_tokens(rng.randint(1, 40), index), params)
        replies[request.id] = events = []
        core.add(Task(request, events.append, {}, tokenizer, CONTEXT, check(request)))
        if rng.random() < 0.25 and params.n == 1:
            limits[request.id] = rng.randint(2, 6)
        for _ in range(rng.randrange(4)):
            core.step()
            for name in (name for name, most in limits.items() if len(replies[name]) >= most):
                core.abort(name)
    finish(core)
    assert core.scheduler.preemptions and core.scheduler.cache.available_bytes == 1 << 30
    assert not any(isinstance(event, Failed) for events in replies.values() for event in events)
    return {
        name: sorted(
            (replace(each, logprob=None) for each in events[: limits.get(name)] if isinstance(each, Delta)),
            key=lambda each: each.choice_index,
        )
        for name, events in replies.items()
    }


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("family", ["qwen3_5_text", "ministral"])
def test_through_stops_grammars_preemption_forks_and_aborts(card, small, family, seed):
    folder = small(family)[0]
    runner = open_on(card, folder, step_tokens=48, sequences=6, context=CONTEXT)
    overlapped = serve(folder, runner, True, seed)
    assert overlapped == serve(folder, runner, False, seed)
    assert {events[-1].finish_reason for events in overlapped.values()} == {"stop", "length", None}
