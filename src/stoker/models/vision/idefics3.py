"""SmolVLM and Idefics3: SigLIP on square tiles of the image and on the whole of it, then one projection."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from stoker.checkpoint.weight import Bytes
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.models.module import Module
from stoker.models.settings import Settings
from stoker.models.vision.siglip import siglip
from stoker.models.vision.tower import LANCZOS, ImageGrid, Tower, Traced

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


class Idefics3(Tower):
    token = in_template = "<image>"

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor, LANCZOS)
        self.config = self.config.with_defaults(**_DEFAULTS)
        self.epsilon = self.config.number("layer_norm_eps", 1e-6)
        self.patch, self.merge = self.config.integer("patch_size"), config.integer("scale_factor", 2)
        self.longest_edge = min(processor.section("size").integer("longest_edge", 4 * 364), _LONGEST_EDGE)
        self._tile = processor.section("max_image_size").integer("longest_edge", 364)
        self._splits = processor.flag("do_image_splitting", True)
        self._side = self.config.integer("image_size") // self.patch
        if not self._side or self._tile // self.patch != self._side or self._side % self.merge:
            raise ModelError(f"its image processor's tiles of {self._tile} pixels do not fit its vision tower")

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """The longest edge loses a tile at a time until the image fits, but one tile is the least."""
        for edge in (self.longest_edge, *range((self.longest_edge - 1) // self._tile * self._tile, 0, -self._tile)):
            layout = self._lay_out(width, height, edge)
            if layout.pieces * layout.piece_tokens <= most_tokens:
                break
        return layout

    def largest_piece(self, most_tokens: int) -> int:
        return (self._side // self.merge) ** 2

    def pieces(self, image: "Image", layout: ImageGrid) -> Iterator[Bytes]:
        image, tile = self._resized(image, layout.sizes), self._tile
        if layout.pieces > 1:
            yield from self._tiles(image, tile)
        yield np.asarray(self._resized(image, [(tile, tile)]))

    def trace(self, root: Module) -> Traced:
        body, places = siglip(self.config, self.epsilon, root / "vision_model")
        ops, block = Ops(), self.config.integer("hidden_size") * self.merge**2
        projection = (root / "connector.modality_projection.proj").projection(self.text_width, block)
        merger = ops.finish_encoder(ops.linear(ops.input(block), projection), 0)
        return Traced(body, merger, places)

    def _lay_out(self, width: int, height: int, edge: int) -> ImageGrid:
        scaled = _with_long_side(width, height, edge, 2)
        tiled = _with_long_side(*scaled, _round_up(max(scaled), self._tile), self._tile)
        columns, rows = (side // self._tile for side in tiled)
        side = self._side // self.merge
        tokens = self.token * side**2
        whole = f"{_AROUND}<global-img>{tokens}{_AROUND}"
        if not self._splits or rows == columns == 1:
            return ImageGrid((scaled,), 1, (side, side), whole)
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
            for row in range(rows)
        )
        return ImageGrid((scaled, tiled), rows * columns + 1, (side, side), "\n".join((*lines, "", whole)))


def _with_long_side(width: int, height: int, length: int, unit: int) -> tuple[int, int]:
    """The short side keeps the proportions, rounded up to `unit`. The order of the arithmetic is transformers'."""
    ratio = width / height
    short = _round_up(int(length / ratio if width >= height else length * ratio), unit) or (unit if unit > 2 else 1)
    return (length, short) if width >= height else (short, length)


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
