"""nomic-embed: BERT with rope for positions, a gated MLP, and no biases in its projections."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models.encoder_blocks import GATINGS, ROPE_KEYS, Encoder, unfused
from stoker.models.family import Family
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings

# Nomic's own code has these variants.
_REFUSED = """
    moe_every_n_layers prenorm parallel_block use_rms_norm causal rotary_emb_interleaved rotary_emb_scale_base
    qkv_proj_bias mlp_fc1_bias mlp_fc2_bias scale_attn_by_inverse_layer_idx
"""
_INERT = """
    auto_map attn_pdrop embd_pdrop resid_pdrop dense_seq_output fused_bias_fc pad_vocab_size_multiple use_flash_attn
    use_xentropy parallel_block_tied_norm reorder_and_upcast_attn scale_attn_weights summary_activation
    summary_proj_to_labels summary_type summary_use_proj
"""
_LENGTHS = ("max_position_embeddings", "max_trained_positions", "n_positions")


def trained_rope(config: Settings) -> Settings:
    """Dynamic scaling starts only past the length that the model was trained for, which is its context here."""
    rope = rope_settings(config)
    return Settings({**rope.values, "rope_type": None}) if rope.values["rope_type"] == "dynamic" else rope


def context_length(config: Settings) -> int:
    return min(config.integer(name) for name in _LENGTHS if name in config or name == _LENGTHS[0])


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    config.refuse(*_REFUSED.split())
    config.choice("activation_function", {"swiglu": None}, "swiglu")
    encoder = Encoder(ops, config, config.number("layer_norm_eps"))
    width, inner, gating = encoder.width, encoder.inner, config.choice("hidden_act", GATINGS)
    angles = encoder.angles(trained_rope(config))
    x = encoder.embed(root / "embeddings.word_embeddings")
    x = encoder.norm(encoder.add_token_types(x, root / "embeddings.token_type_embeddings"), root / "emb_ln")
    for index in range(encoder.layers):
        layer = root / "encoder.layers" / index
        mixed = encoder.attend(x, unfused(layer / "attn.Wqkv", 3, width, width), angles)
        x = encoder.residual(x, mixed, (layer / "attn.out_proj").projection(width, width), index)
        x = encoder.norm(x, layer / "norm1")
        gate, up = ((layer / "mlp" / name).projection(inner, width) for name in ("fc12", "fc11"))
        fed = ops.gated_mlp(x, gate, up, (layer / "mlp.fc2").projection(width, inner), gating)
        x = encoder.norm(ops.add(x, fed), layer / "norm2")
        ops.end_layer(x)
    return ops.finish_encoder(x, context_length(config))


NOMIC_BERT = Family(
    _model,
    {
        "vocab_size": 30528,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "layer_norm_eps": 1e-12,
        "rope_theta": 1000.0,
    },
    (
        *(*ROPE_KEYS, *_LENGTHS, *_REFUSED.split(), *_INERT.split()),
        *("head_dim", "type_vocab_size", "activation_function", "rotary_scaling_factor"),
    ),
    causal=False,
    aliases={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
        "rotary_emb_fraction": "partial_rotary_factor",
    },
)
