"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on several residual streams, with sparse attention.

Flash-Next also adds, in some layers, what a very large table holds for each token's n-grams.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from stoker._native import PAGE_TOKENS
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.ops.lookup import NgramHash
from stoker.graph.pipeline import entrance
from stoker.graph.program import Gating, Program, Projection, Value
from stoker.models.decoder import SIGMOID, Decoder, split
from stoker.models.delta_net import delta_net
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.qwen3_5 import HYBRID_DEFAULTS, gated_attention, image_angles, mixture
from stoker.models.settings import Settings

_GATES = {"silu": Gating("silu"), "sigmoid": SIGMOID}
_IS_LINEAR = {"linear_attention": True} | dict.fromkeys(
    ("indexed_attention", "qwen_sparse_attention", "full_attention"), False
)


def _model(ops: Ops, config: Settings, root: Module, *, moe: bool) -> Program:
    decoder = Decoder(ops, config, root, norm_offset=1.0)
    embedded, angles = decoder.embed(), image_angles(decoder)
    ngram_layers = config.integers("ple_layer_ids")  # counted from 1
    history = _history(decoder) if ngram_layers else None
    streams = ops.repeated(embedded, config.integer("hc_count", least=2))
    for index in range(decoder.layers):
        layer = root / "model.layers" / index
        if history and index + 1 in ngram_layers:
            streams = ops.add(streams, _from_ngrams(decoder, streams, history, layer / "ple"))
        usual = "linear_attention" if (index + 1) % config.integer("full_attention_interval") else "indexed_attention"
        if decoder.layer_type(index, _IS_LINEAR, usual):
            gating = config.choice("output_gate_type", _GATES, "silu")
            mix = partial(delta_net, decoder, module=layer / "linear_attn", gating=gating)
        else:
            mix = partial(_sparse_attention, decoder, module=layer / "self_attn", angles=angles)
        streams = _layer(decoder, streams, index, mix, moe=moe)
    return decoder.head(_read(decoder, streams, root / "model.hyper_connection_mixer")[0])


def mtp_head(ops: Ops, config: Settings, root: Module) -> Program:
    """Flash-Next's. Each of the model's streams is normed by itself, and projected together with the next token.

    It attends to every token. That is exact up to the indexer's budget, and later can change only its guesses.
    """
    decoder = Decoder(ops, config, root, norm_offset=1.0)
    width, count = decoder.width, config.integer("hc_count", least=2)
    token, state = Value(width), Value(count * width)
    for op in entrance((token, state)):
        ops.record(op)
    angles, token = image_angles(decoder), decoder.norm(token, root / "pre_fc_norm_embedding")
    state = decoder.grouped_norm(state, root / "pre_fc_norm_hidden", width)
    each = [ops.arrange(state, order=columns) for columns in np.arange(state.width).reshape(count, width)]
    if "fc.weight" in root:  # as in GGUF
        both = (root / "fc").projection(width, 2 * width)
        streams = ops.arrange(*(ops.linear(ops.arrange(token, stream), both) for stream in each))
    else:
        of_token, of_stream = ((root / name).projection(width, width) for name in ("fc_embedding", "fc_hidden"))
        streams = ops.arrange(*(ops.linear(stream, of_stream) for stream in each))
        streams = ops.add(streams, ops.repeated(ops.linear(token, of_token), count))
    mix = partial(
        gated_attention, decoder, module=root / "model.layers.0.self_attn", angles=angles, attend=decoder.attend
    )
    return decoder.head(_read(decoder, _layer(decoder, streams, 0, mix, moe=True), root / "hyper_connection_mixer")[0])


def _layer(decoder: Decoder, streams: Value, index: int, mix: Callable[[Value], Value], *, moe: bool) -> Value:
    layer = decoder.root / "model.layers" / index
    streams = decoder.narrow(_through(decoder, streams, layer / "attn_hyper_connection", mix), index)
    feed_forward = partial(partial(mixture, decoder) if moe else decoder.mlp, module=layer / "mlp")
    decoder.ops.end_layer(streams := _through(decoder, streams, layer / "mlp_hyper_connection", feed_forward))
    return streams


def _read(decoder: Decoder, streams: Value, module: Module, *more: Projection) -> tuple[Value, ...]:
    """The mean over streams of sigmoid(U silu(D n)) ⊙ norm, where n is the norms over their count; then `more` of n."""
    ops, count, rank = decoder.ops, streams.width // decoder.width, decoder.config.integer("hc_lowrank")
    n = decoder.grouped_norm(streams, module / "hc_norm", decoder.width, 1 / count)
    low, *others = ops.linears(n, (module / "input_mix_weight_down").projection(rank, n.width), *more)
    gates = ops.linear(ops.activate(low, "silu"), (module / "input_mix_weight_up").projection(n.width, rank))
    return ops.sum_parts(ops.gate(gates, n, SIGMOID), count), *others


