"""What the vision towers share. Each is a transformer over patches, and a merger that makes a token of each block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Bytes, Floats, Weight
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Activation, Gating, Program, Projection, Value
from stoker.models.module import Module
from stoker.models.rope import rotary
from stoker.models.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
GATINGS = {"silu": Gating("silu"), "gelu": Gating("gelu")}
GATINGS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Gating("gelu_tanh"))
ROWS, COLUMNS = 1, 2  # rope's axes
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
_FILTERS = 6  # Pillow's, by number


@dataclass(frozen=True)
class ImageGrid:
    """An image is resized to each of `sizes` in turn, and gives `pieces`, each encoded alone as a `grid` of tokens.

    `text` takes the place of the template's image token. Sizes are (width, height), and a grid is (rows, columns).
    """

    sizes: tuple[tuple[int, int], ...]
    pieces: int
    grid: tuple[int, int]
    text: str

    @property
    def piece_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class Traced(NamedTuple):
    """`body` takes what `Tower.inputs` gives. `places` is the learnt table of the patches' places, if there is one."""

    body: Program
    merger: Program
    places: Floats = np.empty(0, np.float32)


class Tower(ABC):
    """A template writes `in_template`, within `frame`, for an image, whose places in a prompt then hold `token`.

    They hold `stand_in` if the vocabulary lacks that. If `spatial`, rope gives them rows and columns. If
    `bidirectional`, the text model lets those of one piece see one another. A patch's pixels go channel by channel,
    unless `channels_last`.
    """

    token: str
    stand_in = ""
    in_template: str
    frame = ("", "")
    spatial = False
    bidirectional = False
    channels_last = False
    pools = False
    epsilon: float  # of its norms
    patch: int
    merge: int

    def __init__(self, config: Settings, processor: Settings, resample: int) -> None:
        self.config = config.section("vision_config")
        self.text_width = config.section("text_config").integer("hidden_size")
        self.resample = processor.integer("resample", resample, least=0)
        if self.resample >= _FILTERS or not processor.flag("do_resize", True):
            raise ModelError("its image processor must resize, with one of Pillow's filters")
        scale = processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0
        mean, deviation = np.zeros(3, np.float32), np.ones(3, np.float32)
        if processor.flag("do_normalize", True):
            mean, deviation = (_per_channel(processor, name) for name in ("image_mean", "image_std"))
            if not deviation.all():
                raise ModelError("its image processor's image_std must not be 0")
        scaled = (np.arange(256) * scale).astype(np.float32)
        self._levels = self._normalised(scaled[:, None], mean, deviation)  # [byte, channel]
        self.mean, self.deviation = (each / np.float32(255 * scale) for each in (mean, deviation))  # as white is 1

    @abstractmethod
    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """Raises RequestError for a shape that the family cannot take."""

    @abstractmethod
    def largest_piece(self, most_tokens: int) -> int:
        """In tokens."""

    @abstractmethod
    def trace(self, root: Module) -> Traced: ...

    def pieces(self, image: "Image", layout: ImageGrid) -> Iterator[Bytes]:
        """Each is [height, width, channel]."""
        yield np.asarray(self._resized(image, layout.sizes))

    def patches(self, piece: Bytes) -> tuple[Floats, NDArray[np.int32]]:
        """Each patch's normalised pixels, with its row and column. Those that merge into one token are together."""
        size, merge = self.patch, self.merge
        rows, columns = piece.shape[0] // size, piece.shape[1] // size
        grid = np.indices((rows, columns), np.int32).reshape(2, rows // merge, merge, columns // merge, merge)
        places = grid.swapaxes(2, 3).reshape(2, -1)
        cut = piece[: rows * size, : columns * size].reshape(rows, size, columns, size, 3)[places[0], :, places[1]]
        pixels = self._levels[cut, np.arange(3)]
        return (pixels if self.channels_last else pixels.transpose(0, 3, 1, 2)).reshape(len(cut), -1), places

    def inputs(self, piece: Bytes, table: Floats) -> tuple[list[Floats], NDArray[np.int32]]:
        """The body's inputs, and the row and column that rope gives each of their rows. `table` is `Traced.places`."""
        pixels, places = self.patches(piece)
        return [pixels, _stretched(table, places)] if table.size else [pixels], places

    def merged(self, hidden: Floats) -> Floats:
        """The merger's input: a row for each block of the body's rows, which is their mean if it `pools`."""
        blocks = hidden.reshape(-1, self.merge**2, hidden.shape[1])
        return blocks.mean(1) if self.pools else blocks.reshape(len(blocks), -1)

    def activation_bytes(self, most_tokens: int) -> int:
        """An upper bound, from the settings alone."""
        width, inner = self.config.integer("hidden_size"), self.config.integer("intermediate_size")
        return 4 * self.largest_piece(most_tokens) * self.merge**2 * (16 * width + 3 * inner + 9 * self.patch**2)

    def _normalised(self, scaled: Floats, mean: Floats, deviation: Floats) -> Floats:
        return (scaled - mean) / deviation

    def _tiles(self, image: "Image", size: int) -> Iterator[Bytes]:
        for top in range(0, image.height, size):
            for left in range(0, image.width, size):
                yield np.asarray(image.crop((left, top, left + size, top + size)))

    def _resized(self, image: "Image", sizes: Sequence[tuple[int, int]]) -> "Image":
        for size in sizes:
            image = image.resize(size, self.resample)
        return image


def head_size_of(width: int, heads: int) -> int:
    if width % heads:
        raise ModelError(f"a vision tower {width} wide cannot have {heads} heads")
    return width // heads


def embed_patches(ops: Ops, module: Module, kernel: Floats) -> Value:
    """A convolution whose stride is its size is a product with each patch."""
    weight = Weight.from_floats(module.name, kernel.reshape(len(kernel), -1))
    pixels, places = ops.input(weight.columns), ops.input(weight.rows)
    return ops.add(places, ops.linear(pixels, Projection(module.name, weight, module.floats("bias", weight.rows))))


def _stretched(table: Floats, places: NDArray[np.int32]) -> Floats:
    """The learnt square grid, stretched bilinearly so that its corners meet those of the patches."""
    side = math.isqrt(len(table))
    grid = table.reshape(side, side, -1)
    for count in places.max(1) + 1:
        at = np.linspace(0, side - 1, count)
        below, share = at.astype(np.intp), (at % 1).astype(np.float32)[:, None, None]
        grid = (grid[below] * (1 - share) + grid[np.minimum(below + 1, side - 1)] * share).swapaxes(0, 1)
    return np.asarray(grid[places[0], places[1]], np.float32)


def grid_angles(ops: Ops, theta: float, head_size: int, first: int, second: int) -> Value:
    """Rope's angles, where half of a head turns along one axis and half along the other."""
    frequencies = rotary(Settings({"rope_theta": theta}), head_size // 2).frequencies
    return ops.rope_angles(np.tile(frequencies, 2), axes=[first] * len(frequencies) + [second] * len(frequencies))


def norm(ops: Ops, x: Value, module: Module, epsilon: float) -> Value:
    return ops.layer_norm(x, module.floats("weight", x.width), module.floats("bias", x.width), epsilon)


def rms_norm(ops: Ops, x: Value, module: Module, epsilon: float) -> Value:
    return ops.rms_norm(x, module.floats("weight", x.width), epsilon)


def linear(ops: Ops, x: Value, module: Module, rows: int) -> Value:
    return ops.linear(x, module.projection(rows, x.width, bias=True))


def _per_channel(processor: Settings, name: str) -> Floats:
    value = processor.values.get(name)
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(isinstance(each, int | float) and abs(each) < 1e6 for each in values):
        raise ModelError(f"its image processor's {name} must be three numbers, not {value!r:.80}")
    return np.array(values, np.float32)
