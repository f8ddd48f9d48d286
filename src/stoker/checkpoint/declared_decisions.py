"""What a GGUF file declares about its decisions, under the keys that llama-server reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.checkpoint.pointer_head import PointerHead

Kind = Literal["kev", "lev", "openjev", "lfm2-d1"]
# The most options in each bucket but the last.
_BUCKETS = {"2": 2, "3_5": 5, "6_10": 10}, "11"
_LEV_BUCKETS = {"small": 8, "mid": 26}, "large"


@dataclass(frozen=True)
class DeclaredDecisions:
    """`temperatures` are by `TYPE` or `TYPE.BUCKET`, and `score_bias` by `LEVELS.LEVEL`.

    Only a `head` with stand-ins for kev's delimiters has no `template`.
    """

    kind: Kind
    template: str | None
    temperatures: Mapping[str, float]
    score_bias: Mapping[str, float] = field(default_factory=dict)
    head: PointerHead | None = None

    def temperature(self, type: str, options: int) -> float:
        buckets, last = _LEV_BUCKETS if self.kind == "lev" else _BUCKETS
        bucket = next((name for name, most in buckets.items() if options <= most), last)
        return self.temperatures.get(f"{type}.{bucket}", self.temperatures.get(type, 1.0))
