"""Llama 1 to 3, and the many models with its layout, such as SmolLM."""

from stoker.graph.ops import Ops
from stoker.graph.program import Program
from stoker.models.decoder import Decoder
from stoker.models.family import Family
from stoker.models.module import Module
from stoker.models.settings import Settings


def _model(ops: Ops, config: Settings, root: Module) -> Program:
    decoder = Decoder(ops, config, root)
    x, angles = decoder.embed(), decoder.angles()
    x = decoder.stack(
        x,
        lambda x, layer, _: decoder.attention(x, layer / "self_attn", angles),
        lambda x, layer, _: decoder.mlp(x, layer / "mlp"),
    )
    return decoder.finish(x)


LLAMA = Family(_model)
