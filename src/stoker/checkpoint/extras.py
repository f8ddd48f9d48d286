"""Tensors that a checkpoint may hold beside its text model."""

import re

VISION = re.compile(r"^(model\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\.")
OTHER_MODELS = re.compile(
    rf"{VISION.pattern}"
    r"|^(model\.)?mtp\."  # heads that draft further tokens
)
