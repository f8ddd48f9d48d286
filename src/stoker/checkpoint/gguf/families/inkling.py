"""Inkling 2 in GGUF, as llama.cpp's converter writes it. It is only read."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.checkpoint.gguf.families.blocks import (
    DECODER,
    KV_HEADS,
    ONLY_SIGMOID,
    SIGMOID_EXPERTS,
    SOFTCAP,
    WINDOW,
    ends,
    experts,
    fused_experts,
    layer,
    layers,
    router_bias,
)
from stoker.checkpoint.gguf.schema import SLIDING_LAYERS, Architecture, ModelFile, Setting, Tensor
from stoker.checkpoint.gguf.transforms import SQUEEZED, Values
from stoker.checkpoint.weight import Weight

_HEADS = {"num_attention_heads": "attention.head_count", "num_key_value_heads": KV_HEADS}
_HEAD_SIZE = Setting("head_dim", "attention.key_length", int)


def _complete(file: ModelFile, config: dict[str, Any]) -> None:
    slides, tensors = file.each_layer(SLIDING_LAYERS), file.tensors
    config["layer_types"] = ["hybrid_sliding" if each else "hybrid" for each in slides]
    for name, key in _HEADS.items():  # the tensors' shapes check the other layers
        heads = dict(zip(map(bool, slides), counts := file.each_layer(key), strict=True))
        config |= {name: heads.get(False, counts[0]), f"swa_{name}": heads.get(True, counts[0])}
    for index, sliding in enumerate(slides):
        if query := tensors.pop(f"blk.{index}.attn_res_query.weight", None):  # the first layer has none
            tensors[f"model.attn_res.attn_queries.{index - 1}"] = (
                replace(query, shape=(query.columns,)) if query.rows == 1 else query
            )
        for letter in "" if sliding else "kv":
            if taps := tensors.pop(f"blk.{index}.attn_{letter}_conv.weight", None):  # by age, in a full layer
                name = f"model.layers.{index}.attn.{letter}_sconv.static_w"
                tensors[name] = Weight.from_floats(name, taps.floats().T[::-1])


def _with_loop(file: ModelFile, config: dict[str, Any]) -> None:
    """Each layer of the loop has the queries of its messages: for q, k, v and the MLP."""
    _complete(file, config)
    looped = range(file.layers)[config["loop_layer_index_start"] : config["loop_layer_index_end"]]
    stored = [file.tensors.pop(f"blk.{index}.loop_msg_query.weight", None) for index in looped]
    queries = [each.floats() for each in stored if each and each.shape == (4, config["hidden_size"])]
    if not 0 < len(queries) == len(looped):
        raise file.error("loop.start", "and loop.end must bound layers that each have four rows of loop_msg_query")
    for ending, rows in (("queries", [0, 3]), ("kv_queries", [1, 2])):
        name = f"model.middle_cycle_cross_pass_{ending}"
        file.tensors[name] = Weight.from_floats(name, np.concatenate([each[rows] for each in queries]))


PLAIN = Architecture(
    "inkling2_text",
    (
        *(each for each in DECODER if each.key not in (*_HEADS.values(), _HEAD_SIZE.key)),
        *SIGMOID_EXPERTS,
        _HEAD_SIZE,
        WINDOW,
        replace(SOFTCAP, default=lambda _: 0),
        Setting("swa_head_dim", "attention.key_length_swa", int, lambda c: c["head_dim"]),
        Setting("unpadded_vocab_size", "vocab_size_unpadded", int),
        Setting("conv_kernel_size", "shortconv.l_cache", int),
        Setting("n_layers_per_attn_res_block", "attn_res.block_size", int),
        Setting("mlp_gate_softcap", "activation.situ_beta", float),
        Setting("mlp_up_softcap", "activation.situ_linear_beta", float),
        Setting("d_rel", "attention.relative_length", int),
        Setting("rel_extent", "attention.relative_extent", int),
        Setting("qk_l2_clip_threshold", "attention.qk_clip", float),
        Setting("rel_l2_clip_threshold", "attention.relative_clip", float),
        Setting("log_scaling_n_floor", "attention.log_scale_floor", int),
        Setting("log_scaling_alpha", "attention.log_scale_alpha", float),
    ),
    (
        *ends(),
        Tensor("model.embed_norm", "token_embd_norm"),
        Tensor("model.attn_res.output_query", "output_res_query.weight", whole=True),
        Tensor("model.attn_res.mlp_queries.{}", "blk.{}.ffn_res_query.weight", whole=True),
        *layers(attn_norm="attn_norm", ffn_norm="mlp_norm"),
        *layers("attn.", attn_q="wq_du", attn_k="wk_dv", attn_v="wv_dv", attn_output="wo_ud"),
        *layers("attn.", attn_gate="gate_attn", attn_rel="wr_du", attn_sink_proj="attn_sink_proj"),
        *(layer(f"{each}_input_norm", f"attn_{each}_inp_norm") for each in "qkv"),
        *(layer(f"attn.{each}_l2_clip.scale", f"attn_{each}_clip.weight", whole=True) for each in ("q", "rel")),
        *(layer(f"attn.{each}_sconv", f"attn_{each}_conv", SQUEEZED) for each in "kv"),
        *(layer(f"attn.{each}_sconv.weight_proj", f"attn_{each}_conv_proj.weight", whole=True) for each in "kv"),
        layer("attn.rel_logits_proj.proj", "attn_rel_bias.weight", Values(np.transpose, np.transpose), whole=True),
        layer("attn_sconv", "attn_post_conv", SQUEEZED),
        layer("mlp_sconv", "ffn_post_conv", SQUEEZED),
        *experts("mlp", "gate"),
        fused_experts(),
        router_bias("mlp.gate.bias"),
    ),
    complete=_complete,
    refused_keys=ONLY_SIGMOID,
    other_keys=(SLIDING_LAYERS, *_HEADS.values()),
    is_written=False,
)
LOOP = replace(
    PLAIN,
    model_type="inkling2_loop_text",
    settings=(
        *PLAIN.settings,
        Setting("loop_layer_index_start", "loop.start", int),
        Setting("loop_layer_index_end", "loop.end", int),
        Setting("loop_num_passes", "loop.count", int),
        Setting("loop_gate_rank", "loop.gate_rank", int),
    ),
    tensors=(
        *PLAIN.tensors,
        *(
            layer(f"controllers.{name}.{part}_weight", f"loop_{gguf_name}_ctrl_{part}.weight", whole=True)
            for name, gguf_name in (("attn", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn"))
            for part in ("down", "gain", "forget")
        ),
    ),
    complete=_with_loop,
    other_keys=(*PLAIN.other_keys, "loop.varying"),
)
