"""From the tensors of a quantised checkpoint to one ordinary weight for each module."""

import logging

from stoker.checkpoint.extras import OTHER_MODELS
from stoker.checkpoint.formats import FLOAT_FORMATS
from stoker.checkpoint.quantized.parts import Joiners, Parts
from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError

log = logging.getLogger("stoker")

# For kernels that round activations or the KV cache with scales fixed in advance. Ours do not.
_UNUSED_SCALES = {"input_global_scale", "activation_scale", "k_bias", "v_bias"} | {
    f"{what}_{term}" for what in ("input", "output", "k", "v", "q", "kv", "prob") for term in ("scale", "zero_point")
}


def join_modules(stored: dict[str, Weight], joiners: Joiners) -> dict[str, Weight]:
    """Empties `stored`. Other models' tensors are passed on as they are, since they are never read."""
    weights, unused = {}, 0
    for name in list(stored):
        module, _, part = name.rpartition(".")
        if name not in stored:
            continue
        if OTHER_MODELS.match(name):
            weights[name] = stored.pop(name)
        elif module.endswith("embeddings") and part in ("position_ids", "token_type_ids"):  # BERT's constants
            del stored[name]
        elif joiners and part in _UNUSED_SCALES:
            del stored[name]
            unused += 1
        elif join := joiners.get((part, stored[name].format.name)):
            joined = join(Parts(stored, module))
            if joined.name in stored or joined.name in weights:
                raise ModelError(f"the tensor {joined.name} is stored both quantised and not")
            weights[joined.name] = joined
    for name in list(stored):
        weight = weights[name] = stored.pop(name)
        if weight.format.name not in FLOAT_FORMATS:
            raise _stray(weight, joiners)
    if unused:
        log.info("Scales   the checkpoint's %d activation and KV-cache scales are not used", unused)
    return weights


def _stray(weight: Weight, joiners: Joiners) -> ModelError:
    known = ", ".join(f"{type} {part}" for part, type in joiners)
    why = f"its quantisation's modules have {known}" if joiners else "the config has no quantization_config"
    return ModelError(f"the tensor {weight.name} has type {weight.format.name}, but {why}")