def _through(decoder: Decoder, streams: Value, module: Module, block: Callable[[Value], Value]) -> Value:
    """Stream i gains 2 sigmoid(B n)[i] times the block's output."""
    ops, count = decoder.ops, streams.width // decoder.width
    x, shares = _read(
        decoder, streams, module, (module / "block_inject_weight").projection(count, streams.width, sensitive=True)
    )
    return ops.add(streams, ops.gate(ops.stretched(shares, streams.width), ops.repeated(block(x), count), SIGMOID), 2.0)


def _sparse_attention(decoder: Decoder, x: Value, module: Module, angles: Value) -> Value:
    """A block's index key is the norm of its tokens' mean, turned by the first one's position."""
    ops, config, indexer = decoder.ops, decoder.config, module / "indexer"
    config.require(indexer_kv_heads=1)
    heads, size = config.integer("indexer_n_heads"), config.integer("indexer_head_dim")
    block, budget = config.integer("indexer_compress_ratio", least=2), config.integer("indexer_budget")
    if PAGE_TOKENS % block or budget % block:
        raise ModelError(f"the config's indexer_compress_ratio must divide {PAGE_TOKENS}, and its indexer_budget")
    if size < angles.width:
        raise ModelError(f"the config's indexer_head_dim must be at least the {angles.width} values that rope turns")
    if "q_proj.weight" in indexer:  # as in GGUF
        parts = [
            (indexer / name).projection(rows, x.width) for name, rows in (("q_proj", heads * size), ("k_proj", size))
        ]
    else:
        parts = split((indexer / "index_qk_proj").projection((heads + 1) * size, x.width), heads * size, size)
    q, k = ops.linears(x, *parts)
    q = ops.rope(decoder.norm(q, indexer / "q_layernorm", size), angles, size)
    k = decoder.norm(ops.causal_conv(k, np.full((block, size), 1 / block, np.float32)), indexer / "k_layernorm", size)
    chosen = ops.choose_blocks(q, ops.rope(k, ops.delayed(angles, [block - 1]), size), block, budget // block)
    return gated_attention(
        decoder, x, module, angles, lambda *qkv: ops.sparse_attention((*qkv, chosen), decoder.head_size, block)
    )


def _history(decoder: Decoder) -> Value:
    """Each token, and those before it in its longest n-gram."""
    ids = decoder.ops.token_ids(decoder.config.integer("image_token_id", 0, least=0))
    return decoder.ops.delayed(ids, range(decoder.config.integer("ngram_size", least=2)))


def _from_ngrams(decoder: Decoder, streams: Value, history: Value, module: Module) -> Value:
    """With e the n-grams' rows and s = norm(K e) · norm(stream) / √width: u = sigmoid(sign(s) √|s|) V e.

    A stream gains u + silu(conv(norm(u))), where the taps are a longest n-gram apart.
    """
    ops, config, width, count = decoder.ops, decoder.config, decoder.width, streams.width // decoder.width
    stored, heads = module / "ple_embedding", (history.width - 1) * config.integer("heads_per_ngram")
    ends = config.values.get("eos_token_id")
    hashing = NgramHash(
        stored.integers("layer_multipliers", history.width),
        stored.integers("ngram_heads_vocab_sizes", heads),
        stored.integers("ngram_heads_offsets", heads),
        Settings({"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends}).integer(
            "eos_token_id", least=0
        ),
    )
    rows = ops.lookup(
        history, (stored / "ngram_embedding").shards(config.integer("ple_embed_dim", width) // heads), hashing
    )
    keys, values = ops.linears(
        rows,
        (module / "key_proj").projection(streams.width, rows.width),
        (module / "value_proj").projection(width, rows.width),
    )
    keys, queries = (
        decoder.grouped_norm(keys, module / "norm_key", width),
        decoder.grouped_norm(streams, module / "norm_query", width, width**-0.5),
    )
    gates = ops.activate(ops.dot(keys, queries, count), "signed_sqrt")
    u = ops.gate(ops.stretched(gates, streams.width), ops.repeated(values, count), SIGMOID)
    learnt = module.floats("conv1d.weight", streams.width, 1, config.integer("ple_conv_kernel_size"))[:, 0].T
    taps = np.zeros(((len(learnt) - 1) * history.width + 1, streams.width), np.float32)
    taps[:: history.width] = learnt
    return ops.add(u, ops.causal_conv(decoder.grouped_norm(u, module / "norm_conv", width), taps, silu=True))


_DEFAULTS = shape(248320, 2048, 40, 16, 2, 32768) | HYBRID_DEFAULTS | {"hc_count": 4, "hc_lowrank": 320}
_INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_KEYS = ("layer_types", "output_gate_type", *_INDEXER)
DENSE = Family(partial(_model, moe=False), _DEFAULTS | _INDEXER | {"intermediate_size": 12288}, _KEYS)
_NGRAM_KEYS = ("ple_layer_ids", "ple_embed_dim", "number_of_conv_states")
_IN_TENSORS = ("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed", "split_ngram_parts")
FLASH_NEXT = Family(
    partial(_model, moe=True),
    _DEFAULTS
    | {
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    | {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8},
    (*_KEYS, "num_experts", "norm_topk_prob", *_NGRAM_KEYS, *_IN_TENSORS),
)
