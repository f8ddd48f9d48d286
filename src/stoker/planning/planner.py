"""From a model, its settings and a machine to a plan. It reads nothing and measures nothing."""

from dataclasses import replace

from stoker.backends.experts.host import check_host_budget
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.graph.program import Program
from stoker.planning.cpu_plan import plan_cpu
from stoker.planning.device_map import map_layers
from stoker.planning.experts import ExpertSizes
from stoker.planning.hardware import Hardware
from stoker.planning.memory_plan import check_context
from stoker.planning.plan import Plan


def plan_model(config: Config, program: Program, hardware: Hardware, draft: Program | None = None) -> Plan:
    """`hardware` has only the GPUs that may be used, as `devices.py` picks them."""
    check_context(config, program.context)
    check_host_budget(ExpertSizes.of(program.body), config.expert_memory)
    if config.device_map:
        map_layers(config.device_map, len(program.layers()))
    if not hardware.gpus:
        return plan_cpu(config, program, hardware.ram, draft)
    from stoker.planning.gpu_plan import plan_gpus

    try:
        return plan_gpus(config, program, hardware, draft)
    except ConfigError as refusal:
        if config.device != "auto" or config.device_map or config.tensor_parallel_size > 1:
            raise
        try:
            plan = plan_cpu(config, program, hardware.ram, draft)
        except ConfigError:
            raise refusal from None
        return replace(plan, notices=(f"running on the CPU alone, because {refusal}", *plan.notices))
