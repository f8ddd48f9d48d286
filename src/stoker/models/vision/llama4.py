"""Llama 4: tiles of the image and the whole of it, each with a class token and rope along both axes, then an MLP."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Bytes, Floats
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings
from stoker.models.vision.tower import (
    BILINEAR,
    COLUMNS,
    ROWS,
    ImageGrid,
    Tower,
    Traced,
    grid_angles,
    head_size_of,
    linear,
    norm,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_TILES = 256
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 5632,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "hidden_act": "gelu",
    "projector_input_dim": 4096,
    "projector_output_dim": 4096,
}


class Llama4(Tower):
    token = "<|patch|>"
    in_template = "<|image|>"
    epsilon = 1e-5

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor.with_defaults(image_mean=0.5, image_std=0.5), BILINEAR)
        self.config = self.config.with_defaults(**_DEFAULTS)
        if processor.flag("resize_to_max_canvas", False):
            raise ModelError("its image processor sets resize_to_max_canvas, which is not supported")
        self.patch, self._tile = self.config.integer("patch_size"), self.config.integer("image_size")
        self.merge = round(1 / self.config.number("pixel_shuffle_ratio", 0.5))
        self._most_tiles = min(processor.integer("max_patches", 16), _MOST_TILES)
        sides = {processor.section("size").integer(side, 336) for side in ("height", "width")}
        if sides != {self._tile} or not self.merge or self._tile % (self.patch * self.merge):
            raise ModelError(f"its image processor's tiles of {max(sides)} pixels do not fit its vision tower")
        self._side = self._tile // self.patch // self.merge

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """The image lies in the corner of a canvas of tiles. It is enlarged only as far as one tile."""
        tile, most = self._tile, max(1, min(self._most_tiles, most_tokens // self._side**2 - 1))
        columns, rows = _canvas(width, height, tile, most)
        room = min(max(width, tile), columns * tile), min(max(height, tile), rows * tile)
        tokens = self.token * self._side**2
        lines = f"{'<|tile_x_separator|>'.join([tokens] * columns)}<|tile_y_separator|>" * rows
        tiles = rows * columns if rows * columns > 1 else 0
        text = f"<|image_start|>{lines * bool(tiles)}<|image|>{tokens}<|image_end|>"
        sizes = _within(width, height, *room), (columns * tile, rows * tile)
        return ImageGrid(sizes, tiles + 1, (self._side, self._side), text)

    def largest_piece(self, most_tokens: int) -> int:
        return self._side**2

    def pieces(self, image: "Image", layout: ImageGrid) -> Iterator[Bytes]:
        """The second of the sizes is the canvas, which is black beyond the image."""
        yield from self._tiles(self._resized(image, layout.sizes[:1]).crop((0, 0, *layout.sizes[1])), self._tile)
        if layout.pieces > 1:
            yield np.asarray(self._resized(image, [(self._tile, self._tile)]))

    def inputs(self, piece: Bytes, table: Floats) -> tuple[list[Floats], NDArray[np.int32]]:
        """The class token comes last, with no pixels. Rope counts the patches from 1, and does not turn it."""
        pixels, places = self.patches(piece)
        rows = np.append(places[0] * self._side * self.merge + places[1], -1)
        return [np.pad(pixels, ((0, 1), (0, 0))), table[rows]], np.pad(places + 1, ((0, 0), (0, 1)))

    def merged(self, hidden: Floats) -> Floats:
        return super().merged(hidden[:-1])

    def trace(self, root: Module) -> Traced:
        ops, config, tower = Ops(), self.config, root / "vision_model"
        width = config.integer("hidden_size")
        head_size = head_size_of(width, config.integer("num_attention_heads"))
        pixels, places = ops.input(3 * self.patch**2), ops.input(width)
        x = ops.add(places, ops.linear(pixels, (tower / "patch_embedding.linear").projection(width, pixels.width)))
        x = norm(ops, x, tower / "layernorm_pre", self.epsilon)
        angles = grid_angles(ops, rope_settings(config).number("rope_theta", 10000.0), head_size, COLUMNS, ROWS)
        for index in range(config.integer("num_hidden_layers")):
            layer = tower / "model.layers" / index
            qkv = ((layer / f"self_attn.{name}_proj").projection(width, width, bias=True) for name in "qkv")
            q, k, v = ops.linears(norm(ops, x, layer / "input_layernorm", self.epsilon), *qkv)
            q, k = (ops.rope(each, angles, head_size, interleaved=True) for each in (q, k))
            mixed = ops.encoder_attention(q, k, v, head_size, head_size**-0.5)
            x = ops.add(x, linear(ops, mixed, layer / "self_attn.o_proj", width))
            normed = norm(ops, x, layer / "post_attention_layernorm", self.epsilon)
            inner = linear(ops, normed, layer / "mlp.fc1", config.integer("intermediate_size"))
            x = ops.add(x, linear(ops, ops.activate(inner, "gelu"), layer / "mlp.fc2", width))
        body = ops.finish_encoder(norm(ops, x, tower / "layernorm_post", self.epsilon), 0)

        ops = Ops()
        x = ops.input(width * self.merge**2)
        for name, size in (("fc1", "projector_input_dim"), ("fc2", "projector_output_dim")):
            projection = (tower / "vision_adapter.mlp" / name).projection(config.integer(size), x.width)
            x = ops.activate(ops.linear(x, projection), "gelu")
        x = ops.linear(x, (root / "multi_modal_projector.linear_1").projection(self.text_width, x.width))
        table = tower.floats("positional_embedding_vlm", (self._side * self.merge) ** 2 + 1, width).copy()
        table[-1] += tower.floats("class_embedding", width)
        return Traced(body, ops.finish_encoder(x, 0), table)

    def _normalised(self, scaled: Floats, mean: Floats, deviation: Floats) -> Floats:
        """Its processor works in BF16."""
        return _as_bf16(_as_bf16(_as_bf16(scaled) - _as_bf16(mean)) / _as_bf16(deviation))


def _canvas(width: int, height: int, tile: int, most_tiles: int) -> tuple[int, int]:
    """Its columns and rows: the tightest that holds the image or, if none does, the one that shrinks it least."""

    def misfit(canvas: tuple[int, int]) -> tuple[bool, float, int]:
        # In the precision of transformers, which decides ties.
        scale = float(min(np.float32(count * tile) / side for count, side in zip(canvas, (width, height), strict=True)))
        return scale < 1, abs(scale - 1), math.prod(canvas)

    counts = range(1, most_tiles + 1)
    return min(((columns, rows) for rows in counts for columns in counts[: most_tiles // rows]), key=misfit)


def _within(width: int, height: int, most_width: int, most_height: int) -> tuple[int, int]:
    across, down = most_width / width, most_height / height
    if across < down:
        return most_width, max(1, min(math.floor(height * across), most_height))
    return max(1, min(math.floor(width * down), most_width)), most_height


def _as_bf16(values: Floats) -> Floats:
    bits = values.view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, np.uint32).view(np.float32)
