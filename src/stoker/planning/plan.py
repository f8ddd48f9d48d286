"""What the planner is told, and what it decides. A plan is plain data, which can be sent to another process."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from stoker.config import Config
from stoker.graph.program import Program
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import MemoryPlan

Strategy = Literal["resident", "offload", "cpu", "hybrid"]
Dtype = Literal["float16", "bfloat16", "float32"]

CUDA_CONTEXT_BYTES = 640 << 20  # an estimate, for each process after the first that uses a GPU


@dataclass(frozen=True)
class ModelOutline:
    """A model as the planner sees it: its settings, and its programs' shapes. `vision` is a tower's bytes by device."""

    config: Config
    program: Program
    draft: Program | None = None
    vision: Mapping[str, int] = field(default_factory=dict)
    reward: "ModelOutline | None" = None


@dataclass(frozen=True)
class Allowance:
    """What a model is kept to under a budget, where its own settings say nothing. By default it may take all.

    Among `several` models, its settings were given for all of them, and apply as far as they suit it.
    """

    cache_bytes: int | None = None
    expert_bytes: int | None = None
    gpu_fraction: float | None = None
    images: bool = True
    several: bool = False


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
    ranks: int = 1  # with several, the stage is the first rank's, and the others take the GPUs that follow

    @property
    def native(self) -> bool:
        """Whether it runs without PyTorch."""
        return all(stage.backend == "native" for stage in self.stages)

    @property
    def on_cpu(self) -> bool:
        return all(stage.device == "cpu" for stage in self.stages)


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
    """Where one model goes on `hardware`. `notices` say where it is slower than the user may expect.

    The reward model's memory is not in `budgets`: it was taken from what they count as free.
    """

    hardware: Hardware
    placement: Placement
    budgets: tuple[Budget, ...]
    expert_slots: int = 0
    draft: Placement | None = None
    notices: tuple[str, ...] = ()
    images: bool = False  # whether memory is set aside for a vision tower
    reward: "Plan | None" = None

    @property
    def whole(self) -> bool:
        """Whether it gave up nothing for want of memory."""
        return not self.notices and (not self.hardware.gpus or self.placement.experts.strategy == "resident")

    @property
    def taken(self) -> Counter[str]:
        """The most bytes that it takes on each device, with its reward model."""
        taken = self.reward.taken_apart if self.reward else Counter[str]()
        for each in self.budgets:
            taken[each.device] += sum(each.items.values())
        return taken

    @property
    def taken_apart(self) -> Counter[str]:
        """The same, in a process of its own beside another model's."""
        return self.taken + Counter({device: CUDA_CONTEXT_BYTES for device in self.taken if device.startswith("cuda")})
