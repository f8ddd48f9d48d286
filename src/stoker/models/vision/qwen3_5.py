"""Qwen3.5 and 3.6: the whole image at close to its own size, with rope along rows and columns, then an MLP."""

import math

import numpy as np

from stoker.errors import ModelError, RequestError
from stoker.graph.ops import Ops
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings
from stoker.models.vision.tower import (
    ACTIVATIONS,
    BICUBIC,
    COLUMNS,
    ROWS,
    ImageGrid,
    Tower,
    Traced,
    embed_patches,
    grid_angles,
    head_size_of,
    linear,
    norm,
)

_MOST_ELONGATED = 200
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}


class Qwen(Tower):
    token = in_template = "<|image_pad|>"
    frame = ("<|vision_start|>", "<|vision_end|>")
    spatial = True
    epsilon = 1e-6

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor, BICUBIC)
        self.config = self.config.with_defaults(**_DEFAULTS)
        self.patch, self.merge = self.config.integer("patch_size"), self.config.integer("spatial_merge_size")
        if self.config.integers("deepstack_visual_indexes"):
            raise ModelError("its vision tower sets deepstack_visual_indexes, which is not supported")
        size = processor.section("size")  # whose edges are areas
        self._least_pixels = processor.integer("min_pixels", size.integer("shortest_edge", 56 * 56))
        self._most_pixels = processor.integer("max_pixels", size.integer("longest_edge", 28 * 28 * 1280))
        self._unit = self.patch * self.merge

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        if max(width, height) > _MOST_ELONGATED * min(width, height):
            raise RequestError(f"the image is {width}x{height}, but a side may be {_MOST_ELONGATED} times the other")
        unit, sides = self._unit, (height, width)
        most = min(self._most_pixels, most_tokens * unit**2)
        least = min(self._least_pixels, most)
        rows, columns = (round(side / unit) for side in sides)
        if rows * columns * unit**2 > most:
            rows, columns = (max(1, math.floor(side / math.sqrt(height * width / most) / unit)) for side in sides)
        elif rows * columns * unit**2 < least:
            rows, columns = (math.ceil(side * math.sqrt(least / (height * width)) / unit) for side in sides)
        while rows * columns > self.largest_piece(most_tokens):  # a side was rounded up
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return ImageGrid(((columns * unit, rows * unit),), 1, (rows, columns), self.token * (rows * columns))

    def largest_piece(self, most_tokens: int) -> int:
        """Rounding up the short side of a thin image can take it past the processor's own most."""
        return min(most_tokens, 2 * self._most_pixels // self._unit**2 + 2 * _MOST_ELONGATED)

    def trace(self, root: Module) -> Traced:
        ops, config, tower = Ops(), self.config, root / "visual"
        width = config.integer("hidden_size")
        head_size = head_size_of(width, config.integer("num_heads"))
        activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
        patches, frames = tower / "patch_embed.proj", config.integer("temporal_patch_size")
        # A still image is the same in each frame, so their kernels can be added up.
        x = embed_patches(ops, patches, patches.floats("weight", width, 3, frames, self.patch, self.patch).sum(2))
        angles = grid_angles(ops, rope_settings(config).number("rope_theta", 10000.0), head_size, ROWS, COLUMNS)
        for index in range(config.integer("depth")):
            block = tower / "blocks" / index
            fused = (block / "attn.qkv").projection(3 * width, width, bias=True)
            qkv = map(fused.take, np.arange(3 * width).reshape(3, width))
            q, k, v = ops.linears(norm(ops, x, block / "norm1", self.epsilon), *qkv)
            q, k = (ops.rope(each, angles, head_size) for each in (q, k))
            mixed = ops.encoder_attention(q, k, v, head_size, head_size**-0.5)
            x = ops.add(x, linear(ops, mixed, block / "attn.proj", width))
            normed = norm(ops, x, block / "norm2", self.epsilon)
            inner = linear(ops, normed, block / "mlp.linear_fc1", config.integer("intermediate_size"))
            x = ops.add(x, linear(ops, ops.activate(inner, activation), block / "mlp.linear_fc2", width))
        body = ops.finish_encoder(norm(ops, x, tower / "merger.norm", self.epsilon), 0)

        ops, merged = Ops(), width * self.merge**2
        inner = ops.activate(linear(ops, ops.input(merged), tower / "merger.linear_fc1", merged), "gelu")
        merger = ops.finish_encoder(linear(ops, inner, tower / "merger.linear_fc2", self.text_width), 0)
        side = math.isqrt(config.integer("num_position_embeddings"))
        return Traced(body, merger, tower.floats("pos_embed.weight", side**2, width))
