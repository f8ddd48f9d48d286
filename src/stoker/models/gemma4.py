"""Gemma 4: Gemma 3's layers, with wider heads in the full ones.

By size it adds an input for each layer from a second table, late layers that share earlier ones' keys and values,
or experts beside the MLP.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from stoker.errors import ModelError
from stoker.graph.ops import Ops
from stoker.graph.program import Program, Reach, Value
from stoker.models.decoder import Decoder
from stoker.models.experts import (
    read_experts,
    route,
)
from stoker.models.family import Family, shape
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    config.require(use_bidirectional_attention="vision")
    decoder = Decoder(ops, config, root, activation="hidden_activation")
    return layers(decoder, decoder.embed(decoder.width**0.5), {})


def layers(decoder: Decoder, x: Value, shared: dict[Reach, tuple[Value, Value]]) -> Program:
    """`shared` has the keys and values that are there before the first layer."""
    ops, config, root = decoder.ops, decoder.config, decoder.root
    layer_inputs, attention = _layer_inputs(decoder, x), _Attention(decoder, shared)
    for index in range(decoder.layers):
        layer = root / "model.layers" / index
        if index == attention.first_sharing:  # from here on, no token leaves anything for a later one
            x = ops.wanted(x)
        mixed = attention(decoder.norm(x, layer / "input_layernorm"), layer / "self_attn", index)
        x = decoder.narrow(ops.add(x, decoder.norm(mixed, layer / "post_attention_layernorm")), index)
        doubled = index >= attention.first_sharing and config.flag("use_double_wide_mlp", False)
        fed = _feed_forward(decoder, x, layer, config.integer("intermediate_size") * (2 if doubled else 1))
        x = ops.add(x, decoder.norm(fed, layer / "post_feedforward_layernorm"))
        if layer_inputs:
            layer_inputs = ops.wanted(layer_inputs) if x.wanted and not layer_inputs.wanted else layer_inputs
            x = ops.add(x, _from_layer_input(decoder, x, layer_inputs, layer, index))
        x = ops.scale(x, layer.floats("layer_scalar", 1))
        ops.end_layer(x)
    return decoder.finish(x)


def _layer_inputs(decoder: Decoder, x: Value) -> Value | None:
    """Every layer's, side by side: (norm(W x / √width) + √size table[token]) / √2."""
    ops, config, model = decoder.ops, decoder.config, decoder.root / "model"
    if not (size := config.integer("hidden_size_per_layer_input", 0, least=0)):
        return None
    table = model.weight(
        "embed_tokens_per_layer.weight", config.integer("vocab_size_per_layer_input"), decoder.layers * size
    )
    learnt = ops.lookup(ops.token_ids(config.integer("pad_token_id", 0, least=0)), [table])
    projected = ops.linear(x, (model / "per_layer_model_projection").projection(learnt.width, decoder.width))
    normed = decoder.norm(
        projected, model / "per_layer_projection_norm", size, 0.5**0.5, decoder.epsilon * decoder.width
    )
    return ops.add(normed, learnt, (size / 2) ** 0.5)


def _from_layer_input(decoder: Decoder, x: Value, inputs: Value, layer: Module, index: int) -> Value:
    ops, size = decoder.ops, inputs.width // decoder.layers
    own = ops.arrange(inputs, order=np.arange(index * size, (index + 1) * size))
    gated = ops.gate(
        ops.linear(x, (layer / "per_layer_input_gate").projection(size, decoder.width)), own, decoder.gating
    )
    change = ops.linear(gated, (layer / "per_layer_projection").projection(decoder.width, size))
    return decoder.norm(change, layer / "post_per_layer_input_norm")


