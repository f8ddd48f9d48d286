"""What a given arrangement on GPUs would take of each device's memory. `gpu_plan.py` chooses one."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stoker.config import Config
from stoker.planning.experts import ExpertSizes
from stoker.planning.footprint import Footprint
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.plan import Budget, Dtype, Strategy

Runs = Mapping[str, range]
"""Each device's layers, in order."""

EXPERT_SLOTS, HOST_EXPERTS = "expert slots", "experts"
WHOLE = 4096  # the unit of a share of the experts

_MIB = 1 << 20
# Allowances: for what PyTorch's allocator does not see (kernels, cuBLAS, graphs), for NCCL, and for PyTorch in RAM.
_RUNTIME, _COLLECTIVES, _HOST_RUNTIME = 256 * _MIB, 512 * _MIB, 1024 * _MIB
# WSL2 pages a full GPU's memory to RAM rather than fail, and its desktop shares the card.
_MARGIN, _MARGIN_ON_WSL = (256 * _MIB, 0.03), (768 * _MIB, 0.06)
_HOST_MARGIN = 0.1


@dataclass(frozen=True)
class Demand:
    """`cache_tokens` is at least `context`. `expert_share` of the experts have a slot, if that is enough to run."""

    context: int
    cache_tokens: int
    step_tokens: int
    sequences: int
    snapshots: int
    strategy: Strategy = "resident"
    embed_on_host: bool = False
    expert_share: int = 0


@dataclass(frozen=True)
class MemoryLedger:
    config: Config
    hardware: Hardware
    model: Footprint
    draft: Footprint | None
    dtype: Dtype

    @property
    def cpu_backend(self) -> Literal["native", "torch"]:
        return "torch" if self.config.backend == "torch" else "native"

    def pool_slots(self, demand: Demand, model: Footprint | None = None) -> tuple[int, ...]:
        """Each pool has a spare slot, into which a cached prefix is copied."""
        layout = (model or self.model).layout
        pages, slots = layout.pages(demand.cache_tokens), []
        for reach in layout.reaches:
            # Long sequences need few windowed pages and short ones need them all, so they get a part.
            part = pages // 4 if reach.window and not all(each.window for each in layout.reaches) else pages
            slots.append(max(layout.peak_pages(reach, demand.context, demand.step_tokens), part) + 1)
        guesses = self.config.guesses(native=False)  # each holds a state for one step
        return (*slots, demand.sequences + demand.snapshots + guesses + 1) if layout.state_bytes else tuple(slots)

    def cache_bytes(self, demand: Demand, model: Footprint | None = None) -> int:
        sizes = (model or self.model).layout.slot_bytes
        return sum(count * size for count, size in zip(self.pool_slots(demand, model), sizes, strict=True))

    def assign(self, demand: Demand, gpus: Sequence[Gpu], *, spill: bool) -> Runs:
        """Fills GPUs from the output head backwards. What is left goes to the CPU, or overfills a GPU."""
        runs, stop = {}, len(self.model.layers)
        for gpu in reversed(gpus):

            def excess(count: int, gpu: Gpu = gpu, stop: int = stop) -> int:
                return -self.gpu_budget(demand, gpu, range(stop - count, stop)).slack

            if count := bisect_right(range(1, stop + 1), 0, key=excess):
                runs[gpu.device], stop = range(stop - count, stop), stop - count
        if not runs:
            runs[max(gpus, key=lambda gpu: gpu.free).device], stop = range(stop - 1, stop), stop - 1
        if stop:
            device = "cpu" if spill else next(reversed(runs))
            runs[device] = range(runs[device].stop if device in runs else stop)
        return dict(reversed(runs.items()))

    def budgets(self, demand: Demand, runs: Runs) -> list[Budget]:
        """The host's is last."""
        gpus = {gpu.device: gpu for gpu in self.hardware.gpus}
        on_gpus = [self.gpu_budget(demand, gpus[device], run) for device, run in runs.items() if device != "cpu"]
        return [*on_gpus, self._host_budget(demand, runs)]

    def gpu_budget(self, demand: Demand, gpu: Gpu, layers: range) -> Budget:
        experts, items = self.model.experts(layers), self._stage(demand, gpu, "torch", layers)
        if demand.strategy == "resident":
            items["experts"] = experts.total_bytes
        elif demand.strategy == "cpu":
            items["expert staging"] = experts.staging_bytes
        else:
            slots = max(experts.least_slots, sum(experts.counts) * demand.expert_share // WHOLE)
            items |= {"expert staging": experts.staging_bytes, EXPERT_SLOTS: slots * experts.slot_bytes}
        items["runtime"] = _RUNTIME + _COLLECTIVES * (self.config.tensor_parallel_size > 1)
        least, share = _MARGIN_ON_WSL if self.hardware.wsl else _MARGIN
        if (taken := self.config.gpu_memory_utilization) is not None:
            least, share = 0, 1 - taken
        return Budget(gpu.device, gpu.free, items, max(least, int(gpu.free * share)))

    def prefill_reserve(self, demand: Demand, gpu: Gpu) -> int:
        """The activations that only steps with prompts in them need, where experts are in tiers."""
        rows = demand.sequences * (1 + self.config.guesses(native=False))
        decoding = replace(demand, step_tokens=min(rows, demand.step_tokens))
        most, least = (self._stage(each, gpu, "torch", self.model.layers)["activations"] for each in (demand, decoding))
        return most - least

    def host_experts(self, demand: Demand, runs: Runs) -> ExpertSizes:
        return self.model.experts(runs.get("cpu", ()) if demand.strategy == "resident" else self.model.layers)

    def _host_budget(self, demand: Demand, runs: Runs) -> Budget:
        items = self._stage(demand, None, self.cpu_backend, runs["cpu"]) if "cpu" in runs else {}
        items |= {"embedding": self.model.embedding * demand.embed_on_host, "runtime": _HOST_RUNTIME}
        experts, free = self.host_experts(demand, runs), self.hardware.ram
        margin = min(int(free * _HOST_MARGIN), 2048 * _MIB)
        room = self.config.expert_memory or max(experts.least_host_bytes, free - margin - sum(items.values()))
        return Budget("cpu", free, items | {HOST_EXPERTS: min(experts.total_bytes, room)}, margin)

    def _stage(self, demand: Demand, gpu: Gpu | None, backend: str, layers: range) -> dict[str, int]:
        model, step = self.model, (gpu, backend, demand.step_tokens, demand.sequences, self.dtype)
        items = {"weights": model.weights(layers, demand.embed_on_host)}
        pools = zip(self.pool_slots(demand), model.slot_bytes(layers), strict=True)
        for reach, (count, size) in zip((*model.layout.reaches, None), pools, strict=False):
            if reach is None:
                items |= {"recurrent states": (count - demand.snapshots) * size, "snapshots": demand.snapshots * size}
            else:
                name = f"KV cache, window {reach.window}" if reach.window else "KV cache"
                items[name] = items.get(name, 0) + count * size
        items["activations"] = model.activations(*step, demand.strategy == "resident")
        if demand.strategy != "resident":
            items["activations"] += 8 * demand.step_tokens * model.width  # the tiers' two fp32 sums
        if (draft := self.draft) and model.layers[-1] in layers:
            weights = draft.weights(draft.layers) + draft.experts(draft.layers).total_bytes
            items["draft model"] = weights + self.cache_bytes(demand, draft) + draft.activations(*step)
        return items
