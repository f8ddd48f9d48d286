"""Multi-token prediction (MTP) heads: one more layer of the family, fed a token and the hidden state before it."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.weight import Weight
from stoker.graph.drafter import DrafterProgram, only_keys_for_all, with_streams
from stoker.graph.ops import Ops
from stoker.graph.ops.products import Linear
from stoker.graph.ops.rowwise import Arrange, RmsNorm
from stoker.graph.pipeline import entrance
from stoker.graph.program import Cost, Program, StepLoad
from stoker.models import FAMILIES, qwen4, text_model
from stoker.models.module import Module
from stoker.models.settings import Settings
from stoker.models.wrappers import renamed

# The families that have one, and what their norms add to their weights.
NORM_OFFSETS = dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"), 1.0)
NORM_OFFSETS |= dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite", "nemotron_h"), 0.0)
# The head as a whole model, in each family's settings. Nemotron counts the two blocks as two layers.
_ONE_LAYER = {
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "mlp_layer_types": ["sparse"],
    "first_k_dense_replace": 0,
    "layers_block_type": ["full_attention", "moe"],
}
_RENAMES = {
    r"^layers\.0\.eh_proj\.": "fc.",
    r"^layers\.0\.enorm\.": "pre_fc_norm_embedding.",
    r"^layers\.0\.hnorm\.": "pre_fc_norm_hidden.",
    r"^(norm|layers\.0\.shared_head\.norm|layers\.1\.final_layernorm)\.": "model.norm.",
    r"^layers\.0\.mixer\.(?![qkvo]_proj)": "layers.1.mixer.",  # GGUF has Nemotron's two in one
    r"^layers\.0\.second_norm\.": "layers.1.norm.",
    r"^layers\.": "model.layers.",
}
_HEAD_SHARE = 0.03  # of the target's multiply-adds
_LEAST_VOCABULARY = 32768


def trace_mtp(checkpoint: Checkpoint, target: Program, side: Checkpoint | None = None) -> DrafterProgram | None:
    """The head in the checkpoint, or in its `side` file. Of several layers, the first makes every guess."""
    text = text_model(checkpoint)
    if (offset := NORM_OFFSETS.get(text.config["model_type"])) is None:
        return None
    if not (own := _own_weights((side or text).weights, len(target.layers()))):
        return None
    shared = {name: each for name, each in text.weights.items() if name.startswith(("model.embed_tokens.", "lm_head."))}
    config, root = Settings({**text.config, **_ONE_LAYER}), Module(own | shared)
    if text.config["model_type"] == "qwen4_exp_text":
        head = with_streams(only_keys_for_all(qwen4.mtp_head(Ops(), config, root)))
        return replace(as_drafter(head, target), streams=config.integer("hc_count"))
    layer = config.choice("model_type", FAMILIES).build(Ops(), config, root)
    (stream,), epsilon = layer.body[0].outputs, config.number("rms_norm_eps", 1e-6)
    given = stream.like(), stream.like()
    norms = [
        RmsNorm.of(value, root.floats(f"pre_fc_norm_{name}.weight", stream.width) + offset, epsilon)
        for name, value in zip(("embedding", "hidden"), given, strict=True)
    ]
    joined = Arrange.of(*(each.outputs[0] for each in norms))
    mixed = Linear(joined.outputs, (stream,), ((root / "fc").projection(stream.width, 2 * stream.width),))
    body = (*entrance(given), *norms, joined, mixed, *layer.body[1:])
    return as_drafter(only_keys_for_all(replace(layer, body=body)), target)


def as_drafter(program: Program, target: Program) -> DrafterProgram:
    """Its head keeps the lowest ids, which a tokenizer gives to the commonest tokens, since each guess pays for it."""
    product = next(op for op in program.head if isinstance(op, Linear))
    step, weight = Cost.total(op.cost(StepLoad(1)) for op in target.ops), product.projections[0].weight
    affordable = int(_HEAD_SHARE * (step.integer_macs + step.float_macs) / weight.columns) // 1024 * 1024
    rows = min(weight.rows, max(_LEAST_VOCABULARY, affordable))
    cut = Linear.of(product.inputs[0], product.projections[0].take(np.arange(rows)))
    head = (*program.head[: program.head.index(product)], cut)
    table = target.projections()[0].weight
    return DrafterProgram(program.body, head, program.hidden, cut.outputs[0], target.context, table=table)


def _own_weights(weights: Mapping[str, Weight], layers: int) -> dict[str, Weight]:
    """GLM and DeepSeek keep it as the layer after the last."""
    prefix = re.compile(rf"(model\.)?mtp\.|(?P<last>model\.layers\.{layers}\.)")
    found = ((prefix.match(name), name, weight) for name, weight in weights.items())
    own = {"layers.0." * bool(at["last"]) + name[at.end() :]: weight for at, name, weight in found if at}
    return renamed(own, _RENAMES)
