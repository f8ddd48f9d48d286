"""Qwen's hybrids of DeltaNet in GGUF: Qwen3-Next, Qwen3.5 and Flash-Next."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.formats import SAFETENSORS_TYPES
from stoker.checkpoint.gguf.families.blocks import (
    DECODER,
    DENSE,
    EXPERT_WIDTH,
    EXPERTS,
    Tensors,
    attention,
    decoder,
    experts,
    fused_experts,
    head_norms,
    layer,
    layers,
    mlp,
    shared_expert,
)
from stoker.checkpoint.gguf.header import Array
from stoker.checkpoint.gguf.schema import TABLE, Architecture, Cut, ModelFile, Setting, Tensor
from stoker.checkpoint.gguf.transforms import (
    NEGATED_EXP,
    PLUS_ONE,
    SQUEEZED,
    Columns,
    Config,
    Rows,
    Values,
    value_heads,
)
from stoker.checkpoint.weight import Weight

_DELTA_NET = (
    Setting("full_attention_interval", "full_attention_interval", int, lambda _: 4),
    Setting("linear_conv_kernel_dim", "ssm.conv_kernel", int),
    Setting("linear_key_head_dim", "ssm.state_size", int),
    Setting("linear_num_key_heads", "ssm.group_count", int),
    Setting("linear_num_value_heads", "ssm.time_step_rank", int),
    Setting("linear_value_head_dim", "ssm.inner_size", int, times="linear_num_value_heads"),
)
_ROPE_AXES = {"rope.dimension_sections": [11, 11, 10, 0]}
_ONE_ROW = Values(lambda matrix: matrix.ravel(), lambda row: row.reshape(1, -1))
_FLAT = Values(lambda vector: vector, lambda stored: stored.ravel())

_HEADS, _CHANNELS = Rows(value_heads(wide=False)), Rows(value_heads(wide=True, after_keys=True))
_TILED = (
    layer("linear_attn.in_proj_qkv", "attn_qkv", _CHANNELS),
    layer("linear_attn.in_proj_z", "attn_gate", Rows(value_heads(wide=True))),
    layer("linear_attn.in_proj_a", "ssm_alpha", _HEADS),
    layer("linear_attn.in_proj_b", "ssm_beta", _HEADS),
    layer("linear_attn.conv1d", "ssm_conv1d", SQUEEZED, _CHANNELS),
    layer("linear_attn.A_log", "ssm_a", NEGATED_EXP, _HEADS, whole=True),
    layer("linear_attn.dt_bias", "ssm_dt.bias", _HEADS, whole=True),
    layer("linear_attn.norm", "ssm_norm"),
    layer("linear_attn.out_proj", "ssm_out", Columns(value_heads(wide=True))),
)

_GATED_ATTENTION = attention() + head_norms(PLUS_ONE)
_BLOCKS = decoder("post_attention_norm", PLUS_ONE) + _GATED_ATTENTION
_SETTINGS = (
    *DECODER,
    *_DELTA_NET,
    *EXPERTS,
    EXPERT_WIDTH,
    Setting("shared_expert_intermediate_size", "expert_shared_feed_forward_length", int),
)
_MIXTURE = (
    *experts("mlp", "gate"),
    *shared_expert("mlp.shared_expert"),
    fused_experts(),
    layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp", _ONE_ROW),
)


def _unmerged(file: ModelFile, config: dict[str, Any]) -> None:
    """Newer files keep some pairs of matrices that read the same input as one."""
    heads, streams = config["linear_num_value_heads"], config.get("hc_count", 0)
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", heads * config["linear_value_head_dim"]),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", streams),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", streams),
    }
    for name, whole in list(file.tensors.items()):
        if name.endswith(".weight") and (merged := name.split(".")[-2]) in pairs:
            first, second, rows = pairs[merged]
            first, second = name.replace(merged, first), name.replace(merged, second)
            if 0 < rows < whole.rows and file.tensors.keys().isdisjoint((first, second)):  # or it is refused by name
                del file.tensors[name]
                file.tensors[first] = whole.slice_rows(0, whole.rows - rows)
                file.tensors[second] = whole.slice_rows(whole.rows - rows, rows)


QWEN35 = Architecture(
    "qwen3_5_text", DENSE + _DELTA_NET, _BLOCKS + _TILED + mlp(), complete=_unmerged, fixed_keys=_ROPE_AXES
)
QWEN35_MOE = Architecture(
    "qwen3_5_moe_text", _SETTINGS, _BLOCKS + _TILED + _MIXTURE, complete=_unmerged, fixed_keys=_ROPE_AXES
)


def _from_qkvz(parts: slice) -> Cut:
    """Qwen3-Next keeps each key head's queries, keys, values and gates together."""

    def rows(config: Config, count: int) -> NDArray[np.intp]:
        heads, size = np.arange(count).reshape(config["linear_num_key_heads"], -1), config["linear_key_head_dim"]
        pieces = np.split(heads, [size, 2 * size, heads.shape[1] // 2 + size], axis=1)
        return np.concatenate([piece.ravel() for piece in pieces[parts]])

    return Cut("in_proj_qkvz", rows)


QWEN3_NEXT = Architecture(
    "qwen3_next",
    _SETTINGS,
    (
        *_BLOCKS,
        *_MIXTURE,
        layer("linear_attn.in_proj_qkv", "attn_qkv", cut=_from_qkvz(slice(3))),
        layer("linear_attn.in_proj_z", "attn_gate", cut=_from_qkvz(slice(3, 4))),
        *layers("linear_attn.", ssm_in="in_proj_qkvz", ssm_ba="in_proj_ba", ssm_norm="norm", ssm_out="out_proj"),
        layer("linear_attn.conv1d", "ssm_conv1d", SQUEEZED),
        layer("linear_attn.A_log", "ssm_a", NEGATED_EXP, whole=True),
        layer("linear_attn.dt_bias", "ssm_dt.bias", whole=True),
    ),
)

NGRAM_LAYERS, NGRAM_END, NGRAM_IMAGE = "ple.layers", "ple.eos_token_id", "ple.image_token_id"
NGRAM_WIDTH = "embedding_length_per_layer_input"
NGRAM_SIZES = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
# Keys, since floats would round them.
NGRAM_HASH = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}
BLOCK_SIZES = "attention.compress_ratios"


def _flash_next(file: ModelFile, config: dict[str, Any]) -> None:
    _unmerged(file, config)
    if not len(listed := _integers(file, NGRAM_LAYERS)):
        return
    if len(listed) > 1:
        raise file.error(NGRAM_LAYERS, "lists several layers, but the file has one table")
    config |= {name: file.size(key) for name, key in NGRAM_SIZES.items()}
    end = file.metadata.require(f"{file.prefix}.{NGRAM_END}", int)
    config |= {
        "ple_layer_ids": [int(listed[0]) + 1],
        "ple_embed_dim": file.size(NGRAM_WIDTH) * (config["ngram_size"] - 1) * config["heads_per_ngram"],
        "eos_token_id": end,
        "image_token_id": file.get_or(NGRAM_IMAGE, end),
    }
    module = f"model.layers.{listed[0]}.ple.ple_embedding"
    for name, key in NGRAM_HASH.items():
        file.tensors[f"{module}.{name}"] = _as_tensor(key, _integers(file, key))
    if TABLE in file.tensors:
        file.tensors[f"{module}.ngram_embedding.weight"] = file.tensors.pop(TABLE)


def _integers(file: ModelFile, key: str) -> NDArray[np.int64]:
    array = file.metadata.get(f"{file.prefix}.{key}", Array)
    numbers = file.metadata.numbers(f"{file.prefix}.{key}", array.count) if array else np.zeros(0, np.int64)
    if numbers.dtype.kind not in "iu":
        raise file.error(key, "must hold whole numbers")
    return numbers.astype(np.int64)


def _as_tensor(name: str, numbers: NDArray[np.int64]) -> Weight:
    return Weight(name, SAFETENSORS_TYPES["I64"], numbers.shape, lambda *_: numbers[None].view(np.uint8))


def _mixer(module: str, prefix: str) -> Tensors:
    return (
        Tensor(f"{module}.hc_norm", f"{prefix}_norm", (PLUS_ONE, _FLAT)),
        *(Tensor(f"{module}.input_mix_weight_{part}", f"{prefix}_{part}") for part in ("down", "up")),
    )


_INDEX_QUERIES = Cut("index_qk_proj", lambda c, count: np.arange(count - c["indexer_head_dim"]))
_INDEX_KEYS = Cut("index_qk_proj", lambda c, count: np.arange(count - c["indexer_head_dim"], count))
QWEN4_EXP = replace(
    QWEN35_MOE,
    model_type="qwen4_exp_text",
    settings=(
        *_SETTINGS,
        Setting("hc_count", "hyper_connection.count", int),
        Setting("hc_lowrank", "hyper_connection.low_rank", int),
        Setting("indexer_n_heads", "attention.indexer.head_count", int),
        Setting("indexer_head_dim", "attention.indexer.key_length", int),
        Setting("indexer_budget", "attention.indexer.top_k", int),
        Setting("indexer_compress_ratio", BLOCK_SIZES, int, in_some_layers=True),
    ),
    tensors=(
        Tensor("model.embed_tokens", "token_embd"),
        Tensor("lm_head", "output"),
        *_GATED_ATTENTION,
        *_TILED,
        *_MIXTURE,
        *_mixer("model.hyper_connection_mixer", "output_hc"),
        *_mixer("model.layers.{}.attn_hyper_connection", "blk.{}.hc_attn"),
        *_mixer("model.layers.{}.mlp_hyper_connection", "blk.{}.hc_ffn"),
        layer("attn_hyper_connection.block_inject_weight", "hc_attn_inject"),
        layer("mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"),
        layer("self_attn.indexer.q_proj", "indexer.q_proj", cut=_INDEX_QUERIES),
        layer("self_attn.indexer.k_proj", "indexer.k_proj", cut=_INDEX_KEYS),
        *(layer(f"self_attn.indexer.{each}_layernorm", f"indexer.{each}_norm", PLUS_ONE) for each in "qk"),
        *layers("ple.", ple_key="key_proj", ple_value="value_proj"),
        *(layer(f"ple.norm_{each}", f"ple_norm_{each}", PLUS_ONE, _FLAT) for each in ("key", "query", "conv")),
        layer("ple.conv1d", "ple_conv1d", SQUEEZED),
    ),
    implied=lambda _: {"output_gate_type": "sigmoid", "indexer_kv_heads": 1},
    complete=_flash_next,
    other_keys=(NGRAM_LAYERS, NGRAM_END, NGRAM_IMAGE, NGRAM_WIDTH, *NGRAM_SIZES.values(), *NGRAM_HASH.values()),
    own_mtp=(
        *(layer(each, f"nextn.{each}", PLUS_ONE, _FLAT) for each in ("enorm", "hnorm")),
        *_mixer("model.hyper_connection_mixer", "blk.{}.nextn.hc_head"),
    ),
)
