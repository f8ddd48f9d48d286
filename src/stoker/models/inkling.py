"""Inkling 2: no rope and no plain residual. In Mini, the middle layers run several times.

Positions enter through short convolutions and a bias by distance. Outputs are summed in blocks of layers, and a
sublayer reads a softmax mix of the embedding and those sums. Tensors have their published names.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from stoker.checkpoint.weight import Floats
from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Gating, Program, Projection, Reach, Value
from stoker.models.decoder import PRODUCT, SIGMOID, Decoder
from stoker.models.experts import (
    Experts,
    alternating,
    balanced_route,
    read_experts,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.settings import Settings

_TANH, _MIX_EPSILON = Gating("tanh", 1.0), 1e-6
_SLIDES = {"hybrid_sliding": True, "hybrid": False}


class _Stream(NamedTuple):
    """The norms of the embedding and of each finished block; and the present block's sum so far."""

    finished: tuple[Value, ...]
    running: Value


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, _with_loop_settings(config), root)
    config, model = decoder.config, root / "model"
    layers = [_Layer(decoder, index) for index in range(decoder.layers)]
    passes, start, end = config.integer("loop_num_passes", 1), 0, 0
    if "loop_num_passes" in config:
        start, end = config.integer("loop_layer_index_start"), config.integer("loop_layer_index_end")
        if (
            not start < end <= decoder.layers
            or not layers[start].starts_block
            or end % config.integer("n_layers_per_attn_res_block")
        ):
            raise ModelError("the config's loop_layer_index_start and loop_layer_index_end must bound whole blocks")

    stream = _Stream((), decoder.norm(decoder.embed(), model / "embed_norm"))
    for layer in layers[:start]:
        ops.end_layer((stream := layer(stream)).running)
    if start:  # a device map cannot cut the loop, whose weights are held once
        ops.end_layer((stream := _loop(decoder, layers[start:end], stream, passes)).running)
    for layer in layers[end:]:
        ops.end_layer((stream := layer(stream)).running)
    x = _mix(
        decoder,
        [ops.wanted(each) for each in _states(decoder, stream)],
        model.floats("attn_res.output_query", decoder.width),
    )
    return decoder.head(decoder.norm(x, model / "norm"), config.integer("unpadded_vocab_size"))


def _with_loop_settings(config: Settings) -> Settings:
    """Published configs have them in a section, under other names."""
    names = {
        "core_start": "loop_layer_index_start",
        "core_end": "loop_layer_index_end",
        "num_passes": "loop_num_passes",
        "gate_rank": "loop_gate_rank",
    }
    section = config.section("loop_config")
    # is_varloop says that training varied the passes, and so that num_passes may be edited.
    if others := section.values.keys() - {*names, "is_varloop"}:
        raise ModelError(f"the config's loop_config sets {min(others)}, which is not supported")
    return Settings(
        {**config.values, **{ours: section.values[theirs] for theirs, ours in names.items() if theirs in section}}
    )


def _loop(decoder: Decoder, layers: Sequence["_Layer"], first: _Stream, passes: int) -> _Stream:
    """Each pass starts afresh. A later one's q, k, v and MLP each take a message, mixed from the last pass's sums."""
    queries, kv_queries = (
        decoder.root.floats(f"model.middle_cycle_cross_pass_{name}", 2 * len(layers), decoder.width).reshape(
            len(layers), 2, -1
        )
        for name in ("queries", "kv_queries")
    )
    gates, stream = (
        [
            [_message_gate(decoder, layer.module / "controllers" / name) for name in ("attn", "k", "v", "mlp")]
            for layer in layers
        ],
        first,
    )
    for number in range(passes):
        sums, stream = _states(decoder, stream)[len(first.finished) + 1 :] if number else None, first
        for layer, own_gates, (q, mlp), (k, v) in zip(layers, gates, queries, kv_queries, strict=True):
            pairs = zip(own_gates, (q, k, v, mlp), strict=True)
            stream = layer(
                stream, [partial(gate, _mix(decoder, sums, query)) for gate, query in pairs] if sums else None
            )
    return stream


def _states(decoder: Decoder, stream: _Stream) -> tuple[Value, ...]:
    return *stream.finished, decoder.ops.rms_norm(stream.running, np.ones(decoder.width, np.float32), _MIX_EPSILON)


def _mix(decoder: Decoder, states: Sequence[Value], query: Floats) -> Value:
    return decoder.ops.softmax_mix(states, query * decoder.width**-0.5)


