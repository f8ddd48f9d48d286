"""ModernBERT: pre-norm blocks with a gated MLP. Most layers see a two-sided window, and have a rope of their own."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models.encoder_blocks import GATINGS, ROPE_KEYS, Encoder, unfused
from stoker.models.family import Family
from stoker.models.module import Module
from stoker.models.rope import rope_settings
from stoker.models.settings import Settings


def layer_rope(config: Settings, sliding: bool) -> Settings:
    theta = config.number("local_rope_theta" if sliding else "global_rope_theta")
    kind = "sliding_attention" if sliding else "full_attention"
    return rope_settings(Settings({**config.values, "rope_theta": theta}), kind)


def sliding_layers(config: Settings) -> list[bool]:
    count = config.integer("num_hidden_layers")
    if "layer_types" not in config:
        return [index % config.integer("global_attn_every_n_layers") > 0 for index in range(count)]
    kinds = {"full_attention": False, "sliding_attention": True}
    return [each.choice("layer_types", kinds) for each in config.items("layer_types", count)]


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    encoder = Encoder(ops, config, config.number("norm_eps"), norm_bias=config.flag("norm_bias", False))
    width, inner, gating = encoder.width, encoder.inner, config.choice("hidden_activation", GATINGS)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    root.weight(f"layers.{encoder.layers - 1}.mlp_norm.weight", width)  # before a list of that length is made
    radius, kinds = config.integer("local_attention", least=2) // 2, sliding_layers(config)
    angles = {sliding: encoder.angles(layer_rope(config, sliding)) for sliding in sorted(set(kinds))}
    x = encoder.norm(encoder.embed(root / "embeddings.tok_embeddings"), root / "embeddings.norm")
    for index, sliding in enumerate(kinds):
        layer = root / "layers" / index
        normed = encoder.norm(x, layer / "attn_norm") if index else x
        qkv = unfused(layer / "attn.Wqkv", 3, width, width, bias=attention_bias)
        mixed = encoder.attend(normed, qkv, angles[sliding], radius if sliding else 0)
        x = encoder.residual(x, mixed, (layer / "attn.Wo").projection(width, width, bias=attention_bias), index)
        gate, up = unfused(layer / "mlp.Wi", 2, inner, width, bias=mlp_bias)
        down = (layer / "mlp.Wo").projection(width, inner, bias=mlp_bias)
        x = ops.add(x, ops.gated_mlp(encoder.norm(x, layer / "mlp_norm"), gate, up, down, gating))
        ops.end_layer(x)
    return ops.finish_encoder(encoder.norm(x, root / "final_norm"), config.integer("max_position_embeddings"))


_HEADS = (
    "classifier_pooling classifier_bias classifier_activation decoder_bias sparse_prediction sparse_pred_ignore_index"
)
# Published configs have these, and transformers computes the same without them.
_INERT = "layer_norm_eps position_embedding_type deterministic_flash_attn reference_compile repad_logits_with_grad"
MODERN_BERT = Family(
    _model,
    {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
    },
    (*ROPE_KEYS, "layer_types", "norm_bias", "attention_bias", "mlp_bias", *_HEADS.split(), *_INERT.split()),
    causal=False,
)
