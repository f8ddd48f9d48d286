"""Texts to vectors."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from stoker.chat.conversation import Conversation, Message
from stoker.checkpoint.sentence import Pooling
from stoker.checkpoint.weight import Floats
from stoker.engine.cache.prefix_tree import common_length
from stoker.engine.request import Probe
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.llm.texts import Fitter, Input, ReadingJob, Text
from stoker.models.heads import Embedder, normalize


class EmbeddingJob(ReadingJob):
    """Token ids are taken as they are: they get no prompt and no special tokens."""

    def __init__(
        self,
        model: Model,
        inputs: Sequence[Input],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        name: str = "input",
    ) -> None:
        if isinstance(embedder := model.heads.embedder, str):
            raise RequestError(f"{model.name} cannot embed text: {embedder}", "model")
        whole = isinstance(dimensions, Integral) and not isinstance(dimensions, bool)
        if dimensions is not None and not (whole and 1 <= dimensions <= embedder.size):
            raise RequestError(f"dimensions must be from 1 to {embedder.size}, not {dimensions!r:.40}", "dimensions")
        self._embedder, self._size = embedder, dimensions or embedder.size
        prompt, context = _prompt(embedder, prompt_name), model.engine.max_model_len
        fitter = Fitter(model.tokenizer, min(context, embedder.max_tokens or context), truncate, name)
        lower = str.lower if embedder.wording.lower_case else str
        if embedder.wording.as_chat:
            texts, skipped = _as_chats(model, fitter, lower(prompt), inputs, embedder.wording.lower_case), 0
        else:
            texts = fitter.fit([lower(prompt + each) if isinstance(each, str) else each for each in inputs])
            skipped = _prompt_length(model, lower(prompt)) if prompt and not embedder.pools_prompt else 0
        self._spans = [
            range(min(skipped * isinstance(each, str), len(text.tokens) - 1), len(text.tokens))
            for each, text in zip(inputs, texts, strict=True)
        ]
        super().__init__(model, texts, [_probe(embedder.pooling, span) for span in self._spans], name)

    def vectors(self) -> Floats:
        """Once it has ended. Raises EngineError if it failed."""
        embedder, vectors = self._embedder, np.empty((len(self.texts), self._size), np.float32)
        for row, states, span in zip(vectors, self.states(), self._spans, strict=True):
            vector = embedder.finish(np.concatenate([_pooled(mode, states, span) for mode in embedder.pooling]))
            cut = vector[: self._size]
            row[:] = normalize(cut) if embedder.normalizes and len(cut) < len(vector) else cut
        return vectors


def _prompt(embedder: Embedder, name: str | None) -> str:
    prompts, name = embedder.wording.prompts, embedder.wording.default_prompt if name is None else name
    if name is not None and not (isinstance(name, str) and name in prompts):
        known = ", ".join(map(repr, prompts)) or "none"
        raise RequestError(f"there is no prompt named {name!r:.80}; the model declares {known}", "prompt_name")
    return "" if name is None else prompts[name]


def _prompt_length(model: Model, prompt: str) -> int:
    """With the special tokens before it."""
    tokens = model.tokenizer.encode(prompt, add_special_tokens=True)
    return len(tokens) - any(token in model.tokenizer.special_ids.values() for token in tokens[-1:])


def _as_chats(model: Model, fitter: Fitter, prompt: str, inputs: Sequence[Input], lower: bool) -> list[Text]:
    """The prompt is a system message. A cut keeps what the template writes after the text."""

    def tokens(text: str) -> list[int]:
        messages = (Message("system", prompt),) * bool(prompt) + (Message("user", text.lower() if lower else text),)
        return model.text_prompt(model.template.render(Conversation(messages, "closed")), add_special_tokens=False)

    ending = common_length(tokens("a")[::-1], tokens("0")[::-1])
    return [
        fitter.fit_tokens(each, index)
        if isinstance(each, list)
        else fitter.fit_tokens(tokens(str(each)), index, ending)
        for index, each in enumerate(inputs)
    ]


def _probe(modes: Sequence[Pooling], span: range) -> Probe:
    """Where one row serves the only mode, the engine sends just that."""
    match modes:
        case ["cls"]:
            return Probe(positions=span[:1])
        case ["lasttoken"]:
            return Probe(positions=span[-1:])
    return Probe(positions=span, mean=set(modes) <= {"mean", "mean_sqrt_len_tokens"})


def _pooled(mode: Pooling, states: Floats, span: range) -> Floats:
    pooled: Floats
    match mode:
        case "cls" | "lasttoken":
            pooled = states[0 if mode == "cls" else -1]
        case "max":
            pooled = states.max(0)
        case "weightedmean":
            pooled = np.average(states, 0, np.array(span) + 1).astype(np.float32)
        case "mean" | "mean_sqrt_len_tokens":
            pooled = states.mean(0) * np.float32(1 if mode == "mean" else len(span) ** 0.5)
    return pooled