def _message_gate(decoder: Decoder, module: Module) -> Callable[[Value, Value], Value]:
    """(1 - tanh(F z)) ⊙ x + tanh(M z) ⊙ message, where z = D [norm(x); norm(message)]"""
    ops, width, rank = decoder.ops, decoder.width, decoder.config.integer("loop_gate_rank")
    down, *ups = (
        Projection((module / name).name, module.weight(name, *shape), sensitive=True)
        for name, shape in (
            ("down_weight", (rank, 2 * width)),
            ("forget_weight", (width, rank)),
            ("gain_weight", (width, rank)),
        )
    )

    def gate(message: Value, x: Value) -> Value:
        forget, gain = ops.linears(ops.linear(decoder.bare_norm(ops.arrange(x, message), width), down), *ups)
        return ops.add(ops.add(x, ops.gate(forget, x, _TANH), -1.0), ops.gate(gain, message, _TANH))

    return gate


class _Layer:
    """It takes its matrices once, however often it runs."""

    def __init__(self, decoder: Decoder, index: int) -> None:
        config, width = decoder.config, decoder.width
        self.module, self.starts_block = (
            decoder.root / "model.layers" / index,
            index % config.integer("n_layers_per_attn_res_block") == 0,
        )
        local = index in config.integers("local_layer_ids") if "local_layer_ids" in config else (index + 1) % 6
        self._index, self._slides = index, decoder.layer_type(index, _SLIDES, "hybrid_sliding" if local else "hybrid")
        if self._slides:
            decoder = decoder.with_heads(
                *(config.integer(f"swa_{name}") for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
            )
        self._decoder, attention = decoder, self.module / "attn"
        self._q = [
            decoder.heads_of(attention / "wq_du", decoder.heads),
            decoder.heads_of(attention / "gate_attn", decoder.heads),
            (attention / "wr_du").projection(decoder.heads * config.integer("d_rel"), width),
            (attention / "attn_sink_proj").projection(decoder.heads, width, sensitive=True),
        ]
        self._k, self._v = (self._key_or_value_matrices(attention, name) for name in "kv")
        self._output = (attention / "wo_ud").projection(width, decoder.heads * decoder.head_size)
        self._experts = _experts(
            self.module / "mlp.experts",
            config.integer("n_routed_experts"),
            width,
            config.integer("moe_intermediate_size"),
        )

    def __call__(self, stream: _Stream, messages: Sequence[Callable[[Value], Value]] | None = None) -> _Stream:
        decoder, ops, queries = self._decoder, self._decoder.ops, self._decoder.root / "model.attn_res"
        states, shape = _states(decoder, stream), (decoder.width,) if self._slides else (3, decoder.width)
        inputs = [stream.running]
        if self._index:
            own = queries.floats(f"attn_queries.{self._index - 1}", *shape).reshape(-1, decoder.width)
            inputs = [_mix(decoder, states, query) for query in own]
        inputs *= 3 // len(inputs)
        if messages:
            inputs = [take(x) for take, x in zip(messages, inputs, strict=False)]
        norms = ["attn_norm"] * 3 if self._slides else [f"{name}_input_norm" for name in "qkv"]
        normed = cache(lambda x, name: decoder.norm(x, self.module / name))
        mixed = self._convolved(self._attention(*map(normed, inputs, norms)), self.module / "attn_sconv")
        stream = (
            _Stream(states, mixed) if self.starts_block else _Stream(stream.finished, ops.add(stream.running, mixed))
        )

        x = _mix(decoder, _states(decoder, stream), queries.floats(f"mlp_queries.{self._index}", decoder.width))
        fed = self._mixture(decoder.norm(messages[3](x) if messages else x, self.module / "mlp_norm"))
        return _Stream(stream.finished, ops.add(stream.running, self._convolved(fed, self.module / "mlp_sconv")))

    def _attention(self, for_q: Value, for_k: Value, for_v: Value) -> Value:
        decoder, ops, config, module = self._decoder, self._decoder.ops, self._decoder.config, self.module / "attn"
        size, longest = decoder.head_size, config.number("qk_l2_clip_threshold")
        q, gates, relative, sinks = ops.linears(for_q, *self._q)
        q = self._clipped(q, module / "q_l2_clip", longest)
        relative = self._clipped(relative, module / "rel_l2_clip", config.number("rel_l2_clip_threshold"))
        k = ops.clip_length(self._key_or_value(for_k, self._k, module / "k_sconv"), size, longest)
        v = decoder.bare_norm(self._key_or_value(for_v, self._v, module / "v_sconv"), size)
        reach = Reach(config.integer("sliding_window_size") if self._slides else 0)
        table = module.floats(
            "rel_logits_proj.proj", config.integer("d_rel"), reach.window or config.integer("rel_extent")
        )
        mixed = ops.relative_attention((q, k, v, relative, sinks), size, reach, table)
        return ops.linear(ops.gate(gates, mixed, SIGMOID), self._output)

    def _clipped(self, x: Value, module: Module, longest: float) -> Value:
        """In full layers it then grows with the position, to keep attention sharp."""
        ops, config, heads = self._decoder.ops, self._decoder.config, self._decoder.heads
        x = ops.clip_length(
            ops.scale(x, module.floats("scale", heads, x.width // heads).ravel()), x.width // heads, longest
        )
        if self._slides:
            return x
        return ops.scale_by_position(
            x, config.number("log_scaling_alpha"), config.integer("log_scaling_n_floor"), 1, smooth=True
        )

    def _key_or_value_matrices(self, attention: Module, name: str) -> list[Projection]:
        decoder = self._decoder
        matrices = [decoder.heads_of(attention / f"w{name}_dv", decoder.kv_heads)]
        if not self._slides:
            part, taps = f"{name}_sconv.weight_proj", decoder.kv_heads * decoder.config.integer("conv_kernel_size")
            matrices.append(
                Projection((attention / part).name, attention.weight(part, taps, decoder.width), sensitive=True)
            )
        return matrices

    def _key_or_value(self, x: Value, matrices: Sequence[Projection], module: Module) -> Value:
        """In full layers each token adds taps of its own for each head, newest first."""
        ops, count = self._decoder.ops, self._decoder.config.integer("conv_kernel_size")
        x, *own = ops.linears(x, *matrices)
        if not own:
            return self._convolved(x, module)
        scale = (2 * count + 1) ** -0.5
        fixed = _with_residual(ops, x, module.floats("static_w", count, x.width)[::-1], scale)
        by_age = np.arange(own[0].width).reshape(-1, count).T.repeat(self._decoder.head_size, axis=1)
        terms = ops.gate(ops.arrange(own[0], order=by_age), ops.delayed(x, range(count)), PRODUCT)
        return ops.add(fixed, ops.sum_parts(terms, count), scale)

    def _convolved(self, x: Value, module: Module) -> Value:
        count = self._decoder.config.integer("conv_kernel_size")
        return _with_residual(
            self._decoder.ops, x, module.floats("weight", x.width, 1, count)[:, 0].T, (count + 1) ** -0.5
        )

    def _mixture(self, x: Value) -> Value:
        decoder, config, router = self._decoder, self._decoder.config, self.module / "mlp.gate"
        routes = balanced_route(decoder, x, router, router.floats("bias", len(self._experts)))
        gating = Gating("capped_swiglu", config.number("mlp_gate_softcap"), config.number("mlp_up_softcap"))
        return decoder.ops.experts(x, routes, self._experts, gating)


def _with_residual(ops: Ops, x: Value, taps: Floats, scale: float) -> Value:
    """(x + conv(x)) * scale"""
    taps = taps.copy()
    taps[-1] += 1
    return ops.causal_conv(x, taps * scale)


def _experts(module: Module, count: int, width: int, inner: int) -> Experts:
    if "w13_weight" not in module:
        return read_experts(module, count, width, inner)
    return alternating(
        module.stack("w13_weight", count, 2 * inner, width), module.stack("w2_weight", count, width, inner)
    )


def _family(width: int, layers: int, heads: int, more: dict[str, Any]) -> Family:
    return Family(
        _model,
        shape(201024, width, layers, heads, 8, 1048576)
        | {
            "unpadded_vocab_size": 200058,
            "head_dim": 128,
            "swa_num_attention_heads": heads,
            "swa_num_key_value_heads": 8,
            "swa_head_dim": 128,
            "sliding_window_size": 1024,
            "d_rel": 16,
            "rel_extent": 1024,
            "log_scaling_alpha": 0.1,
            "conv_kernel_size": 4,
            "moe_intermediate_size": width // 2,
            "num_experts_per_tok": 8,
            "routed_scaling_factor": 8.0,
            "qk_l2_clip_threshold": math.sqrt(512),
            "rel_l2_clip_threshold": 8.0,
            "n_layers_per_attn_res_block": 6,
            "mlp_gate_softcap": 4.0,
            "mlp_up_softcap": 25.0,
            "final_logit_softcapping": 30.0,
        }
        | more,
        ("layer_types", "local_layer_ids", "scoring_func", "loop_config"),
        aliases={
            "route_scale": "routed_scaling_factor",
            "sliding_window": "sliding_window_size",
            "sconv_kernel_size": "conv_kernel_size",
            "model_max_length": "max_position_embeddings",
            "intermediate_size": "moe_intermediate_size",
        },
        renames={r"^model\.embed\.": "model.embed_tokens.", r"^model\.unembed\.": "lm_head."},
        fixed=dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True)
        | dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), False)
        | {"n_shared_experts": 0},
    )


PLAIN = _family(4608, 48, 48, {"n_routed_experts": 384, "log_scaling_n_floor": 128000})
LOOP = _family(
    2304,
    24,
    24,
    {"n_routed_experts": 128, "log_scaling_n_floor": 8192}
    | {"loop_layer_index_start": 6, "loop_layer_index_end": 18, "loop_num_passes": 3, "loop_gate_rank": 64},
)
