"""A LoRA adapter as PEFT saves it."""

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint import selection
from stoker.checkpoint.files import File, model_error, read_json
from stoker.checkpoint.folder_tokenizer import read_chat_templates
from stoker.checkpoint.safetensors import read_safetensors
from stoker.checkpoint.weight import Weight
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
log = logging.getLogger("stoker")
_TENSOR = re.compile(r"(?P<module>.+?)\.(?:(?P<part>lora_A|lora_B|base_layer)\.)?weight")
_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone|llm)\.)*")
_OUTSIDE_TEXT_MODEL = re.compile(r"(^|\.)(visual|vision_tower|vision_model|multi_modal_projector|connector|mtp)\.")
_VOCABULARY = ("embed_tokens", "lm_head")
_IN_LAYER = re.compile(r"(?<=\d\.)\D+$")
# transformers renames Inkling's modules, and so PEFT does. Its maker's adapters have the checkpoint's names.
_STORED_NAMES = {
    "self_attn.q_proj.linear": "attn.wq_du",
    "self_attn.o_proj.linear": "attn.wo_ud",
    "self_attn.o_proj.gate_proj": "attn.gate_attn",
    "self_attn.relative_position_bias.linear": "attn.wr_du",
    "self_attn.sink_proj": "attn.attn_sink_proj",
    **{f"self_attn.{each}_proj.linear": f"attn.w{each}_dv" for each in "kv"},
    **{f"self_attn.{each}_proj.sconv.weight_proj": f"attn.{each}_sconv.weight_proj" for each in "kv"},
    **{
        f"{gate}_message_gate.{part}_proj": f"controllers.{stored_gate}.{stored_part}_weight"
        for gate, stored_gate in (("q", "attn"), ("k", "k"), ("v", "v"), ("mlp", "mlp"))
        for part, stored_part in (("down", "down"), ("message_gate", "gain"), ("forget_gate", "forget"))
    },
}
_TRAINED_NAMES = {stored: trained for trained, stored in _STORED_NAMES.items()}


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


def place_of(module: str) -> str:
    """A module's name within the text model, which is the same whichever classes were wrapped around that."""
    return _renamed(_WRAPPERS.sub("", module, count=1), _STORED_NAMES)


def _renamed(place: str, names: Mapping[str, str]) -> str:
    return _IN_LAYER.sub(lambda name: names.get(name[0], name[0]), place)


@dataclass(frozen=True)
class Update:
    """`scaling * up @ down` is added to the weight of `module`."""

    module: str
    down: Weight
    up: Weight
    scaling: float


@dataclass(frozen=True)
class Adapter:
    """`updates` and `copies` are keyed by place. `digest` is the same for adapters that compute the same.

    `copies` are the base's own embeddings or head, which PEFT saves beside an adapter that touches them.
    `vision_tensors` names those that change a vision tower, which are not applied.
    """

    name: str
    config: AdapterConfig
    updates: Mapping[str, Update]
    copies: Mapping[str, Weight]
    digest: str
    chat_template: str | None
    folder: Path = Path()
    tool_template: str | None = None
    vision_tensors: tuple[str, ...] = ()

    def refuse_vision(self, cure: str) -> None:
        if self.vision_tensors:
            cause = f"its tensor {self.vision_tensors[0]} changes the vision tower, which stoker cannot adapt"
            raise model_error(self.name, f"{cause}; {cure}")

    def targets(self, place: str) -> bool:
        """Whether the config promises an update for this module of a layer."""
        known = next((each for each in self.updates if each not in _VOCABULARY), None)
        if known is None or place in _VOCABULARY or not self.config.names_its_targets:
            return False
        if not (module := self.updates[known].module).endswith(known):
            known, place = _renamed(known, _TRAINED_NAMES), _renamed(place, _TRAINED_NAMES)
        return self.config.targets(module.removesuffix(known) + place)


def read_adapter(folder: Path, name: str) -> Adapter:
    selection.require_adapter(selection.list_folder(folder), name)
    config, file = AdapterConfig(folder / selection.ADAPTER_CONFIG), File(folder / selection.ADAPTER_WEIGHTS)
    pairs: defaultdict[str, dict[str, Weight]] = defaultdict(dict)
    copies, skipped, vision = {}, 0, []
    for tensor, weight in read_safetensors(file).items():
        parts = _TENSOR.fullmatch(tensor.removeprefix("base_model.model."))
        if _OUTSIDE_TEXT_MODEL.search(tensor):
            skipped += 1
            # Training on text alone leaves a tower's lora_B at zero, which changes nothing.
            if ".mtp." not in f".{tensor}" and ".lora_A." not in tensor and weight.floats().any():
                vision.append(tensor)
        elif parts and parts["part"] in ("lora_A", "lora_B"):
            pairs[parts["module"]][parts["part"]] = weight
        elif parts and place_of(parts["module"]) in _VOCABULARY:
            copies[place_of(parts["module"])] = weight
        else:
            raise file.error(f"tensor {tensor} is not supported; stoker runs the lora_A and lora_B of linear layers")
    if not pairs:
        raise file.error("matches nothing: it has no lora_A and lora_B for the text model")
    if skipped:
        log.warning("%s: skipped %d tensors of the vision tower or MTP head, which are not adapted", name, skipped)

    updates: dict[str, Update] = {}
    for module, pair in sorted(pairs.items()):
        if (place := place_of(module)) in updates:
            raise file.error(f"has tensors for both {updates[place].module} and {module}, which are one module")
        updates[place] = _update(file, config, module, pair)
    template, tool_template = read_chat_templates(folder)
    digest = _digest(file, updates)
    return Adapter(name, config, updates, copies, digest, template, folder, tool_template, tuple(vision))


def _update(file: File, config: AdapterConfig, module: str, pair: Mapping[str, Weight]) -> Update:
    if not config.targets(module):
        raise file.error(
            f"has tensors for {module}, which its target_modules, exclude_modules or layers_to_transform leave out"
        )
    rank = config.rank(module)
    for part, rank_axis in (("lora_A", 0), ("lora_B", 1)):
        if part not in pair:
            raise file.error(f"tensor {module}.{part}.weight is missing")
        weight = pair[part]
        if weight.format.name not in ("F32", "F16", "BF16"):
            raise file.error(f"tensor {weight.name} is {weight.format.name}; an adapter must be F32, F16 or BF16")
        if len(weight.shape) != 2 or weight.shape[rank_axis] != rank:
            raise file.error(f"tensor {weight.name} has shape {list(weight.shape)}, but the config gives rank {rank}")
    return Update(module, pair["lora_A"], pair["lora_B"], config.scaling(module))


def _digest(file: File, updates: Mapping[str, Update]) -> str:
    digest = hashlib.sha256()
    for place, update in sorted(updates.items()):
        for weight in (update.down, update.up):
            if not np.isfinite(values := weight.floats()).all():
                raise file.error(f"tensor {weight.name} has values that are not finite")
            digest.update(repr((place, weight.shape, update.scaling)).encode())
            digest.update(values.data)
    return digest.hexdigest()
