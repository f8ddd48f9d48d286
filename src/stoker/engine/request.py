"""What goes into the engine and what comes out. All of it is plain data."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stoker.checkpoint.weight import Floats

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
LOOP = "repetition_loop"  # the `stop_reason` of a reply that `stop_on_loop` cut short
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A field left as None takes the model's own default.

    At most one of `json_schema`, `regex`, `choices` and `grammar` (Lark or GBNF) constrains the answer.
    With `best_of` over `n`, that many replies are sampled and the `n` best are kept.
    With a `penalty_window`, all three penalties count only that many of the latest tokens, of prompt and reply alike.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    thinking_budget: int | None = None
    stop_on_loop: bool = False
    best_of: int | None = None
    penalty_window: int | None = None


@dataclass(frozen=True)
class Reasoning:
    """A reply may begin with reasoning between `start` and `end`, or the prompt may already be `inside` it.

    These are text, with special tokens spelt out. A constrained answer is made to begin with `answer`.
    """

    start: str
    end: str
    inside: bool = False
    answer: str = ""


@dataclass(frozen=True)
class Probe:
    """What to read from a prompt, with `max_tokens=0`. `Prefilled` brings it.

    That is the raw logits of `token_ids` after its last token, and the final hidden states at `positions`, which
    ascend, or their `mean`.
    """

    token_ids: Sequence[int] = ()
    positions: Sequence[int] = ()
    mean: bool = False


@dataclass(frozen=True, eq=False)
class Media:
    """`embeddings` take the place of the prompt's tokens from `start`. `key` is a hash of all that they depend on.

    With a `grid` of height and width, row i has the rope positions (p, p + i // width, p + i % width), where p is the
    next position, and what follows goes on from p + max(height, width). If `bidirectional`, each row attends to the
    later rows too, so all are computed in one step.
    """

    start: int
    embeddings: Floats
    key: bytes
    grid: tuple[int, int] | None = None
    bidirectional: bool = False


class Group(NamedTuple):
    """`size` requests that start once all are submitted. The prefix that they share is computed once."""

    id: str
    size: int


@dataclass(frozen=True)
class Request:
    """A prompt and how to continue it, from the protocol that read it to the scheduler. A job gives it its `id`.

    `adapter` is an index, or -1 for the base. `marks` are prompt lengths at which later prompts may part from it.
    Only requests with the same `salt` share cached prefixes.
    """

    id: str
    prompt: Sequence[int]
    params: SamplingParams
    adapter: int = -1
    marks: Sequence[int] = ()
    reasoning: Reasoning | None = None
    shown_ids: Sequence[int] = ()  # special tokens that keep their text when the others are skipped
    probe: Probe | None = None
    media: Sequence[Media] = ()  # in order
    group: Group | None = None
    token_types: Sequence[int] = ()  # which text of a pair each token is in; only an encoder reads them
    salt: bytes = b""
    prompt_index: int = 0  # how many of its job's requests come before it


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log-probability, and the likeliest `(token id, logprob)` pairs at its position."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Prefilled:
    """A request's first event. `logprobs`, if asked for, has one entry for each prompt token but the first.

    A probe gets `logits`, one for each of its token ids, and `hidden`, with a row for each position or one of the mean.
    """

    cached_tokens: int
    logprobs: tuple[Logprob, ...] | None = None
    queued_seconds: float = field(default=0.0, compare=False)
    prefill_seconds: float = field(default=0.0, compare=False)
    logits: Floats | None = field(default=None, compare=False)
    hidden: Floats | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is JSON text. From the model it is always an object; in a client's history it may be anything."""

    name: str
    arguments: str
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


@dataclass(slots=True)  # a frozen one takes five times as long to make, and each token makes one
class Delta:
    """One step of one choice. Its last has a `finish_reason`; with `max_tokens=0` that one has no token.

    `text` is what may be shown now: part of a character or of a stop string is held for a later step. The engine
    gives all of it as `text`, and a chat's reader moves what is not the answer to `reasoning` and `tool_calls`. A call
    comes whole, in the step that completes it. If the job asks, a long one is first a `partial_call` with the same id,
    a piece of its arguments in each step.
    `reasoning_tokens` is the choice's count so far, with the markers, and `decode_seconds` the time since `Prefilled`.
    """

    choice_index: int
    token_id: int | None
    text: str
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning_tokens: int = 0
    decode_seconds: float = field(default=0.0, compare=False)
    prompt_index: int = 0
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    partial_call: ToolCall | None = None


@dataclass(frozen=True, slots=True)
class Failed:
    """The last event of a request that the engine could not finish."""

    message: str
    dead_end: bool = False  # its own grammar could not be followed


Event = Prefilled | Delta | Failed
