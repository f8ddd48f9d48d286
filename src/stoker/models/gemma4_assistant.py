"""Gemma 4's assistants: a few narrow layers of the family, which attend to their target's last keys and values."""

from dataclasses import replace

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.errors import ModelError
from stoker.graph.drafter import DrafterProgram, with_more_state
from stoker.graph.ops import Ops
from stoker.graph.ops.attention import Attention, Recall
from stoker.graph.ops.products import Linear
from stoker.graph.pipeline import entrance
from stoker.graph.program import Op, Program, Reach, Value
from stoker.models import gemma4, text_model
from stoker.models.decoder import Decoder
from stoker.models.module import Module
from stoker.models.mtp import as_drafter
from stoker.models.settings import Settings


def trace_assistant(assistant: Checkpoint, checkpoint: Checkpoint, target: Program) -> DrafterProgram | None:
    """`checkpoint` is the target's. The shortcut of `use_ordered_embeddings` is not taken."""
    if "pre_projection.weight" not in assistant.weights:
        return None
    if not text_model(checkpoint).config["model_type"].startswith("gemma4"):
        raise model_error(assistant.name, "is an assistant for Gemma 4")
    try:
        return _assistant(assistant, target)
    except ModelError as error:
        raise model_error(assistant.name, str(error)) from None


def _assistant(assistant: Checkpoint, target: Program) -> DrafterProgram:
    outer = Settings(assistant.config)
    given = outer.section("text_config").values if "text_config" in outer else outer.values
    text = text_model(replace(assistant, config={**given, "model_type": "gemma4_unified_text", "architectures": None}))
    config = Settings({**text.config, "num_kv_shared_layers": text.config["num_hidden_layers"]})
    ops, root, width = Ops(), Module(text.weights), target.hidden.width
    decoder = Decoder(ops, config, root, activation="hidden_activation")
    keepers = {op.reach: op for op in target.body if isinstance(op, Attention)}
    ops.record(*entrance([joined := Value(2 * width)]))
    for keeper in keepers.values():
        ops.record(Recall((), keeper.inputs[1:], keeper))
    x = ops.linear(joined, (root / "pre_projection").projection(decoder.width, 2 * width))
    program = gemma4.layers(decoder, x, {reach: (op.inputs[1], op.inputs[2]) for reach, op in keepers.items()})

    def from_the_token_before(op: Op) -> list[Op]:
        """The newest token is not in the cache yet, and counts toward a window all the same."""
        if not isinstance(op, Attention):
            return [op]
        if op.head_size != keepers[op.reach].head_size or op.heads.total % op.heads.groups:
            raise ModelError("its heads are not of the shape of the model's")
        return [replace(op, reach=Reach(max(1, op.reach.window - 1))) if op.reach.window else op]

    onward = Linear.of(program.hidden, (root / "post_projection").projection(width, decoder.width))
    whole = with_more_state(program, [onward], *onward.outputs)
    return replace(as_drafter(whole.rewrite(from_the_token_before), target), table_scale=width**0.5)
