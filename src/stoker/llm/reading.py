"""A job that reads hidden states from texts, and generates nothing."""

import re
from collections.abc import Sequence

from stoker.checkpoint.weight import Floats
from stoker.engine.request import Probe, SamplingParams
from stoker.errors import RequestError
from stoker.llm.job import Job, Prompt
from stoker.llm.model import Model
from stoker.llm.texts import Text

_NOTHING = SamplingParams(max_tokens=0)


class ReadingJob(Job):
    """`name` is what the caller calls the texts."""

    def __init__(self, model: Model, texts: Sequence[Text], probes: Sequence[Probe], name: str) -> None:
        self.texts, self._scale = texts, model.heads.scale
        prompts = [text_prompt(model, *each) for each in zip(texts, probes, strict=True)]
        try:
            super().__init__(model.engine, ((prompt, _NOTHING) for prompt in prompts))
        except RequestError as error:
            raise RequestError(re.sub("^prompt", name, str(error)), name, error.code) from None

    @property
    def token_count(self) -> int:
        return sum(len(text.tokens) for text in self.texts)

    def states(self) -> list[Floats]:
        return [each.hidden * self._scale for each in self.probed() if each.hidden is not None]


def text_prompt(model: Model, text: Text, probe: Probe) -> Prompt:
    return Prompt(text.tokens, model.adapter, probe=probe, token_types=text.types)
