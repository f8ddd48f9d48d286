"""A request's jobs: the direct readouts; then, for questions that need thought, chains and the readouts after them."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from stoker.decisions import thinking
from stoker.decisions.answers import Floats, answer, confidence, log_softmax
from stoker.decisions.encoder import StateVectors, find_head
from stoker.decisions.label_prompt import LabelPrompt, LabelPrompter
from stoker.decisions.pointer_prompt import PointerPrompter
from stoker.decisions.questions import DecisionRequest, Question, render
from stoker.decisions.reading import Reading, read_labels, read_pointer
from stoker.decisions.template_prompt import template_prompter
from stoker.decisions.thinking import Chain, chain_params
from stoker.engine.cache.prefix_tree import common_length
from stoker.engine.request import Probe, Request, SamplingParams
from stoker.errors import RequestError
from stoker.llm.job import Job
from stoker.llm.model import Model

# Every prompt holds its own list of the state's tokens, so a small body could otherwise take any amount of memory.
_MOST_PROMPTS, _MOST_TOKENS = 4096, 1 << 24
_READ_ONLY = SamplingParams(max_tokens=0)


def option_orders(question: Question, most: int) -> list[list[int]]:
    """Evenly spaced rotations of a choice: with as many as it has options, each option takes each place once."""
    size = len(question.keys)
    count = min(most, size) if question.type == "choice" else 1
    return [[(place + turn * size // count) % size for place in range(size)] for turn in range(count)]


def mean_over_orders(orders: Iterable[list[int]], logprobs: Iterable[Floats]) -> Floats:
    """In log space, where a liking for certain places is a term that cancels."""
    return log_softmax(np.mean([each[np.argsort(order)] for order, each in zip(orders, logprobs, strict=True)], 0))


def decide(model: Model, request: DecisionRequest) -> dict[str, Any]:
    """The protocol's response. Blocks; calls from several threads are batched together."""
    return Deliberation(model, request).run().response()


def sample_chains(model: Model, request: DecisionRequest) -> dict[str, list[Chain]]:
    """Each question's chains, whatever its confidence."""
    always = DecisionRequest(request.state, request.questions, {**request.overrides, "thinking": "always"})
    return Deliberation(model, always).run().chains


