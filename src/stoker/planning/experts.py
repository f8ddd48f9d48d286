"""How much memory each tier needs, from shapes alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import PackedExperts
from stoker.graph.program import Op

# Copying this much takes milliseconds, beside which the launches for one wave of prefill are cheap.
_WAVE_BYTES = 48 << 20


def expert_ops(ops: Iterable[Op]) -> list[Experts]:
    """One for each set of weights."""
    return list({op.first_weight: op for op in ops if isinstance(op, Experts)}.values())


@dataclass(frozen=True)
class ExpertSizes:
    """Of the layers that share a pool. Any slot can hold any of their experts."""

    counts: tuple[int, ...]
    blob_bytes: tuple[int, ...]

    @classmethod
    def of(cls, ops: Iterable[Op]) -> Self:
        layers = expert_ops(ops)
        return cls(
            tuple(op.count for op in layers),
            tuple(PackedExperts(op.projections[:3]).blob_bytes for op in layers),
        )

    @property
    def total_bytes(self) -> int:
        return sum(count * size for count, size in zip(self.counts, self.blob_bytes, strict=True))

    @property
    def slot_bytes(self) -> int:
        return max(self.blob_bytes, default=0)

    @property
    def least_slots(self) -> int:
        """One step may route to every expert of a layer."""
        return max(self.counts, default=0)

    @property
    def least_host_bytes(self) -> int:
        return min(self.total_bytes, self.least_slots * self.slot_bytes)

    @property
    def wave_slots(self) -> int:
        """Prefill copies this many experts to a device while it computes with as many others."""
        return max(1, min(_WAVE_BYTES // max(1, self.slot_bytes), self.least_slots // 4))

    @property
    def staging_bytes(self) -> int:
        """All that the strategy `cpu` needs on a device."""
        return 2 * self.wave_slots * self.slot_bytes

    @property
    def least_device_bytes(self) -> int:
        """For `offload` and `hybrid`."""
        return self.staging_bytes + self.least_slots * self.slot_bytes

    def cache_slots(self, device_bytes: int) -> int:
        return max(0, min(sum(self.counts), (device_bytes - self.staging_bytes) // max(1, self.slot_bytes)))


def check_host_budget(sizes: ExpertSizes, budget: int | None) -> None:
    if budget is not None and budget < sizes.least_host_bytes:
        raise ConfigError(
            f"expert_memory is {human(budget)}, but one step may need all {sizes.least_slots} experts of a layer; "
            f"give at least {-(-sizes.least_host_bytes // 2**20)}MiB"
        )
