"""Gemma 3: SigLIP on the image squeezed into a square, the mean of each block of patches, a norm and a projection."""

import math

from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Projection
from stoker.models.module import Module
from stoker.models.settings import Settings
from stoker.models.vision.siglip import siglip
from stoker.models.vision.tower import BILINEAR, ImageGrid, Tower, Traced

_START = "<start_of_image>"
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


class Gemma3(Tower):
    token = "<image_soft_token>"
    stand_in = "<pad>"  # many GGUF vocabularies end just before the image token
    in_template = _START
    bidirectional = pools = True

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor, BILINEAR)
        self.config = self.config.with_defaults(**_DEFAULTS)
        self.epsilon = self.config.number("layer_norm_eps", 1e-6)
        if processor.flag("do_pan_and_scan", False):
            raise ModelError("its image processor sets do_pan_and_scan, which is not supported")
        self.patch, self._edge = self.config.integer("patch_size"), self.config.integer("image_size")
        if any(processor.section("size").integer(side, 224) != self._edge for side in ("height", "width")):
            raise ModelError(f"its image processor does not make the squares of {self._edge} pixels that it needs")
        tokens, patches = config.integer("mm_tokens_per_image", 256), self._edge // self.patch
        self._side = math.isqrt(tokens)
        self.merge = patches // self._side
        if self._side**2 != tokens or not self.merge or patches % self._side:
            raise ModelError(f"its vision tower's {patches**2} patches cannot be pooled into {tokens} tokens")

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """Every image takes the same number of tokens."""
        text = f"\n\n{_START}{self.token * self._side**2}<end_of_image>\n\n"
        return ImageGrid(((self._edge, self._edge),), 1, (self._side, self._side), text)

    def largest_piece(self, most_tokens: int) -> int:
        return self._side**2

    def trace(self, root: Module) -> Traced:
        body, places = siglip(self.config, self.epsilon, root / "vision_tower")
        ops, module, width = Ops(), root / "multi_modal_projector", self.config.integer("hidden_size")
        scales = 1 + module.floats("mm_soft_emb_norm.weight", width)
        normed = ops.rms_norm(ops.input(width), scales, self.epsilon)
        weight = Weight.from_floats(module.name, module.floats("mm_input_projection_weight", width, self.text_width).T)
        return Traced(body, ops.finish_encoder(ops.linear(normed, Projection(module.name, weight)), 0), places)