class Deliberation:
    """Run `job` to its end, then `advance`, until that gives False."""

    def __init__(self, model: Model, request: DecisionRequest) -> None:
        """Raises RequestError if any stage could not run. Runs nothing."""
        self._began = time.perf_counter()
        self._model, self._state, self._questions = model, request.state, request.questions
        self._settings = msgspec.structs.replace(model.decisions.settings, **request.overrides)
        self._answers: dict[str, dict[str, Any]] = {}
        self._fitted_as = {name: name for name in request.questions}
        self._input_tokens = 0
        self.chains: dict[str, list[Chain]] = {}
        self._stages = self._jobs()
        self.job = next(self._stages)

    def advance(self) -> bool:
        """Raises EngineError if the job failed."""
        following = next(self._stages, None)
        self.job = following or self.job
        return following is not None

    def run(self) -> "Deliberation":
        self.job.run()
        while self.advance():
            self.job.run()
        return self

    def response(self) -> dict[str, Any]:
        generated = sum(chain.cost for chains in self.chains.values() for chain in chains)
        return {
            "model": self._model.name,
            "answers": {name: each | self._review(name) for name, each in self._answers.items()},
            "usage": {"input_tokens": self._input_tokens, "output_tokens": generated},
            "latency_ms": round(1000 * (time.perf_counter() - self._began), 1),
        }

    def _jobs(self) -> Iterator[Job]:
        settings, own = self._settings, self._model.decisions
        if settings.thinking != "never" and (own.head or own.declared or own.question_heads):
            means = "a pointer head" if own.head else "its own template" if own.declared else "an encoder"
            raise RequestError(f"this model decides with {means}, which cannot think", "thinking")
        if own.question_heads:
            yield from self._by_encoder()
            return
        self._model.refuse_huge(render(self._state))
        orders = {name: option_orders(question, settings.orders) for name, question in self._questions.items()}
        readings = self._direct_readings(orders)
        prompts = self._thinking_prompts() if settings.thinking != "never" else {}

        yield (job := self._probing(readings))
        results = _logprobs(readings, job)
        for name, question in self._questions.items():
            logprobs = mean_over_orders(orders[name], islice(results, len(orders[name])))
            self._answers[name] = answer(question, logprobs, self._temperature(question))
        if unsure := {name: prompt for name, prompt in prompts.items() if self._needs_thought(name)}:
            yield from self._think(unsure)

    def _by_encoder(self) -> Iterator[Job]:
        heads, learnt = self._model.decisions.question_heads, self._model.decisions.questions
        found = {name: find_head(learnt, name, question) for name, question in self._questions.items()}
        state = StateVectors(self._model, [self._state])
        self._input_tokens = state.job.token_count

        yield state.job
        [vector] = state.vectors()
        for name, (id, rows) in found.items():
            question, self._fitted_as[name] = self._questions[name], id
            logits = heads[id].logits(vector)[rows].astype(np.float64)
            self._answers[name] = answer(question, logits, self._temperature(question))

    def _temperature(self, question: Question) -> float:
        own = self._model.decisions
        if question.type in self._settings.temperatures:
            return self._settings.temperatures[question.type]
        if own.declared and own.declared.kind != "lev":  # whose readings have had theirs
            return own.declared.temperature(question.type, len(question.keys))
        return own.head.temperature if own.head else 1.0

    def _review(self, name: str) -> dict[str, bool]:
        """A target holds only under the settings that it was fitted with."""
        fitted = self._model.decisions.settings
        if not fitted.target:
            return {}
        as_fitted = msgspec.structs.replace(self._settings, seed=fitted.seed) == fitted
        return {"review": not as_fitted or fitted.target.needs_review(self._fitted_as[name], self._confidence(name))}

    def _confidence(self, name: str) -> float:
        return confidence(self._questions[name].type, list(self._answers[name]["probabilities"].values()))

    def _direct_readings(self, orders: Mapping[str, list[list[int]]]) -> list[Reading]:
        readings, size = [], _Size(self._model.engine.max_model_len)
        for name, question in self._questions.items():
            self._model.refuse_huge(render([question.instructions, question.keys, question.descriptions]))
            for order in orders[name]:
                readings.append(reading := self._reading(name, question.reordered(order)))
                for tokens, _ in reading.probes:
                    size.add(name, len(tokens))
        shared = readings[0].shared if self._model.decisions.head or self._settings.layout == "state_first" else 0
        if self._model.decisions.declared and not shared:
            first, *others = (tokens for each in readings for tokens, _ in each.probes)
            shared = min((common_length(first, each) for each in others), default=0)
        self._input_tokens = size.tokens - (size.prompts - 1) * shared
        return readings

    def _reading(self, name: str, question: Question) -> Reading:
        own = self._model.decisions
        if own.declared and own.declared.template:
            return template_prompter(self._model.tokenizer, own.declared, own.head).reading(self._state, name, question)
        if own.head:
            return read_pointer(own.head, self._pointer.branch(self._pointer_prefix, question))
        return read_labels(self._labeller.prompt(self._state, question))

    def _thinking_prompts(self) -> dict[str, LabelPrompt]:
        prompts, size, limit = {}, _Size(self._model.engine.max_model_len), self._model.engine.max_model_len
        for name, question in self._questions.items():
            prompts[name] = prompt = self._labeller.thinking_prompt(self._state, question)
            longest = limit - self._room(prompt) + max(1, min(self._settings.thinking_budget, self._room(prompt)))
            for _ in range(self._settings.thinking_votes * len(read_labels(prompt).probes)):
                size.add(name, longest)
        return prompts

    def _room(self, prompt: LabelPrompt) -> int:
        """What the context leaves for a chain."""
        after = len(prompt.closing) + max(map(len, prompt.labels))
        return self._model.engine.max_model_len - len(prompt.tokens) - after

    def _needs_thought(self, name: str) -> bool:
        return self._settings.thinking == "always" or self._confidence(name) < self._settings.thinking_threshold

    def _think(self, prompts: Mapping[str, LabelPrompt]) -> Iterator[Job]:
        labeller, tokenizer = self._labeller, self._model.tokenizer
        requests = [
            self._request(each.tokens, each.shared, chain_params(self._settings, labeller.chain_end, self._room(each)))
            for each in prompts.values()
        ]
        yield (job := Job(self._model.engine, requests, fork=True))
        samples = [
            (name, sample, thinking.reasoning_tokens(tokenizer, sample))
            for name, completion in zip(prompts, job.completions(), strict=True)
            for sample in completion.choices
        ]
        readings = [read_labels(labeller.after_chain(prompts[name], tokens)) for name, _, tokens in samples]

        yield (job := self._probing(readings))
        for (name, sample, tokens), logprobs in zip(samples, _logprobs(readings, job), strict=True):
            text = tokenizer.decode(tokens).strip()
            chain = Chain(tokens, text, thinking.ending(sample), len(sample.token_ids), logprobs)
            self.chains.setdefault(name, []).append(chain)
        for name, chains in self.chains.items():
            question = self._questions[name]
            after = answer(
                question, thinking.vote(chains), self._settings.thinking_temperatures.get(question.type, 1.0)
            )
            self._answers[name] = after | {"thinking": thinking.account(question, chains, self._answers[name])}

    def _probing(self, readings: Sequence[Reading]) -> Job:
        probes = ((tokens, each.shared, probe) for each in readings for tokens, probe in each.probes)
        requests = [self._request(tokens, shared, _READ_ONLY, probe) for tokens, shared, probe in probes]
        return Job(self._model.engine, requests, fork=True)

    def _request(self, tokens: list[int], shared: int, params: SamplingParams, probe: Probe | None = None) -> Request:
        marks = [shared] if shared and self._model.engine.uses_marks else []
        return Request("", tokens, params, self._model.adapter, marks, probe=probe)

    @cached_property
    def _labeller(self) -> LabelPrompter:
        if not self._model.heads.generates:
            advice = "`stoker tune` gives an encoder a head for each of your questions"
            raise RequestError(f"this model has neither an output head nor a pointer head; {advice}", "model")
        if not self._model.template.source:
            raise RequestError("decisions need a chat template, which this model lacks; give --chat-template", "model")
        return LabelPrompter(self._model.tokenizer, self._model.template, self._settings.layout)

    @cached_property
    def _pointer(self) -> PointerPrompter:
        readout = self._model.decisions
        assert readout.head
        return PointerPrompter(readout.tokenizer or self._model.tokenizer, readout.head.delimiters)

    @cached_property
    def _pointer_prefix(self) -> list[int]:
        return self._pointer.prefix(self._state)


def _logprobs(readings: Sequence[Reading], job: Job) -> Iterator[Floats]:
    results = iter(job.probed())
    return (each.logprobs(list(islice(results, len(each.probes)))) for each in readings)


class _Size:
    """Of one job, checked as its prompts are made."""

    def __init__(self, context: int) -> None:
        self._context = context
        self.prompts = self.tokens = 0

    def add(self, question: str, tokens: int) -> None:
        self.prompts, self.tokens = self.prompts + 1, self.tokens + tokens
        if tokens > self._context:
            message = f"the state and question {question!r:.80} are too long: {tokens} tokens > {self._context}"
            raise RequestError(message, "state", "context_length_exceeded")
        if self.prompts > _MOST_PROMPTS or self.tokens > _MOST_TOKENS:
            raise RequestError(
                f"the questions, with their orders and votes, make over {_MOST_PROMPTS} prompts or {_MOST_TOKENS} "
                "tokens with the state counted in each; split the request",
                "questions",
            )
