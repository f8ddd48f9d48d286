"""What a memory plan decides. It is plain data, so it can be printed, or sent to another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.planning.memory_plan import MemoryPlan

Strategy = Literal["resident", "offload", "cpu", "hybrid"]
Dtype = Literal["float16", "bfloat16", "float32"]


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
    lent_bytes: Mapping[str, int] = field(default_factory=dict)  # of each device's activations, to slots in decoding


@dataclass(frozen=True)
class Placement:
    stages: tuple[Stage, ...]
    memory: MemoryPlan
    step_tokens: int
    dtype: Dtype = "float32"
    experts: ExpertPlan = ExpertPlan()
    embed_on_host: bool = False
    sequences: int = 64

    @property
    def native(self) -> bool:
        """Whether it runs without PyTorch."""
        return all(stage.backend == "native" for stage in self.stages)


@dataclass(frozen=True)
class Budget:
    """What one device's free memory goes to, in bytes. `margin` is to stay free."""

    device: str
    free: int
    items: Mapping[str, int]
    margin: int = 0

    @property
    def spare(self) -> int:
        return self.free - sum(self.items.values())

    @property
    def slack(self) -> int:
        return self.spare - self.margin


@dataclass(frozen=True)
class Plan:
    """`notices` say where it is slower than the user may expect."""

    placement: Placement
    budgets: tuple[Budget, ...]
    expert_slots: int = 0
    draft: Placement | None = None
    notices: tuple[str, ...] = ()
