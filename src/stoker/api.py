"""The Python API."""

import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Self, overload

from stoker.chat.reading import read_conversation
from stoker.checkpoint.weight import Floats
from stoker.config import Config, resolve
from stoker.decisions.deliberation import decide
from stoker.decisions.questions import Content, read_request
from stoker.engine.request import Delta, SamplingParams
from stoker.errors import RequestError
from stoker.llm.embedding import EmbeddingJob
from stoker.llm.generation import generate
from stoker.llm.job import Job
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.llm.results import Completion
from stoker.llm.scoring import Classification, ClassifyingJob, Relevance, RerankingJob, read_scored
from stoker.llm.texts import read_inputs

Prompt = str | Sequence[int]
Prompts = list[str] | list[list[int]] | list[Prompt]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | list[str | None] | list[str] | None
Stream = Generator[Delta, None, None]


class LLM:
    """A model loaded in this process. Threads may share one, and their requests are batched together.

    `settings` are those of `stoker serve` that concern the model, such as `threads=4` or `quant="q8_0"`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._model = load_model(resolve(Config, {"model": model, **settings}), progress=sys.stderr.isatty())
        self._close = weakref.finalize(self, self._model.close)

    @property
    def max_model_len(self) -> int:
        """The context: the most tokens in a prompt and its answer together."""
        return self._model.engine.max_model_len

    @overload
    def generate(
        self, prompt: Prompt | Prompts, params: Params = None, *, stream: Literal[True], **sampling: Any
    ) -> Stream: ...
    @overload
    def generate(
        self, prompt: Prompt, params: Params = None, *, stream: Literal[False] = False, **sampling: Any
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompts, params: Params = None, *, stream: Literal[False] = False, **sampling: Any
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Any, params: Params = None, *, stream: bool = False, adapter: Adapters = None, **sampling: Any
    ) -> Completion | list[Completion] | Stream:
        """Continue a text or a list of token ids, or each in a list of those.

        `sampling` sets fields of `SamplingParams`, on top of `params`, which may hold one for each prompt.
        `adapter` is a name from the `lora` setting, or a list with a name or None for each prompt.
        """
        items = prompt if isinstance(prompt, str) else _as_list(prompt)
        single = isinstance(items, str) or any(isinstance(item, Integral) for item in items[:1])
        given = [each if isinstance(each, str) else _as_list(each) for each in ([items] if single else items)]
        asked = zip(self._with_models(given, adapter), _params_for_each(len(given), params, sampling), strict=True)
        requests = [model.plain_request(each, its_params) for (model, each), its_params in asked]
        return self._run(generate(self._model, *requests), single=single, stream=stream)

    @overload
    def chat(
        self, messages: Messages | Sequence[Messages], params: Params = None, *, stream: Literal[True], **options: Any
    ) -> Stream: ...
    @overload
    def chat(
        self, messages: Messages, params: Params = None, *, stream: Literal[False] = False, **options: Any
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], params: Params = None, *, stream: Literal[False] = False, **options: Any
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        params: Params = None,
        *,
        stream: bool = False,
        adapter: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **sampling: Any,
    ) -> Completion | list[Completion] | Stream:
        """Answer a list of `{"role": ..., "content": ...}` messages, or each in a list of such lists.

        Messages, `tools` and `tool_choice` have the forms of OpenAI's chat API. An image may also be
        `{"type": "image", "image": ...}`, with a `Path`, a file's bytes or a Pillow image.
        """
        single = not (isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages))
        conversations = [
            read_conversation(
                each,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                thinking=thinking,
                reasoning_effort=reasoning_effort,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
                images=True,
            )
            for each in ([messages] if single else messages)
        ]
        each_params = _params_for_each(len(conversations), params, sampling)
        asked = zip(self._with_models(conversations, adapter), each_params, strict=True)
        requests = [model.chat_request(conversation, its_params) for (model, conversation), its_params in asked]
        return self._run(generate(self._model, *requests), single=single, stream=stream)

    def decide(
        self,
        state: Content,
        questions: Mapping[str, Mapping[str, Any]],
        *,
        adapter: str | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Answer typed questions about a state with probabilities. All three have the forms of `/v1/systemone`.

        `settings` are that route's other fields, such as `thinking="auto"` or `orders=4`.
        """
        if "model" in settings:
            raise RequestError("model is not a setting; name an adapter with `adapter`", "model")
        request = read_request({"state": state, "questions": questions, **settings})
        return decide(*self._with_models([request], adapter)[0])

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> Floats:
        """The float32 vector of a text or a list of token ids, or a row for each in a list of those.

        `prompt_name` picks one of the prompts that the model declares. With `truncate`, a long text keeps its start.
        """
        inputs, single = read_inputs(texts, "texts")
        job = EmbeddingJob(
            self._named(adapter),
            inputs,
            dimensions=dimensions,
            prompt_name=prompt_name,
            truncate=truncate,
            name="texts",
        )
        job.run()
        return job.vectors().squeeze(0) if single else job.vectors()

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
        adapter: str | None = None,
    ) -> list[Relevance]:
        """How well each document answers the query, best first."""
        job = RerankingJob(self._named(adapter), query, documents, top_n=top_n, truncate=truncate)
        job.run()
        return job.ranking()

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, texts: Prompt | Messages, *, truncate: bool = False, adapter: str | None = None
    ) -> Classification: ...
    @overload
    def classify(
        self, texts: Sequence[Prompt | Sequence[str] | Messages], *, truncate: bool = False, adapter: str | None = None
    ) -> list[Classification]: ...
    def classify(
        self, texts: Any, *, truncate: bool = False, adapter: str | None = None
    ) -> Classification | list[Classification]:
        """Score a text, a list of token ids or a list of messages, or each in a list of those or of pairs of texts."""
        inputs, single = read_scored(texts, "texts")
        job = ClassifyingJob(self._named(adapter), inputs, truncate=truncate, name="texts")
        job.run()
        return job.classifications()[0] if single else job.classifications()

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._model.tokenize(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._model.detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    def close(self) -> None:
        """Stop the engine. Requests in flight, and later ones, raise EngineError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _named(self, adapter: str | None) -> Model:
        return self._with_models([None], adapter)[0][0]

    def _with_models(self, items: list[Any], adapter: Adapters) -> list[tuple[Model, Any]]:
        model, names = self._model, adapter if isinstance(adapter, list | tuple) else [adapter] * len(items)
        if len(names) != len(items):
            raise RequestError(f"adapter must be a name, or a list of {len(items)}: one for each prompt", "adapter")
        for name in names:
            if name is not None and name not in model.names:
                known = ", ".join(map(repr, model.variants)) or "none"
                raise RequestError(f"there is no adapter {name!r:.200}; the lora setting gave {known}", "adapter")
        return [(model.named(name or model.name), item) for name, item in zip(names, items, strict=True)]

    def _run(self, job: Job, *, single: bool, stream: bool) -> Completion | list[Completion] | Stream:
        if stream:
            return self._stream(job)
        job.run()
        completions = job.completions()
        return completions[0] if single else completions

    def _stream(self, job: Job) -> Stream:
        # A method, so that a stream keeps its LLM, and with it the engine, alive.
        news = threading.Event()
        with job.running(news.set, each_event=True):
            while not job.exhausted:
                news.wait()
                news.clear()
                yield from (event for _, event in job.take() if isinstance(event, Delta))
        job.raise_if_failed()


def _as_list(items: Any) -> list[Any]:
    if hasattr(items, "tolist"):
        items = items.tolist()
    if not isinstance(items, list | tuple | range):
        raise RequestError(f"a prompt must be text or a list of token ids, not {type(items).__name__}", "prompt")
    return list(items)


def _params_for_each(count: int, params: Params, sampling: Mapping[str, Any]) -> list[SamplingParams]:
    known = [field.name for field in dataclasses.fields(SamplingParams)]
    for name in sampling:
        if name not in known:
            raise RequestError(f"unknown sampling parameter {name!r}; there are {', '.join(known)}", name)
    each = params if isinstance(params, Sequence) else [SamplingParams() if params is None else params] * count
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise RequestError(f"params must be a SamplingParams, or a list of {count}: one for each prompt", "params")
    return [dataclasses.replace(one, **sampling) for one in each]
