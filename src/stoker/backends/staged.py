"""Building a runner whose layers are on the torch back end, or spread over several devices."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch

from stoker import _native
from stoker.backends.cpu.loading import report_experts
from stoker.backends.cpu.lowering import Resources
from stoker.backends.cpu.runner import NativeRunner
from stoker.backends.cpu.threads import compute_pool, spread_over_nodes
from stoker.backends.experts.tiers import ExpertTiers
from stoker.backends.pipeline import LogitsRunner, Pipeline, pools_of
from stoker.backends.readying import capture_graphs, make_ready
from stoker.backends.runner import Batch, Chunk, Lender, Reading, Wait
from stoker.backends.torch.batches import Bounds
from stoker.backends.torch.device import Device
from stoker.backends.torch.graphs import CudaRecorder, Recorder
from stoker.backends.torch.guard import GuardedKernels
from stoker.backends.torch.kernels import Handler, Kernels
from stoker.backends.torch.lowering import DeviceResources, outside_graphs
from stoker.backends.torch.reference import ReferenceKernels
from stoker.backends.torch.runner import TorchRunner
from stoker.backends.torch.triton import load_kernels
from stoker.backends.torch.weights import Uploader
from stoker.checkpoint.weight import Floats
from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError, ModelError
from stoker.graph.cache import CacheMap, DeviceCacheMap, joined_layout
from stoker.graph.ops.experts import Experts
from stoker.graph.packing import Packer
from stoker.graph.pipeline import split
from stoker.graph.program import Op, Program
from stoker.planning.plan import Placement, Stage
from stoker.system.memory import SlotMemory
from stoker.system.progress import Progress, no_progress

log = logging.getLogger("stoker")


class StagedRunner(Pipeline):
    """The stages, and the tiers that keep their experts."""

    def __init__(self, stages: Sequence[LogitsRunner], tiers: ExpertTiers, guesses: int) -> None:
        super().__init__(stages)
        self.tiers, self._generation = tiers, tiers.generation
        self._guesses, self._emptied = guesses, False
        self._on_torch = [stage for stage in stages if isinstance(stage, TorchRunner)]
        self._sheds: list[int] = []  # the bytes of expert slots in each

    @property
    def overlaps(self) -> bool:
        """Other stages, ranks and tiers of experts each wait for the device within a step."""
        alone = len(self.stages) == len(self._on_torch) == 1
        return alone and not self._on_torch[0].in_lockstep and not self.tiers.devices

    def start(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Callable[[Batch], Wait]:
        read = self._on_torch[0].start(chunks, rows)

        def noting(batch: Batch) -> Wait:
            wait, self._emptied = read(batch), False
            return wait

        return noting

    def step(self, batch: Batch) -> list[Reading]:
        self._begin_step(batch.chunks)
        captures = sum(stage.captures for stage in self._on_torch)
        readings, self._emptied = super().step(batch), False
        if captures == sum(stage.captures for stage in self._on_torch):  # a capture would be timed as a slow step
            self.tiers.end_step()
        return readings

    def logits(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Iterator[Floats]:
        self._begin_step(chunks)
        yield from super().logits(chunks, rows)

    def replays(self, chunks: Sequence[Chunk]) -> bool:
        """Whether they would run as graphs."""
        return any(stage.graph_shape(chunks) for stage in self._on_torch)

    def shed_memory(self) -> str | None:
        """Between steps. Says what it gave back, if anything."""
        slots = self.tiers.shed_memory()
        self._drop_stale_graphs()
        spare = sum(stage.device.empty_cache() for stage in self._on_torch)
        # A step that fails leaves spare memory behind, and giving that back again would not help it.
        if not slots and (self._emptied or not spare):
            return None
        self._emptied = True
        self._sheds.append(slots)
        return f"gave back {human(slots)} of expert slots" if slots else f"gave back {human(spare)} of spare memory"

    def restore_memory(self) -> None:
        """Undoes the latest shed."""
        if self._sheds and self._sheds[-1]:
            with self._on_torch[0].device.at_work():
                self.tiers.regain_memory()
        del self._sheds[-1:]

    def _begin_step(self, chunks: Sequence[Chunk]) -> None:
        counts = [len(chunk.tokens) for chunk in chunks]
        decoding = max(counts) <= 1 + self._guesses
        self._drop_stale_graphs()
        if not decoding:  # replies do not stop for a capture, and go without graphs until a prompt comes
            for stage in (stage for stage in self._on_torch if not stage.may_capture):
                stage.may_capture = True
                capture_graphs(stage, self.tiers)
        self.tiers.begin_step(sum(counts), decoding)
        self._drop_stale_graphs()

    def _drop_stale_graphs(self) -> None:
        if self._generation != self.tiers.generation:
            self._generation = self.tiers.generation
            for stage in self._on_torch:
                stage.drop_graphs()
                stage.may_capture = False


def load_staged(
    config: Config,
    program: Program,
    placement: Placement,
    progress: Progress = no_progress,
    *,
    handlers: Mapping[type[Op], Handler] | None = None,
    lender: Lender | None = None,
) -> StagedRunner:
    """Returns once every kernel is compiled and the graphs are captured."""
    try:
        builder = _Builder(config, program, placement, handlers or {}, lender)
        runner = builder.build()
        builder.fill(progress)
        builder.warm_up()
    except (MemoryError, torch.OutOfMemoryError) as error:
        cause = str(error).partition("\n")[0]
        cure = "lower --gpu-memory-utilization or --max-num-batched-tokens"
        raise ConfigError(f"memory ran out while loading {config.model}; {cure} ({cause})") from None
    return runner


def kernels_for(device: Device, dtype: torch.dtype) -> Kernels:
    with device.current():
        return load_kernels(device.place, dtype)


def kernel_set(device: str, dtype: str) -> str:
    """The name of the kernels that a stage on `device` would get."""
    return "reference" if isinstance(kernels_for(Device(device), getattr(torch, dtype)), ReferenceKernels) else "triton"


def recorders_for(device: Device, kernels: Kernels) -> Callable[[], Recorder] | None:
    return CudaRecorder if device.is_cuda and kernels.capturable else None


class _Builder:
    def __init__(
        self,
        config: Config,
        program: Program,
        placement: Placement,
        handlers: Mapping[type[Op], Handler],
        lender: Lender | None,
    ) -> None:
        self._config, self._placement, self._handlers, self._lender = config, placement, handlers, lender
        self._processed = config.logprobs_mode == "processed_logprobs"
        self._guesses = config.guesses(native=placement.native)
        self._pool, self._isa = compute_pool(config.threads), _native.instruction_sets()[0]
        stages = [Stage("cpu", "native", range(0))] * placement.embed_on_host + list(placement.stages)
        parts = split(program, [stage.layers for stage in placement.stages], placement.embed_on_host)
        self._parts = list(zip(stages, parts, strict=True))
        tiered = [part for stage, part in self._parts if stage.backend == "native" or self._has_tiers(stage)]
        experts = [op for part in tiered for op in part.body if isinstance(op, Experts)]
        self._tiers = ExpertTiers(placement.experts, experts, self._pool, self._isa, placement.step_tokens)
        self._packer = Packer()
        self._on_torch: list[tuple[TorchRunner, DeviceResources, Program]] = []

    def build(self) -> StagedRunner:
        kind, lender = self._config.kv_cache_dtype, self._lender
        caches: list[CacheMap | DeviceCacheMap] = [
            (CacheMap if stage.backend == "native" else DeviceCacheMap)(lender.before(part) if lender else part, kind)
            for stage, part in self._parts
        ]
        layout, memory = joined_layout([cache.layout for cache in caches]), self._placement.memory
        counts = memory.pool_slots or tuple(max(1, memory.cache_bytes // size) for size in layout.slot_bytes)
        runners: list[LogitsRunner] = []
        for (stage, part), cache in zip(self._parts, caches, strict=True):
            slots = tuple(counts[pool] for pool in pools_of(cache.layout, layout))
            try:
                if isinstance(cache, CacheMap):
                    runners.append(self._native(part, cache, slots))
                else:
                    runners.append(self._torch(stage, part, cache, slots))
            except ConfigError:
                raise
            except (ValueError, ModelError) as error:
                raise ModelError(f"{self._config.model}: {error}") from None
        return StagedRunner(runners, self._tiers, self._guesses)

    def fill(self, progress: Progress) -> None:
        uploads = sum(resources.uploader.nbytes for _, resources, _ in self._on_torch)
        with progress("Loading weights", uploads + self._packer.arena.nbytes + self._tiers.nbytes) as advance:
            for _, resources, _ in self._on_torch:
                with resources.device.at_work():
                    resources.uploader.fill(self._pool.threads, advance)
            spread_over_nodes(self._packer.unfilled, self._pool.threads)
            self._packer.fill(self._pool.threads, advance)
            self._tiers.load(advance)
        if self._tiers.host.disk:
            report_experts(self._config, self._tiers.host)

    def warm_up(self) -> None:
        for runner, resources, part in self._on_torch:
            make_ready(runner, resources, part, self._tiers)

    def _has_tiers(self, stage: Stage) -> bool:
        plan = self._placement.experts
        return plan.strategy != "resident" and stage.device in plan.device_bytes

    def _native(self, part: Program, cache: CacheMap, slots: Sequence[int]) -> NativeRunner:
        pools = [SlotMemory(count, size) for count, size in zip(slots, cache.layout.slot_bytes, strict=True)]
        resources = Resources(self._pool, self._isa, self._packer, cache, pools, self._tiers.place_experts)
        return NativeRunner(part, resources, self._placement.step_tokens, self._processed)

    def _torch(self, stage: Stage, part: Program, cache: DeviceCacheMap, slots: tuple[int, ...]) -> TorchRunner:
        placement, device = self._placement, Device(stage.device)
        dtype, table = getattr(torch, placement.dtype), part.projections()[0].weight
        if stage.device == "cpu" and self._config.threads:
            torch.set_num_threads(self._config.threads)
        rows, sequences = placement.step_tokens, min(placement.sequences, placement.step_tokens)
        # In a step with prompts, tiers of experts need the host in every layer, and ranks gain little from padding.
        prompts = not self._has_tiers(stage) and not self._handlers
        sizes = table.rows, table.columns, rows, sequences, placement.memory.context, self._guesses
        bounds = Bounds(cache.layout, slots, *sizes, prompts)
        with device.at_work():
            kernels = kernels_for(device, dtype) if self._config.triton else ReferenceKernels(dtype)
            if kernels.capturable:
                kernels = GuardedKernels(kernels, dtype).kernels
            shapes = zip(slots, cache.layout.slot_bytes, strict=True)
            pools = self._lender.pools if self._lender else [device.reserve(shape) for shape in shapes]
            routed = partial(self._tiers.routed, device=stage.device, kernels=kernels)
            tiered = routed if self._has_tiers(stage) else None
            uploader = Uploader(device, dtype)
            resources = DeviceResources(device, kernels, dtype, uploader, cache, pools, tiered, self._handlers)
            recorders = recorders_for(device, kernels) if part.causal and self._config.cuda_graphs else None
            if recorders and (names := outside_graphs(part)):
                log.warning("%s has no Triton kernel, so decoding goes without CUDA graphs.", " and ".join(names))
                recorders = None
            runner = TorchRunner(part, resources, bounds, self._processed, recorders)
        self._on_torch.append((runner, resources, part))
        return runner
