"""What a store adds to a model's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Preset:
    """Defaults for requests. `messages` are the roles and texts that open every chat, after its system prompt.

    `params` has the names of `SamplingParams`. `template` is for a file that has no chat template.
    """

    system: str = ""
    messages: tuple[tuple[Literal["system", "user", "assistant"], str], ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    stops: tuple[str, ...] = ()
    template: str | None = None
