"""Gemma 4: the image scaled to a budget of tokens. The 12B has no tower, and embeds each token's pixels directly."""

import math

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.weight import Bytes, Floats
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program, Value
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings
from stoker.models.vision.tower import (
    BICUBIC,
    COLUMNS,
    GATINGS,
    ROWS,
    ImageGrid,
    Tower,
    Traced,
    grid_angles,
    linear,
    norm,
    rms_norm,
)

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10240,
}
_LAYER_NORM = 1e-5  # its epsilon


class Gemma4Images(Tower):
    """What both kinds share. A patch's place is the sum of a learnt row for its column and one for its row."""

    token = in_template = "<|image|>"
    channels_last = True

    def __init__(self, config: Settings, processor: Settings, default_attention: str | None) -> None:
        super().__init__(config, processor.with_defaults(do_normalize=False), BICUBIC)
        self.patch, self.merge = self.config.integer("patch_size", 16), self.config.integer("pooling_kernel_size", 3)
        self.epsilon, self._budget = self.config.number("rms_norm_eps", 1e-6), processor.integer("max_soft_tokens", 280)
        attention = config.section("text_config").values.get("use_bidirectional_attention", default_attention)
        self.bidirectional = attention == "vision"

    def lay_out(self, width: int, height: int, most_tokens: int) -> ImageGrid:
        """A small image is enlarged. The order of the arithmetic is transformers'."""
        unit, budget = self.patch * self.merge, self.largest_piece(most_tokens)
        factor = math.sqrt(budget * unit**2 / (height * width))
        rows, columns = (math.floor(factor * side / unit) for side in (height, width))
        if not rows or not columns:
            rows, columns = (max(1, min(length, budget)) for length in (height // width, width // height))
        text = f"<|image>{self.token * (rows * columns)}<image|>"
        return ImageGrid(((columns * unit, rows * unit),), 1, (rows, columns), text)

    def largest_piece(self, most_tokens: int) -> int:
        return min(self._budget, most_tokens)

    def inputs(self, piece: Bytes, table: Floats) -> tuple[list[Floats], NDArray[np.int32]]:
        pixels, places = self.patches(piece)
        return [pixels, table[0, places[1]] + table[1, places[0]]], places

    def _check_places(self, count: int) -> None:
        if self._budget * self.merge > count:
            raise ModelError(f"its image processor's max_soft_tokens needs more than its tower's {count} positions")

    def _project(self, ops: Ops, x: Value, root: Module) -> Program:
        projection = (root / "embed_vision.embedding_projection").projection(self.text_width, x.width)
        normed = ops.rms_norm(x, np.ones(x.width, np.float32), self.epsilon)
        return ops.finish_encoder(ops.linear(normed, projection), 0)


class Gemma4(Gemma4Images):
    """A transformer with rope along both axes, and then the mean of each block of patches."""

    pools = True

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor, None)
        self.config = self.config.with_defaults(**_DEFAULTS)
        self._check_places(self.config.integer("position_embedding_size"))
        if self.config.integer("num_key_value_heads") != self.config.integer("num_attention_heads"):
            raise ModelError("its vision tower has fewer num_key_value_heads than heads, which is not supported")

    def trace(self, root: Module) -> Traced:
        ops, config, tower = Ops(), self.config, root / "vision_tower"
        width, inner = config.integer("hidden_size"), config.integer("intermediate_size")
        pixels, places = ops.input(3 * self.patch**2), ops.input(width)
        x = ops.add(places, ops.linear(pixels, (tower / "patch_embedder.input_proj").projection(width, pixels.width)))
        gating = config.choice("hidden_activation", GATINGS, "gelu_pytorch_tanh")
        theta = rope_settings(config).number("rope_theta", 100.0)
        angles = grid_angles(ops, theta, config.integer("head_dim"), COLUMNS, ROWS)
        for index in range(config.integer("num_hidden_layers")):
            layer = tower / "encoder.layers" / index
            normed = rms_norm(ops, x, layer / "input_layernorm", self.epsilon)
            mixed = self._attention(ops, normed, angles, layer / "self_attn")
            x = ops.add(x, rms_norm(ops, mixed, layer / "post_attention_layernorm", self.epsilon))
            normed = rms_norm(ops, x, layer / "pre_feedforward_layernorm", self.epsilon)
            gate, up = (self._linear(ops, normed, layer / "mlp" / name, inner) for name in ("gate_proj", "up_proj"))
            fed = self._linear(ops, ops.gate(gate, up, gating), layer / "mlp.down_proj", width)
            x = ops.add(x, rms_norm(ops, fed, layer / "post_feedforward_layernorm", self.epsilon))
        body = ops.finish_encoder(x, 0)

        ops = Ops()
        x, factors = ops.input(width), np.full(width, width**0.5, np.float32)
        if config.flag("standardize", False):
            x = ops.add_positions(x, -tower.floats("std_bias", width)[None] / factors)
            factors = factors * tower.floats("std_scale", width)
        count = config.integer("position_embedding_size")
        table = tower.floats("patch_embedder.position_embedding_table", 2, count, width)[:, : self._budget * self.merge]
        return Traced(body, self._project(ops, ops.scale(x, factors), root), table.copy())

    def _attention(self, ops: Ops, x: Value, angles: Value, module: Module) -> Value:
        """Each half of a head has a rope of its own, so its quarters are reordered for one rope to serve."""
        size, heads = self.config.integer("head_dim"), self.config.integer("num_attention_heads")
        order = np.arange(heads * size).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()
        q, k = (
            ops.rms_norm(
                self._linear(ops, x, module / f"{name}_proj", heads * size, order),
                module.floats(f"{name}_norm.weight", size)[order[:size]],
                self.epsilon,
            )
            for name in "qk"
        )
        v = ops.rms_norm(self._linear(ops, x, module / "v_proj", heads * size), np.ones(size, np.float32), self.epsilon)
        mixed = ops.encoder_attention(ops.rope(q, angles, size), ops.rope(k, angles, size), v, size, 1.0)
        return self._linear(ops, mixed, module / "o_proj", x.width)

    def _linear(self, ops: Ops, x: Value, module: Module, rows: int, order: NDArray[np.intp] | None = None) -> Value:
        """E2B and E4B hold its input and output within stored bounds."""

        def clamped(value: Value, side: str) -> Value:
            if not self.config.flag("use_clipped_linears", False):
                return value
            return ops.clamp(value, *(module.floats(f"{side}_{end}", 1).item() for end in ("min", "max")))

        projection = (module / "linear").projection(rows, x.width)
        return clamped(
            ops.linear(clamped(x, "input"), projection if order is None else projection.take(order)), "output"
        )

    def _normalised(self, scaled: Floats, mean: Floats, deviation: Floats) -> Floats:
        return 2 * (super()._normalised(scaled, mean, deviation) - np.float32(0.5))


class Gemma4Unified(Gemma4Images):
    """A patch is as large as a token."""

    def __init__(self, config: Settings, processor: Settings) -> None:
        super().__init__(config, processor, "vision")
        width, self._places = self.config.integer("mm_embed_dim", 3840), self.config.integer("mm_posemb_size", 1120)
        self.config = self.config.with_defaults(hidden_size=width, intermediate_size=width)
        self.patch, self.merge = self.patch * self.merge, 1
        self._check_places(self._places)
        if self._budget > config.section("text_config").integer("sliding_window", 1024):
            raise ModelError("its image processor's max_soft_tokens is over the sliding window, which is not supported")

    def trace(self, root: Module) -> Traced:
        ops, module, width = Ops(), root / "vision_embedder", self.config.integer("hidden_size")
        pixels, places = ops.input(3 * self.patch**2), ops.input(width)
        x = linear(ops, norm(ops, pixels, module / "patch_ln1", _LAYER_NORM), module / "patch_dense", width)
        x = norm(
            ops, ops.add(places, norm(ops, x, module / "patch_ln2", _LAYER_NORM)), module / "pos_norm", _LAYER_NORM
        )
        table, merger = module.floats("pos_embedding", self._places, 2, width).swapaxes(0, 1), Ops()
        return Traced(ops.finish_encoder(x, 0), self._project(merger, merger.input(width), root), table)
