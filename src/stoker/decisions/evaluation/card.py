"""What is known of a decision model before it is asked anything."""

from dataclasses import dataclass, field

from stoker.system.textfile import Json


@dataclass(frozen=True)
class Card:
    """`questions` are the fixed ones that it was tuned on. `identity` is a stoker server's name for it, and digest."""

    questions: Json = field(default_factory=dict)
    has_target: bool = False
    identity: list[str] | None = None