class _Attention:
    """A layer from `first_sharing` on reads the keys and values of the last earlier one of its type."""

    def __init__(self, decoder: Decoder, shared: dict[Reach, tuple[Value, Value]]) -> None:
        self.first_sharing = decoder.layers - decoder.config.integer("num_kv_shared_layers", 0, least=0)
        self._decoder = decoder
        self._keys_and_values = shared
        self._angles = cache(self._make_angles)

    def __call__(self, x: Value, module: Module, index: int) -> Value:
        last = index == self._decoder.layers - 1
        reach = Reach() if last else self._decoder.reach(index, bool((index + 1) % 6))
        decoder = self._shaped(index, reach)
        ops, size = decoder.ops, decoder.head_size
        angles = self._angles(reach, size, x.wanted)
        if not 0 <= index < self.first_sharing:
            if reach not in self._keys_and_values:
                raise ModelError(f"with the config's num_kv_shared_layers, layer {index} has no layer to share with")
            for name in ("k_proj", "v_proj", "k_norm"):
                (module / name).ignore()
            q = ops.linear(x, decoder.heads_of(module / "q_proj", decoder.heads))
        else:
            keys_are_values = not reach.window and decoder.config.flag("attention_k_eq_v", False)
            names = ("k_proj",) if keys_are_values else ("k_proj", "v_proj")
            stored = (decoder.heads_of(module / name, decoder.kv_heads) for name in names)
            q, *kv = ops.linears(x, decoder.heads_of(module / "q_proj", decoder.heads), *stored)
            k = ops.rope(decoder.norm(kv[0], module / "k_norm", size), angles, size)
            self._keys_and_values[reach] = k, decoder.bare_norm(kv[-1], size)
        q = ops.rope(decoder.norm(q, module / "q_norm", size), angles, size)
        # An image's tokens see one another in sliding layers only, but in the 12B in all.
        causal = not reach.window and decoder.config.values["model_type"] != "gemma4_unified_text"
        mixed = decoder.attend(q, *self._keys_and_values[reach], scale=1.0, reach=reach, causal=causal)
        return decoder.output(mixed, module)

    def _make_angles(self, reach: Reach, head_size: int, wanted: bool) -> Value:
        if wanted:
            return self._decoder.ops.wanted(self._angles(reach, head_size, False))
        rope = rope_settings(self._decoder.config, "sliding_attention" if reach.window else "full_attention")
        return self._decoder.with_heads(1, 1, head_size).angles(rope)

    def _shaped(self, index: int, reach: Reach) -> Decoder:
        """Older configs describe the full layers' heads, and newer ones each layer's."""
        decoder, config = self._decoder, self._decoder.config
        own = Settings({})
        if "per_layer_config" in config:
            listed = config.section("per_layer_config")
            own = next((listed.section(key) for key in listed.values if key.isdecimal() and int(key) == index), own)
            if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
                raise ModelError(f"the config's per_layer_config sets {min(others)}, which is not supported")
        elif not reach.window:
            fewer = config.values.get("num_global_key_value_heads") if config.flag("attention_k_eq_v", False) else None
            own = Settings({"head_dim": config.integer("global_head_dim", 512), "num_key_value_heads": fewer})
        kv_heads, size = (
            own.integer("num_key_value_heads", decoder.kv_heads),
            own.integer("head_dim", decoder.head_size),
        )
        return decoder.with_heads(decoder.heads, kv_heads, size)


def _feed_forward(decoder: Decoder, x: Value, layer: Module, inner: int) -> Value:
    ops, config, width = decoder.ops, decoder.config, decoder.width
    dense = decoder.mlp(decoder.norm(x, layer / "pre_feedforward_layernorm"), layer / "mlp", inner)
    if not config.flag("enable_moe_block", False):
        return dense
    count, router = config.integer("num_local_experts"), layer / "router"
    seen = ops.rms_norm(x, router.floats("scale", width) * width**-0.5, decoder.epsilon)
    routes = route(
        decoder, seen, router / "proj", count, "softmax_of_chosen", scales=router.floats("per_expert_scale", count)
    )
    experts = read_experts(layer / "experts", count, width, config.integer("moe_intermediate_size"))
    routed = ops.experts(decoder.norm(x, layer / "pre_feedforward_layernorm_2"), routes, experts, decoder.gating)
    return ops.add(
        decoder.norm(dense, layer / "post_feedforward_layernorm_1"),
        decoder.norm(routed, layer / "post_feedforward_layernorm_2"),
    )


_DEFAULTS = shape(262144, 2304, 30, 8, 4, 131072) | {
    "intermediate_size": 9216,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_KEYS = """
    layer_types per_layer_config global_head_dim num_global_key_value_heads attention_k_eq_v num_kv_shared_layers
    use_double_wide_mlp final_logit_softcapping use_bidirectional_attention enable_moe_block num_experts
    moe_intermediate_size hidden_size_per_layer_input vocab_size_per_layer_input
"""
GEMMA4 = Family(
    _model,
    _DEFAULTS | {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256},
    tuple(_KEYS.split()),
    aliases={"top_k_experts": "num_experts_per_tok", "expert_intermediate_size": "moe_intermediate_size"},
)
UNIFIED = replace(
    GEMMA4,
    defaults=_DEFAULTS
    | {"max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"},
)
