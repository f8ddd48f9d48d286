"""Which of this machine's RAM and GPUs a deployment is given."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.cache import CacheMap
from stoker.graph.program import Program
from stoker.llm.draft import draft_config
from stoker.llm.opening import open_adapted, open_program
from stoker.llm.reward_settings import reward_memory
from stoker.llm.vision.outline import outline_tower, reserved_for
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.memory_plan import human
from stoker.planning.plan import Plan
from stoker.planning.planner import plan_model

# What a plan leaves out: the interpreter and tokenizer, then PyTorch, then each process's CUDA context. Estimates.
_PROCESS_BYTES, _TORCH_BYTES, _CONTEXT_BYTES = 192 * 2**20, 2 * 2**30, 640 * 2**20


@dataclass(frozen=True)
class Allotment:
    """`gpus` has the bytes taken on each, by its name in the control process. `settings` keep it to them."""

    ram: int
    settings: Mapping[str, Any]
    gpus: Mapping[str, int] = field(default_factory=dict)

    def visible_devices(self, inherited: str | None) -> str:
        """CUDA_VISIBLE_DEVICES, given the control process's own."""
        ordinals = [int(device.removeprefix("cuda:")) for device in self.gpus if device != "mps"]
        return ",".join(inherited.split(",")[each].strip() if inherited else str(each) for each in ordinals)


@dataclass(frozen=True)
class Need:
    """A reward model and a vision tower take `extra_ram`, or `extra_on_gpu`."""

    config: Config
    program: Program
    draft: Program | None = None
    extra_ram: int = 0
    extra_on_gpu: int = 0

    @classmethod
    def of(cls, config: Config, machine: Hardware) -> "Need":
        """Reads only headers."""
        draft, (checkpoint, program, _) = draft_config(config), open_adapted(config)
        extra = Counter(reward_memory(config, machine)) + Counter(reserved_for(outline_tower(config, checkpoint)))
        return cls(config, program, open_program(draft)[1] if draft else None, extra.pop("cpu", 0), extra.total())


def allot(need: Need, machine: Hardware, budget: int, taken: Sequence[Allotment]) -> Allotment:
    """Raises ConfigError if it does not fit beside those that are `taken`."""
    config, room = need.config, budget - sum(each.ram for each in taken)
    tokens = max(config.max_model_len or need.program.context, config.kv_reserve_tokens or 0)
    layout = CacheMap(need.program, config.kv_cache_dtype).layout
    cache = config.kv_cache_memory or layout.peak_bytes(tokens, config.step_tokens)
    need = replace(need, config=replace(config, kv_cache_memory=cache))
    if machine.gpus:
        found = _on_gpus(need, replace(machine, ram=max(0, room)), taken)
    else:
        plan = plan_model(need.config, need.program, replace(machine, ram=2**60), need.draft)
        found = Allotment(
            _bytes_on(plan, "cpu") + need.extra_ram + _PROCESS_BYTES, {"device": "cpu", "kv_cache_memory": cache}
        )
    if found.ram > room:
        raise ConfigError(
            f"it needs {human(found.ram)} of RAM, and {human(max(0, room))} of the memory budget of {human(budget)} "
            "is left; deactivate another submission, or see --memory-budget"
        )
    return found


def _on_gpus(need: Need, machine: Hardware, taken: Sequence[Allotment]) -> Allotment:
    """Small models share a GPU. One that no choice holds whole gets every idle GPU, and puts the rest in RAM."""
    beside = _CONTEXT_BYTES + need.extra_on_gpu
    used = {gpu.device: sum(each.gpus.get(gpu.device, 0) for each in taken) for gpu in machine.gpus}
    left = [replace(gpu, free=gpu.free - used[gpu.device] - beside) for gpu in machine.gpus if not gpu.problem]
    left = [gpu for gpu in left if gpu.free > 0]
    idle = [gpu for gpu in left if not used[gpu.device]]
    config = replace(need.config, device="mps" if need.config.device == "mps" else "cuda")
    refusal = "none has memory to spare"
    for gpus, last_resort in _choices(left, idle, config.local_ranks):
        names = [gpu.device if gpu.device == "mps" else f"cuda:{index}" for index, gpu in enumerate(gpus)]
        seen = tuple(replace(gpu, device=name) for gpu, name in zip(gpus, names, strict=True))
        try:
            plan = plan_model(config, need.program, replace(machine, gpus=seen), need.draft)
        except ConfigError as error:
            refusal = str(error)
            continue
        whole = not plan.notices and plan.placement.experts.strategy == "resident"
        if whole or last_resort:
            shares = {
                gpu.device: (_bytes_on(plan, name) if whole and len(gpus) == 1 else gpu.free) + beside
                for gpu, name in zip(gpus, names, strict=True)
            }
            # Left to itself, it would size its steps by all that is free when it starts.
            settings = {
                "device": config.device,
                "kv_cache_memory": config.kv_cache_memory,
                "max_num_batched_tokens": plan.placement.step_tokens,
                "max_num_seqs": plan.placement.sequences,
            }
            return Allotment(
                _bytes_on(plan, "cpu") + need.extra_ram + _TORCH_BYTES * config.local_ranks, settings, shares
            )
    raise ConfigError(f"no GPU has room for it ({refusal}); deactivate another submission")


def _choices(left: list[Gpu], idle: list[Gpu], ranks: int) -> Iterator[tuple[list[Gpu], bool]]:
    if ranks == 1:  # the emptiest first, so that models share compute only when they must
        yield from (([gpu], False) for gpu in sorted(left, key=lambda gpu: -gpu.free))
        yield from ((idle[:count], False) for count in range(2, len(idle)))
    if len(idle) >= ranks:
        yield (idle[:ranks] if ranks > 1 else idle), True


def _bytes_on(plan: Plan, device: str) -> int:
    return sum(sum(each.items.values()) for each in plan.budgets if each.device == device)
