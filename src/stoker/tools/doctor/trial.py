"""What `--gpu` runs, and on what."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.hardware import Gpu, Hardware
from stoker.planning.plan import Dtype, ModelOutline, Plan
from stoker.planning.planner import plan_model
from stoker.tools.bench.invented import QWEN_2B, QWEN_35B, Shape, miniature

CAP = 8 << 30
_LONG_CONTEXT = 65536


class Workload(NamedTuple):
    """Prefill is of one `long_prompt`. Each decoding sequence has a `short_prompt`, then `steps` tokens."""

    long_prompt: int
    short_prompt: int
    steps: int
    sequences: int


@dataclass(frozen=True)
class Trial:
    """`hardware` has one GPU, or none if torch on the CPU is to stand for one."""

    hardware: Hardware

    @property
    def gpu(self) -> Gpu | None:
        return next(iter(self.hardware.gpus), None)

    @property
    def device(self) -> str:
        return self.gpu.device if self.gpu else "cpu"

    @property
    def dtype(self) -> Dtype:
        return "bfloat16" if self.gpu and self.gpu.bf16 else "float16"

    @property
    def workload(self) -> Workload:
        return Workload(4096, 16, 64, 256) if self.gpu else Workload(80, 4, 6, 4)

    def shape(self, mixture: bool) -> Shape:
        shape = QWEN_35B if mixture else QWEN_2B
        return shape if self.gpu else miniature(shape)

    def plan(self, mixture: bool, program: Program) -> tuple[Config, Plan]:
        """The mixture as a user would get it on a small card, and the dense model for as many sequences as fit."""
        work, name = self.workload, self.shape(mixture).name
        config = Config(model=name, device=self.device, max_model_len=2 * work.long_prompt, prefix_cache=False)
        if self.gpu is None:
            config = replace(config, backend="torch", moe_strategy="offload", kv_cache_memory=16 << 20)
            config = replace(config, max_num_seqs=work.sequences, max_num_batched_tokens=64)
            return config, plan_model(ModelOutline(config, program), self.hardware)
        if mixture:
            config = replace(config, max_model_len=_LONG_CONTEXT)
            capped = replace(self.hardware, gpus=(replace(self.gpu, free=min(self.gpu.free, CAP)),))
            plan = plan_model(ModelOutline(config, program), capped)
            if plan.notices:
                raise ConfigError(plan.notices[0])
            return config, plan
        for sequences in (work.sequences >> halvings for halvings in range(work.sequences.bit_length())):
            tokens = 2 * sequences * (work.short_prompt + work.steps)
            config = replace(config, max_num_seqs=sequences, kv_reserve_tokens=tokens)
            try:
                plan = plan_model(ModelOutline(config, program), self.hardware)
            except ConfigError:
                continue
            if not plan.notices:
                return config, plan
        raise ConfigError(f"it does not fit in the {human(self.gpu.free)} that {self.device} has free")
