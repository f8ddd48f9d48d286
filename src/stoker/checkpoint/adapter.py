"""A LoRA adapter as PEFT saves it."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker.checkpoint import selection
from stoker.checkpoint.adapter_config import AdapterConfig
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.folder_tokenizer import read_chat_templates
from stoker.checkpoint.safetensors import read_safetensors
from stoker.checkpoint.weight import Weight

log = logging.getLogger("stoker")

_TENSOR = re.compile(r"(?P<module>.+?)\.(?:(?P<part>lora_A|lora_B|base_layer)\.)?weight")
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*")
_OUTSIDE_TEXT_MODEL = re.compile(r"(^|\.)(visual|vision_tower|vision_model|multi_modal_projector|connector|mtp)\.")
_VOCABULARY = ("embed_tokens", "lm_head")


def place_of(module: str) -> str:
    """A module's name within the text model, which is the same whichever classes were wrapped around that."""
    return _WRAPPERS.sub("", module, count=1)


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
        return self.config.targets(self.updates[known].module.removesuffix(known) + place)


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
