"""What a store, a made model or the settings add to a model's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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

    def under(self, other: "Preset") -> "Preset":
        """With what `other` has in place of its own."""
        given = {name: value for name, value in vars(other).items() if value}
        return replace(replace(self, **given), params={**self.params, **other.params})
