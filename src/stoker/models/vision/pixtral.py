"""Pixtral, the tower of Mistral Small and Ministral: the whole image at its own size, with rope along both axes."""

import math

import numpy as np

from stoker.checkpoint.weight import Floats, Weight
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Projection, Value
from stoker.models.module import Module
from stoker.models.rope import rope_settings, rotary
from stoker.models.settings import Settings
from stoker.models.vision.tower import (
    ACTIVATIONS,
    BICUBIC,
    COLUMNS,
    GATINGS,
    ROWS,
    ImageGrid,
    Tower,
    Traced,
    head_size_of,
    rms_norm,
)

_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
}
_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


class Pixtral(Tower):
    token = in_template = "[IMG]"
    row_break = "[IMG_BREAK]"
    epsilon = 1e-5

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor.with_defaults(**_COLOURS), BICUBIC)
        self.config, self.whole = self.config.with_defaults(**_DEFAULTS), config
        self._head_size = head_size_of(self.config.integer("hidden_size"), self.config.integer("num_attention_heads"))
        self.config = self.config.with_defaults(head_dim=self._head_size)
        if config.values.get("vision_feature_layer", -1) != -1:
            raise ModelError("its config sets vision_feature_layer, but only the last layer is supported")
        self.patch, self.merge = self.config.integer("patch_size"), config.integer("spatial_merge_size", 2)
        self.longest_edge, self._unit = processor.section("size").integer("longest_edge", 1024), self.patch * self.merge

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """The longest edge loses a token at a time until the image fits."""
        unit, longest = self._unit, min(self.longest_edge, max(width, height))
        for edge in (longest, *range((longest - 1) // unit * unit, 0, -unit)):
            ratio = max(width, height) / edge
            columns, rows = (max(1, math.ceil(math.floor(side / ratio) / unit)) for side in (width, height))
            if rows * columns <= most_tokens:
                break
        text = self.row_break.join([self.token * columns] * rows) + "[IMG_END]"
        return ImageGrid(((columns * unit, rows * unit),), 1, (rows, columns), text)

    def largest_piece(self, most_tokens: int) -> int:
        return min(most_tokens, math.ceil(self.longest_edge / self._unit) ** 2)

    def merged(self, hidden: Floats) -> Floats:
        """A block's values go channel by channel."""
        blocks = hidden.reshape(-1, self.merge**2, hidden.shape[1])
        return blocks.swapaxes(1, 2).reshape(len(blocks), -1)

    def trace(self, root: Module) -> Traced:
        ops, config, tower, projector = Ops(), self.config, root / "vision_tower", root / "multi_modal_projector"
        width, inner = config.integer("hidden_size"), config.integer("intermediate_size")
        head_size = self._head_size
        kernel = tower.floats("patch_conv.weight", width, 3, self.patch, self.patch).reshape(width, -1)
        x = ops.linear(ops.input(kernel.shape[1]), Projection(tower.name, Weight.from_floats(tower.name, kernel)))
        x = rms_norm(ops, x, tower / "ln_pre", self.epsilon)
        angles, gating = self._angles(ops, head_size), config.choice("hidden_act", GATINGS)
        for index in range(config.integer("num_hidden_layers")):
            layer = tower / "transformer.layers" / index
            *qkv, out = ((layer / f"attention.{name}_proj").projection(width, width) for name in "qkvo")
            q, k, v = ops.linears(rms_norm(ops, x, layer / "attention_norm", self.epsilon), *qkv)
            q, k = (ops.rope(each, angles, head_size) for each in (q, k))
            x = ops.add(x, ops.linear(ops.encoder_attention(q, k, v, head_size, head_size**-0.5), out))
            gate, up = ((layer / f"feed_forward.{name}_proj").projection(inner, width) for name in ("gate", "up"))
            down = (layer / "feed_forward.down_proj").projection(width, inner)
            x = ops.add(x, ops.gated_mlp(rms_norm(ops, x, layer / "ffn_norm", self.epsilon), gate, up, down, gating))
        epsilon = self.whole.section("text_config").number("rms_norm_eps", 1e-6)
        body = ops.finish_encoder(rms_norm(ops, x, projector / "norm", epsilon), 0)

        ops, block, bias = Ops(), width * self.merge**2, self.whole.flag("multimodal_projector_bias", False)
        x = ops.linear(ops.input(block), (projector / "patch_merger.merging_layer").projection(width, block))
        x = ops.linear(x, (projector / "linear_1").projection(self.text_width, width, bias=bias))
        x = ops.activate(x, self.whole.choice("projector_hidden_act", ACTIVATIONS, "gelu"))
        x = ops.linear(x, (projector / "linear_2").projection(self.text_width, self.text_width, bias=bias))
        return Traced(body, ops.finish_encoder(x, 0))

    def _angles(self, ops: Ops, head_size: int) -> Value:
        """The rows have the even ones of a head's frequencies, and the columns the odd ones."""
        theta = rope_settings(self.config).number("rope_theta", 10000.0)
        frequencies = rotary(Settings({"rope_theta": theta}), head_size).frequencies
        even, odd = frequencies[::2], frequencies[1::2]
        return ops.rope_angles(np.concatenate([even, odd]), axes=[ROWS] * len(even) + [COLUMNS] * len(odd))
