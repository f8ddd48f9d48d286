"""What the server remembers of its requests: counts, distributions and the latest few. Never their text."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from stoker.engine.request import Delta, Prefilled
from stoker.llm.job import Job
from stoker.server.http.errors import problem_of

# A prefill on a CPU can take many minutes.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
CLIENT_LEFT = 499  # as in nginx
_RECENT = 20


@dataclass(frozen=True, kw_only=True)
class EngineUsage:
    """What the engine did for a request, by its own clock. Of several prompts, the times are the longest."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    queued_seconds: float
    prefill_seconds: float
    decode_seconds: float
    decode_tokens_per_second: float | None  # for one choice, whose first token came from the prefill
    finish_reason: str | None


@dataclass(kw_only=True)
class Record:
    """`route` is the route's pattern, if the path has one. `work` is None unless a prompt was prefilled."""

    time: float
    method: str
    path: str
    route: str | None
    status: int = CLIENT_LEFT
    model: str | None = None
    id: str | None = None
    seconds: float = 0.0
    load_seconds: float = 0.0
    error_code: str | None = None
    error_param: str | None = None
    work: EngineUsage | None = None

    def note_error(self, error: Exception) -> None:
        """Not its message, nor more of its field than the first name, since those may quote the request."""
        problem = problem_of(error)
        field = re.match(r"[a-z_]{1,40}", problem.param or "")
        self.error_code, self.error_param = problem.code, field[0] if field else None


def work_of(*jobs: Job) -> EngineUsage | None:
    """Also of a job that was cut short."""
    prefills, lasts = [], {}
    counts: Counter[tuple[str, int]] = Counter()
    for request, event in [(job.requests[index].id, event) for job in jobs for index, event in list(job.events)]:
        if isinstance(event, Prefilled):
            prefills.append(event)
        elif isinstance(event, Delta):
            lasts[request, event.choice_index] = event
            counts[request, event.choice_index] += event.token_id is not None
    if not prefills:
        return None
    slowest = max(lasts, key=lambda key: lasts[key].decode_seconds, default=None)
    seconds, steps = (lasts[slowest].decode_seconds, counts[slowest] - 1) if slowest else (0.0, 0)
    return EngineUsage(
        prompt_tokens=sum(len(request.prompt) for job in jobs for request in job.requests),
        cached_tokens=sum(each.cached_tokens for each in prefills),
        generated_tokens=counts.total() + sum(job.discarded_tokens for job in jobs),
        queued_seconds=max(each.queued_seconds for each in prefills),
        prefill_seconds=max(each.prefill_seconds for each in prefills),
        decode_seconds=seconds,
        decode_tokens_per_second=steps / seconds if steps > 0 and seconds else None,
        finish_reason=lasts[slowest].finish_reason if slowest else None,
    )


@dataclass
class Histogram:
    """Plain counts, so that prometheus-client is imported only when something scrapes."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    total: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds


class RequestLedger:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str, int]] = Counter()  # by model, route and status
        self.times: defaultdict[tuple[str, str], Histogram] = defaultdict(Histogram)  # by stage and model
        self.recent: deque[Record] = deque(maxlen=_RECENT)
        self.recent_without_model: deque[Record] = deque(maxlen=_RECENT)  # refused before they reached one

    def add(self, record: Record) -> None:
        self.requests[record.model or "", record.route or "", record.status] += 1
        if record.model:
            self.recent.appendleft(record)
        elif record.status != CLIENT_LEFT:
            self.recent_without_model.appendleft(record)
        if record.model and (work := record.work):
            stages = {
                "request": record.seconds,
                "queue": work.queued_seconds,
                "prefill": work.prefill_seconds,
                "time_to_first_token": record.load_seconds + work.queued_seconds + work.prefill_seconds,
            }
            if work.decode_tokens_per_second:
                stages["time_per_output_token"] = 1 / work.decode_tokens_per_second
            for stage, seconds in stages.items():
                self.times[stage, record.model].add(seconds)
