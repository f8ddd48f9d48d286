"""What the routes that embed and score have in common."""

from collections.abc import Callable, Sized

import msgspec

from stoker.errors import RequestError
from stoker.llm.texts import ReadingJob
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.http.known import Fields

MAX_INPUTS = 4096

# Other servers' ways to ask for a cut, each with a meaning of its own.
_OTHER_TRUNCATIONS = ("truncate_prompt_tokens", "max_tokens_per_doc", "truncation_direction", "truncation_side")


class ReadingExchange(Exchange):
    """Its answer is never streamed."""

    def __init__(self, job: ReadingJob, answer: Callable[[], Json]) -> None:
        super().__init__(job, streamed=False)
        self._answer = answer

    @property
    def is_bulky(self) -> bool:
        return len(self.job.requests) > 8

    def answer(self) -> Json:
        return self._answer()

    def frames(self) -> bytes:
        return b""

    last_frames = heartbeat = frames


def reading_fields(request: type[msgspec.Struct], harmless: str = "") -> Fields:
    return Fields(
        request,
        honoured="model",
        harmless=f"{harmless} user priority",
        refused={name: () for name in _OTHER_TRUNCATIONS if name not in request.__struct_fields__},
        instead=dict.fromkeys(_OTHER_TRUNCATIONS, "truncate"),
    )


def check_inputs(inputs: Sized, name: str) -> None:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{name} must have from 1 to {MAX_INPUTS} items, not {len(inputs)}", name)


def usage(job: ReadingJob) -> Json:
    return {"prompt_tokens": job.token_count, "total_tokens": job.token_count}
