"""Which of a machine's GPUs the settings allow, and what to say when there is none."""

import logging
import re
from dataclasses import replace

from stoker.config import Config
from stoker.errors import ConfigError
from stoker.planning.hardware import Hardware, probe, probe_host

_ENTRY = re.compile(r"(?:(?:cuda:)?(?P<gpu>[0-9]{1,3}):|(?P<other>cpu|mps):)?(?P<count>[0-9]{1,6})")
log = logging.getLogger("stoker")


def parse_device_map(text: str) -> dict[str, int]:
    """By torch's name for the device. A number alone is GPU 0's."""
    counts: dict[str, int] = {}
    parts = text.strip().removesuffix(";").split(";")
    for part in parts:
        entry = _ENTRY.fullmatch(part.replace(" ", "").lower())
        if not entry or (len(parts) > 1 and not (entry["gpu"] or entry["other"])):
            raise ConfigError(f'device_map: {part!r} is not DEVICE:LAYERS, as in "0:20;1:22;cpu:4"')
        device = entry["other"] or f"cuda:{int(entry['gpu'] or 0)}"
        if device in counts:
            raise ConfigError(f"device_map names {device} twice; a device takes one run of layers")
        counts[device] = int(entry["count"])
    return {device: count for device, count in counts.items() if count}


def map_layers(text: str, layers: int) -> dict[str, range]:
    """Layers that the map leaves over go to the CPU, after the others."""
    counts = parse_device_map(text)
    left = layers - sum(counts.values())
    if left < 0 or (left and "cpu" in counts):
        raise ConfigError(f"device_map places {layers - left} layers, but the model has {layers}")
    runs, start = {}, 0
    for device, count in (counts | ({"cpu": left} if left else {})).items():
        runs[device] = range(start, start + count)
        start += count
    return runs


def find_hardware(config: Config) -> Hardware:
    """This machine, with only the GPUs that `config` may use and that the installed PyTorch can drive."""
    named = named_gpus(config)
    if named == []:
        return probe_host()
    machine = probe([int(name[5:]) for name in named or () if name != "mps"])
    if machine.driver_problem and named is None:
        log.warning(
            "the NVIDIA driver does not work (%s), so the CPU is used; see `stoker doctor`", machine.driver_problem
        )
    machine = select_gpus(config, machine)
    if not machine.gpus:
        return machine
    from stoker.planning.torch_build import installed_torch, why_unusable

    build = installed_torch()
    reasons = {gpu: why_unusable(build, gpu, machine.driver) for gpu in machine.gpus}
    usable = tuple(gpu for gpu, reason in reasons.items() if not reason)
    if left_out := next((gpu for gpu in machine.gpus if gpu not in usable), None):
        message = f"{left_out.device} ({left_out.name}) cannot be used: {reasons[left_out]}"
        if named or (config.device == "cuda" and not usable):
            raise ConfigError(message)
        log.warning("%s", message)
    return replace(machine, gpus=usable)


def named_gpus(config: Config) -> list[str] | None:
    """None if the choice is open."""
    if config.device_map:
        mapped = [device for device in parse_device_map(config.device_map) if device != "cpu"]
        if stray := [device for device in mapped if config.device not in ("auto", device, device.partition(":")[0])]:
            raise ConfigError(f"device_map uses {stray[0]}, but device is {config.device}")
        if mapped and config.backend == "native":
            raise ConfigError(f"device_map uses {mapped[0]}, but the native back end runs only on the CPU")
        return mapped
    if config.device == "cpu" or config.backend == "native":
        return []
    if config.device == "mps":
        return ["mps"]
    if config.device.startswith("cuda:"):
        first = int(config.device[5:])
        return [f"cuda:{first + rank}" for rank in range(config.local_ranks)]
    return None


def select_gpus(config: Config, machine: Hardware) -> Hardware:
    """`auto` leaves Apple's GPU alone: with no Triton there, quantised weights would be unpacked at every step."""
    named, present = named_gpus(config), {gpu.device: gpu for gpu in machine.gpus}
    if named is None:
        gpus = tuple(gpu for gpu in machine.gpus if gpu.device != "mps")
        missing = ["a CUDA GPU"] if config.device == "cuda" and not gpus else []
    else:
        gpus, missing = tuple(present[n] for n in named if n in present), [n for n in named if n not in present]
    if missing:
        has = f"its NVIDIA driver does not work ({machine.driver_problem})" if machine.driver_problem else "it has none"
        setting = "device_map" if config.device_map else "device"
        raise ConfigError(
            f"{setting} asks for {missing[0]}, which this machine lacks: "
            + (f"it has {', '.join(present)}" if present else has)
        )
    return replace(machine, gpus=gpus)


def idle_flags(config: Config) -> list[str]:
    """Those given that do nothing when the model runs on the CPU."""
    given = {"--gpu-memory-utilization (--memory-ratio)": config.gpu_memory_utilization is not None}
    given |= {"--no-triton": not config.triton, "--no-cuda-graphs": not config.cuda_graphs}
    if config.backend != "torch":
        given |= {
            "--moe-strategy": config.moe_strategy not in ("auto", "resident"),
            "--moe-cpu-layers": config.moe_cpu_layers is not None,
            "--pinned-memory": config.pinned_memory is not None,
            "--dtype": config.dtype not in ("auto", "float32"),
            "--no-overlap": not config.overlap,
        }
    return [flag for flag, idle in given.items() if idle]
