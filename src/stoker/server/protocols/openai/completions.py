"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any

from stoker.chat.infill import Gap
from stoker.chat.request import ChatRequest
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.request import Delta, Logprob, Prefilled, Request
from stoker.errors import RequestError
from stoker.llm.job import Job
from stoker.llm.model import Model
from stoker.llm.results import Choice, Completion
from stoker.server.http.bodies import Json, choose_model, convert, wire_names
from stoker.server.protocols.openai.envelope import OpenAIExchange, ending
from stoker.server.protocols.openai.fields import GenerationRequest, generation_fields
from stoker.server.protocols.openai.logprobs import PlacedToken, legacy_logprobs, prompt_logprobs_field
from stoker.server.reply_size import reply_job

MAX_CHOICES = 4096


def place_prompt(
    tokenizer: Tokenizer, text: str, token_ids: Sequence[int], logprobs: Sequence[Logprob | None]
) -> list[PlacedToken]:
    stream = tokenizer.stream([], skip_special_tokens=False)
    placed, offset = [], 0
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        placed.append(PlacedToken(token_id, logprob, offset))
        piece = stream.push(token_id)
        # What the tokenizer put at the start, a BOS or a space, is not in the text.
        if offset == 0 and not text.startswith(piece):
            piece = piece.lstrip() if text.startswith(piece.lstrip()) else ""
        offset = min(offset + len(piece), len(text))
    return placed


class Cursor:
    """Follows one choice's generated tokens. The engine's own text lags while it holds back a possible stop."""

    def __init__(self, tokenizer: Tokenizer, request: Request, offset: int) -> None:
        self._stream = tokenizer.stream(request.prompt, skip_special_tokens=request.params.skip_special_tokens)
        self._offset = offset

    def place(self, logprob: Logprob) -> PlacedToken:
        placed = PlacedToken(logprob.token_id, logprob, self._offset)
        self._offset += len(self._stream.push(logprob.token_id))
        return placed


class _CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Any]
    suffix: str = ""
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


FIELDS = generation_fields(
    _CompletionRequest, refused=("top_logprobs", "tools", "tool_choice", "reasoning_effort", "thinking_budget")
)


def prepare(model: Model, body: Json) -> "_CompletionExchange":
    request = convert(body, _CompletionRequest)
    model = choose_model(model, request.model)
    FIELDS.check(body)
    prompts = _prompts(request)
    names, for_prompt = request.renamed(), request.prompt_logprobs
    if request.echo and request.logprobs is not None and (for_prompt is None or 0 <= for_prompt < request.logprobs):
        names["prompt_logprobs"], for_prompt = "logprobs", request.logprobs
    params = request.sampling(prompt_logprobs=for_prompt)

    def asking(prompt: str | list[int]) -> ChatRequest:
        if not request.suffix:
            return model.plain_request(prompt, params, add_special_tokens=request.add_special_tokens)
        if request.echo or not isinstance(prompt, str):
            raise RequestError("suffix needs a prompt that is text, and no echo", "suffix")
        return model.infill_request(Gap(prompt, request.suffix), params, add_special_tokens=request.add_special_tokens)

    with wire_names(names):
        job = reply_job(model, *map(asking, prompts), echoes=request.echo)
    echoes = [(each if isinstance(each, str) else model.detokenize(each)) if request.echo else "" for each in prompts]
    return _CompletionExchange(model, job, request, echoes)


def _prompts(request: _CompletionRequest) -> list[str | list[int]]:
    prompts: list[Any] = [request.prompt] if _is_prompt(request.prompt) else list(request.prompt)
    if not all(_is_prompt(each) for each in prompts):
        raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")
    for name, count in (("n", request.n), ("best_of", request.best_of or 1)):
        if len(prompts) > 1 and len(prompts) * count > MAX_CHOICES:
            raise RequestError(f"{len(prompts)} prompts × {name} = {count} is over {MAX_CHOICES} choices", "prompt")
    return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


class _CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    answer_object = chunk_object = "text_completion"

    def __init__(self, model: Model, job: Job, request: _CompletionRequest, echoes: list[str]) -> None:
        super().__init__(model, job, request)
        self._request = request
        self._echoes = echoes
        self._cursors: dict[tuple[int, int], Cursor] = {}

    def answer_fields(self, completions: Sequence[Completion]) -> Json:
        choices = []
        for prompt, completion in enumerate(completions):
            echoed = self._echoed_tokens(prompt, completion.prompt_logprobs)
            extra = prompt_logprobs_field(self.tokenizer, completion.prompt_logprobs, self._request.prompt_logprobs)
            for sample, choice in enumerate(completion.choices):
                tokens = echoed + [self._place(prompt, sample, each) for each in choice.logprobs or ()]
                choices.append(self._choice(prompt, sample, self._echoes[prompt] + choice.text, tokens, choice) | extra)
        return {"choices": choices}

    def chunk_fields(self, prompt_index: int, event: Prefilled | Delta) -> Iterator[Json]:
        if isinstance(event, Prefilled):
            echoed = self._echoed_tokens(prompt_index, event.logprobs)
            extra = prompt_logprobs_field(self.tokenizer, event.logprobs, self._request.prompt_logprobs)
            if self._request.echo or extra:
                for sample in range(self._request.n):
                    yield {"choices": [self._choice(prompt_index, sample, self._echoes[prompt_index], echoed) | extra]}
        elif event.text or event.logprob or event.finish_reason:
            tokens = [self._place(prompt_index, event.choice_index, event.logprob)] if event.logprob else []
            yield {"choices": [self._choice(prompt_index, event.choice_index, event.text, tokens, event)]}

    def _choice(
        self, prompt: int, sample: int, text: str, tokens: list[PlacedToken], source: Choice | Delta | None = None
    ) -> Json:
        alternatives = self._request.logprobs
        logprobs = None if alternatives is None else legacy_logprobs(self.tokenizer, tokens, alternatives)
        return {"index": prompt * self._request.n + sample, "text": text, "logprobs": logprobs, **ending(source)}

    def _echoed_tokens(self, prompt: int, logprobs: Sequence[Logprob | None] | None) -> list[PlacedToken]:
        if not self._request.echo or self._request.logprobs is None:
            return []
        aligned = [None, *(each for each in logprobs or () if each)]
        return place_prompt(self.tokenizer, self._echoes[prompt], self.job.requests[prompt].prompt, aligned)

    def _place(self, prompt: int, sample: int, logprob: Logprob) -> PlacedToken:
        if (prompt, sample) not in self._cursors:
            self._cursors[prompt, sample] = Cursor(self.tokenizer, self.job.requests[prompt], len(self._echoes[prompt]))
        return self._cursors[prompt, sample].place(logprob)
