"""What llama.cpp needs of each architecture beside the rows of its table: lists by layer, and constants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from stoker.checkpoint.gguf.config import ROPE_DIVISORS
from stoker.checkpoint.gguf.families import balanced, blocks, delta_net, gemma4, mamba
from stoker.checkpoint.gguf.schema import SLIDING_LAYERS
from stoker.checkpoint.weight import Floats, Weight
from stoker.errors import ModelError
from stoker.graph.ops.attention import Attention
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.lookup import Lookup
from stoker.graph.ops.positions import RopeAngles
from stoker.graph.program import Op, Program
from stoker.models.rope import rope_settings, rotary
from stoker.models.settings import Settings
from stoker.tools.quantize.container import Keys

T = TypeVar("T", bound=Op)


@dataclass(frozen=True)
class Source:
    """A text model, and its trace."""

    config: Settings
    weights: Mapping[str, Weight]
    program: Program

    def each_layer(self, kind: type[T]) -> list[T | None]:
        return [next((op for op in ops if isinstance(op, kind)), None) for ops in self.program.layers()]

    def rows(self, module: str) -> list[int]:
        """Of a matrix in each layer, or 0 without it."""
        found = (self.weights.get(f"model.layers.{i}.{module}.weight") for i in range(len(self.program.layers())))
        return [weight.rows if weight else 0 for weight in found]

    def kv_heads(self) -> Keys:
        return {blocks.KV_HEADS: _list([op.heads.groups if op else 0 for op in self.each_layer(Attention)])}

    def sliding_layers(self) -> Keys:
        return {SLIDING_LAYERS: np.array([bool(op and op.reach.window) for op in self.each_layer(Attention)])}


@dataclass(frozen=True)
class Additions:
    """`settings` come before the config's, and `keys` before the table's. A key that is None is left out."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    keys: Keys = field(default_factory=dict)
    tensors: Mapping[str, Floats] = field(default_factory=dict)
    architecture: str | None = None


def _list(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.int32)


def _plain_rope(head_size: int) -> dict[str, Floats]:
    """llama.cpp needs divisors even if there is no scaling to replace them."""
    return {ROPE_DIVISORS: np.ones(head_size // 2, np.float32)}


def _gemma4(model: Source) -> Additions:
    sizes = {bool(op.reach.window): op.head_size for op in model.each_layer(Attention) if op}
    full, sliding = sizes[False], sizes.get(True, sizes[False])
    turning = rotary(rope_settings(model.config, "sliding_attention"), sliding)
    keys = model.kv_heads() | model.sliding_layers() | {blocks.MLP_WIDTH.key: _list(model.rows("mlp.up_proj"))}
    keys[gemma4.UNIFIED] = model.config.values["model_type"] == "gemma4_unified_text"
    keys |= {gemma4.SLIDING_HEAD: sliding, "attention.value_length_swa": sliding}
    return Additions({"head_dim": full}, keys | {gemma4.SLIDING_ROPE: 2 * len(turning.frequencies)}, _plain_rope(full))


def _lfm2(model: Source) -> Additions:
    width = model.rows("feed_forward.w1")[0] or model.config.integer("intermediate_size")
    return Additions({"intermediate_size": width}, model.kv_heads())


def _lfm3(model: Source) -> Additions:
    return Additions({}, model.kv_heads() | model.sliding_layers(), _plain_rope(model.config.integer("head_dim")))


def _granite(model: Source) -> Additions:
    """With no Mamba2 in it, it is the older architecture."""
    config = model.config
    config.require(mamba_expand=2)  # as llama.cpp does
    turns = config.values.get("position_embedding_type") == "rope"
    older = "granitemoe" if any(model.each_layer(Experts)) else "granite"
    return Additions(
        {"mamba_d_head": 2 * config.integer("hidden_size") // config.integer("mamba_n_heads")},
        model.kv_heads() | {mamba.ROPE_SWITCH: turns},
        architecture=older if all(model.each_layer(Attention)) else None,
    )


def _nemotron(model: Source) -> Additions:
    widths = model.rows("mixer.up_proj")
    if any(mixtures := model.each_layer(Experts)):
        if any(widths):
            raise ModelError("GGUF has no way to state a hybrid_override_pattern with both experts and MLPs")
        widths = [op.first_weight.rows if op else 0 for op in mixtures]
    return Additions({"num_hidden_layers": len(widths)}, model.kv_heads() | {blocks.MLP_WIDTH.key: _list(widths)})


def _flash_next(model: Source) -> Additions:
    config, attends = model.config, list(map(bool, model.rows("self_attn.q_proj")))
    settings = {"full_attention_interval": [*attends, True].index(True) + 1}
    keys: Keys = {delta_net.BLOCK_SIZES: _list([each * config.integer("indexer_compress_ratio") for each in attends])}
    for index, lookup in enumerate(model.each_layer(Lookup)):
        if lookup and (hashing := lookup.ngrams):
            if delta_net.NGRAM_LAYERS in keys:
                raise ModelError("GGUF has one table of n-grams, and its ple_layer_ids has several layers")
            keys |= {key: config.integer(name) for name, key in delta_net.NGRAM_SIZES.items()}
            keys |= {
                delta_net.NGRAM_LAYERS: _list([index]),
                delta_net.NGRAM_WIDTH: lookup.shards[0].columns,
                delta_net.NGRAM_END: hashing.end,
                delta_net.NGRAM_IMAGE: config.integer("image_token_id", 0, least=0),
            }
            constants = (each.view(np.uint64) for each in (hashing.multipliers, hashing.sizes, hashing.offsets))
            keys |= dict(zip(delta_net.NGRAM_HASH.values(), constants, strict=True))
    return Additions(settings, keys)


def _minimax(model: Source) -> Additions:
    angles = next(op for op in model.program.body if isinstance(op, RopeAngles))
    width = model.config.integer("intermediate_size")
    return Additions(keys={"rope.dimension_count": angles.outputs[0].width, blocks.EXPERT_WIDTH.key: width})


def _latent(model: Source) -> Additions:
    """The usual keys describe the one head that is cached."""
    config, rope = model.config, rope_settings(model.config)
    rank, turning = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim")
    keys: Keys = {
        blocks.KV_HEADS: 1,
        balanced.KEY_LENGTH: rank + turning,
        balanced.VALUE_LENGTH: rank,
        f"{balanced.KEY_LENGTH}_mla": config.integer("qk_nope_head_dim") + turning,
        f"{balanced.VALUE_LENGTH}_mla": config.integer("v_head_dim"),
    }
    if rope.values["rope_type"] == "yarn":
        keys["rope.scaling.yarn_log_multiplier"] = balanced.YARN_MULTIPLIER * rope.number("mscale_all_dim")
        keys["rope.scaling.attn_factor"] = None
    return Additions({"head_dim": turning, "first_k_dense_replace": model.each_layer(Experts).count(None)}, keys)


def _muse_glimmer(model: Source) -> Additions:
    config = model.config
    norms = {
        f"blk.{index}.attn_{letter}_norm.weight": np.full(config.integer("head_dim"), scale, np.float32)
        for index in range(config.integer("num_hidden_layers"))
        for letter, scale in (("q", config.number("qk_scale_factor")), ("k", 1))
    }
    return Additions(keys=model.sliding_layers(), tensors=norms)


ADDITIONS: dict[str, Callable[[Source], Additions]] = {
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "lfm3": _lfm3,
    "granitehybrid": _granite,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "qwen4exp": _flash_next,
    "minimax-m2": _minimax,
    "deepseek2": _latent,
    "muse-glimmer": _muse_glimmer,
}
