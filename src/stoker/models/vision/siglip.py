"""SigLIP's image encoder: a plain transformer over the patches of a square, with a learnt embedding for each place."""

from stoker.checkpoint.weight import Floats
from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models.module import Module
from stoker.models.settings import Settings
from stoker.models.vision.tower import ACTIVATIONS, embed_patches, head_size_of, linear, norm


def siglip(config: Settings, epsilon: float, tower: Module) -> tuple[Program, Floats]:
    """Its body, and the embeddings of its places."""
    ops, width = Ops(), config.integer("hidden_size")
    patch, head_size = config.integer("patch_size"), head_size_of(width, config.integer("num_attention_heads"))
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh")
    patches = tower / "embeddings.patch_embedding"
    x = embed_patches(ops, patches, patches.floats("weight", width, 3, patch, patch))
    for index in range(config.integer("num_hidden_layers")):
        layer = tower / "encoder.layers" / index
        qkv = ((layer / f"self_attn.{name}_proj").projection(width, width, bias=True) for name in "qkv")
        q, k, v = ops.linears(norm(ops, x, layer / "layer_norm1", epsilon), *qkv)
        mixed = ops.encoder_attention(q, k, v, head_size, head_size**-0.5)
        x = ops.add(x, linear(ops, mixed, layer / "self_attn.out_proj", width))
        normed = norm(ops, x, layer / "layer_norm2", epsilon)
        inner = linear(ops, normed, layer / "mlp.fc1", config.integer("intermediate_size"))
        x = ops.add(x, linear(ops, ops.activate(inner, activation), layer / "mlp.fc2", width))
    body = ops.finish_encoder(norm(ops, x, tower / "post_layernorm", epsilon), 0)
    side = config.integer("image_size") // patch
    return body, tower.floats("embeddings.position_embedding.weight", side**2, width)
