"""What a memory plan decides. It is plain data, so it can be printed, or sent to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.placement.memory_plan import MemoryPlan

Strategy = Literal["resident", "offload", "cpu", "hybrid"]


@dataclass(frozen=True)
class Stage:
    """Layers that run on one device, with their cache. The last stage also has the output head."""

    device: str  # as torch names it
    backend: Literal["native", "torch"]
    layers: range


@dataclass(frozen=True)
class ExpertPlan:
    """With `adaptive`, measured steps may move the strategy away from `strategy`."""

    strategy: Strategy = "resident"
    adaptive: bool = False
    device_bytes: Mapping[str, int] = field(default_factory=dict)  # each device's slots and staging buffers
    pinned_bytes: int = 0
    host_bytes: int | None = None  # if set, the other experts are read from disk


@dataclass(frozen=True)
class Placement:
    stages: tuple[Stage, ...]
    memory: MemoryPlan
    step_tokens: int
    dtype: Literal["float16", "bfloat16", "float32"] = "float32"
    experts: ExpertPlan = ExpertPlan()
    embed_on_host: bool = False
    sequences: int = 64
