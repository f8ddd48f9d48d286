"""The sampling defaults that a model sets."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from stoker.checkpoint.files import model_error

_IS_VALID: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value < math.inf,
    "top_k": lambda value: isinstance(value, int) and value >= -1,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < math.inf,
}


def sampling_defaults(settings: Mapping[str, Any], source: object) -> dict[str, Any]:
    """`settings` is in the terms of generation_config.json."""
    defaults = {key: settings[key] for key in _IS_VALID if settings.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float) or not _IS_VALID[key](value):
            raise model_error(source, f"{value!r} is not a valid {key}")
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
