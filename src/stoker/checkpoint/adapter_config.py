"""PEFT's adapter_config.json: which modules an adapter changes, with what rank and scaling."""

import math
import re
from pathlib import Path
from typing import Any

from stoker.checkpoint.files import model_error, read_json
from stoker.errors import ModelError

_HONOURED = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These describe training, or belong to a feature that another option switches on.
_WITHOUT_EFFECT = (
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "corda_config", "loftq_config", "megatron_core", "qalora_group_size"),
)
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The others, such as PiSSA, subtract the adapter's first value from the base's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class AdapterConfig:
    """A `module` is named as it was in training, such as `model.layers.0.mlp.up_proj`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = {name: value for name, value in read_json(path).items() if value not in (None, "", [], {})}
        for name, value in self._values.items():
            if name in _CHOICES:
                if value not in _CHOICES[name]:
                    raise self._unsupported(name, ", ".join(map(str, _CHOICES[name])))
            elif name not in (*_HONOURED, *_WITHOUT_EFFECT) and value is not False:
                raise self._unsupported(name, f"plain LoRA on linear layers, with {', '.join(_HONOURED)}")
        self.base: str | None = self._get("base_model_name_or_path", str, "text")
        self.revision: str | None = self._get("revision", str, "text")

    @property
    def names_its_targets(self) -> bool:
        return self._values.get("target_modules") not in (None, "all-linear")

    def rank(self, module: str) -> int:
        name, rank = self._for_module(module, "r", "rank_pattern")
        if type(rank) is not int or rank < 1:
            raise model_error(self._path, f"{name} must give a whole number over 0, not {rank!r:.80}")
        return rank

    def scaling(self, module: str) -> float:
        name, alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise model_error(self._path, f"{name} must give a number, not {alpha!r:.80}")
        rank = self.rank(module)
        return float(alpha) / (math.sqrt(rank) if self._get("use_rslora", bool, "true or false") else rank)

    def targets(self, module: str) -> bool:
        if self._selects("exclude_modules", module):
            return False
        if not self.names_its_targets:
            return True
        if not self._selects("target_modules", module):
            return False
        chosen, layers = self._values["target_modules"], self._items("layers_to_transform", int)
        # As in PEFT, layers narrow neither a regular expression nor a module's full name.
        return not layers or isinstance(chosen, str) or module in chosen or self._layer(module) in layers

    def _layer(self, module: str) -> int | None:
        for container in self._items("layers_pattern", str) or [r"[^.]+"]:
            if found := self._match("layers_pattern", rf"(.*?\.)??(?:{container})\.(?P<index>\d+)\..*", module):
                return int(found["index"])
        return None

    def _selects(self, option: str, module: str) -> bool:
        if isinstance(pattern := self._values.get(option), str):
            return bool(self._match(option, pattern, module))
        return any(f".{module}".endswith(f".{ending}") for ending in self._items(option, str))

    def _for_module(self, module: str, option: str, exceptions: str) -> tuple[str, Any]:
        for pattern, value in (self._get(exceptions, dict, "an object") or {}).items():
            if self._match(exceptions, rf"(.*\.)?(?:{pattern})", module):
                return exceptions, value
        return option, self._values.get(option, 8)

    def _match(self, option: str, pattern: str, module: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, module)
        except re.error as error:
            raise model_error(self._path, f"{option} is not a valid regular expression: {error.msg}") from None

    def _items(self, option: str, kind: type) -> list[Any]:
        value = self._values.get(option, [])
        items = value if isinstance(value, list) else [value]
        if not all(type(item) is kind for item in items):
            raise self._invalid(option, f"a list of {'names' if kind is str else 'whole numbers'}")
        return items

    def _get(self, option: str, kind: type, wanted: str) -> Any:
        if option in self._values and not isinstance(self._values[option], kind):
            raise self._invalid(option, wanted)
        return self._values.get(option)

    def _invalid(self, option: str, wanted: str) -> ModelError:
        return model_error(self._path, f"{option} must be {wanted}, not {self._values[option]!r:.80}")

    def _unsupported(self, option: str, supported: str) -> ModelError:
        cause = f"{option} = {self._values[option]!r:.80} is not supported; stoker runs {supported}"
        return model_error(self._path, f"{cause}. Merge this adapter into its base with PEFT, and serve the result")
