"""`--device-map`: how many layers each device takes, in order."""

import re

from stoker.errors import ConfigError

_ENTRY = re.compile(r"(?:(?:cuda:)?(?P<gpu>[0-9]{1,3}):|(?P<other>cpu|mps):)?(?P<count>[0-9]{1,6})")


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
