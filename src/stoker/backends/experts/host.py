"""The host's tier: every expert in RAM, or as many as a budget allows."""

from collections.abc import Iterable

from stoker.backends.cpu.packing import PackedExperts, Packer
from stoker.backends.experts.disk import DiskCache, PagedExperts
from stoker.backends.experts.resident import ResidentExperts
from stoker.errors import ConfigError
from stoker.graph.ops import ExpertStore
from stoker.graph.program import Op
from stoker.planning.experts import ExpertSizes, expert_ops
from stoker.planning.memory_plan import human


def check_host_budget(sizes: ExpertSizes, budget: int | None) -> None:
    if budget is not None and budget < sizes.least_host_bytes:
        raise ConfigError(
            f"expert_memory is {human(budget)}, but one step may need all {sizes.least_slots} experts of a layer; "
            f"give at least {-(-sizes.least_host_bytes // 2**20)}MiB"
        )


class HostExperts:
    """For the experts among `ops`. `disk` is None if they all fit in `budget`."""

    def __init__(self, ops: Iterable[Op], budget: int | None, threads: int) -> None:
        layers = expert_ops(ops)
        self.sizes = sizes = ExpertSizes.of(layers)
        self._layers = {op.projections[0]: index for index, op in enumerate(layers)}
        self.disk: DiskCache | None = None
        if budget is None or budget >= sizes.total_bytes:
            return
        check_host_budget(sizes, budget)
        self.disk = DiskCache(sizes, budget, threads)

    def place(self, experts: PackedExperts, packer: Packer) -> ExpertStore:
        if self.disk is None:
            return ResidentExperts(experts, packer)
        return PagedExperts(self.disk, self._layers[experts.projections[0]], experts)
