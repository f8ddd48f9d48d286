"""What the routes that embed and score have in common."""

from collections.abc import Callable, Sized

from stoker.errors import RequestError
from stoker.runtime.reading import ReadingJob
from stoker.server.bodies import Json
from stoker.server.exchange import Exchange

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


def check_inputs(body: Json, inputs: Sized, name: str) -> None:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{name} must have from 1 to {MAX_INPUTS} items, not {len(inputs)}", name)
    for other in _OTHER_TRUNCATIONS:
        if body.get(other) is not None:
            raise RequestError(f"{other} is not supported; set truncate to true", other, "unsupported_parameter")


def usage(job: ReadingJob) -> Json:
    return {"prompt_tokens": job.token_count, "total_tokens": job.token_count}
