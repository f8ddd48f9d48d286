"""Tensors that a checkpoint may hold beside its text model."""

import re

OTHER_MODELS = re.compile(
    r"^(model\.)?(visual|vision_tower|vision_model|multi_modal_projector)\."
    r"|^(model\.)?mtp\."  # heads that draft further tokens
)
