"""DFlash: a few of Qwen3's layers that guess a block in one pass, attending to outputs of the target's layers."""

from dataclasses import fields, replace

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import model_error
from stoker.errors import ModelError
from stoker.graph.cache import reaches_of
from stoker.graph.drafter import BlockProgram
from stoker.graph.ops import Ops
from stoker.graph.pipeline import entrance
from stoker.graph.program import Program, Reach, Value
from stoker.models import state_scale
from stoker.models.decoder import Decoder
from stoker.models.module import Module
from stoker.models.mtp import as_drafter
from stoker.models.settings import Settings
from stoker.models.wrappers import renamed

_RENAMES = {r"^encoder\.fc\.": "fc.", r"^encoder\.output_norm_enc\.": "hidden_norm.", r"^(layers|norm)\.": r"model.\1."}


def trace_dflash(drafter: Checkpoint, checkpoint: Checkpoint, target: Program) -> BlockProgram | None:
    """`checkpoint` is the target's, whose embedding and head it borrows."""
    weights = renamed(drafter.weights, _RENAMES)
    if "hidden_norm.weight" not in weights:
        return None
    table, head = target.projections()[0].weight, target.projections()[-1].weight
    root, given = (
        Module(weights | {"model.embed_tokens.weight": table, "lm_head.weight": head}),
        Settings(drafter.config),
    )
    try:
        nested = given.section("dflash_config").values if "dflash_config" in given else {}
        config = Settings({**given.values, **nested, "vocab_size": table.rows, "tie_word_embeddings": False})
        config = config.with_defaults(max_position_embeddings=target.context)
        program = _dflash(config, root, target, 1 / state_scale(checkpoint))
        root.refuse_unused()
    except ModelError as error:
        raise model_error(drafter.name, str(error)) from None
    return program


def _dflash(config: Settings, root: Module, target: Program, logit_scale: float) -> BlockProgram:
    taps, layers = tuple(config.integers("target_layer_ids")), len(target.layers())
    if not taps or not all(0 <= tap < layers for tap in taps):
        raise ModelError(f"the config's target_layer_ids must be among the model's {layers} layers")
    mask, block = config.integer("mask_token_id", least=0), config.integer("block_size", least=2)
    if mask >= config.integer("vocab_size"):
        raise ModelError("the config's mask_token_id is not among the model's tokens")
    guesser = as_drafter(_guesser(Decoder(Ops(), config, root), logit_scale), target)
    if Reach() not in reaches_of(target):
        raise ModelError("it needs a model that has a layer of full attention")
    own = {each.name: getattr(guesser, each.name) for each in fields(guesser)}
    reader = _reader(Decoder(Ops(), config, root), len(taps))
    program = BlockProgram(**own, reader=reader, taps=taps, block=block, mask=mask)
    return replace(program, table_scale=config.number("input_embedding_scale", 1.0))


def _guesser(decoder: Decoder, logit_scale: float) -> Program:
    ops, config = decoder.ops, decoder.config
    x, angles = ops.record(*entrance([Value(decoder.width)])), decoder.angles()

    def mix(x: Value, layer: Module, index: int) -> Value:
        module, reach = layer / "self_attn", decoder.reach(index, False)
        q, k, v = ops.linears(x, *decoder.qkv(module))
        # In the makers' own code a sliding layer is causal, and in Muse Glimmer's it is not.
        causal = config.flag("is_causal", bool(reach.window) and "dflash_config" in config)
        mixed = decoder.attend(*decoder.rope(*decoder.norm_heads(q, k, module), angles), v, reach=reach, causal=causal)
        return decoder.output(mixed, module)

    return decoder.finish(decoder.stack(x, mix, lambda x, layer, _: decoder.mlp(x, layer / "mlp")), logit_scale)


def _reader(decoder: Decoder, taps: int) -> Program:
    """Its attention is there to store keys and values, so it asks nothing that matters."""
    ops, root, size = decoder.ops, decoder.root, decoder.head_size
    x, angles = ops.record(*entrance([Value(taps * decoder.width)])), decoder.angles()
    x = decoder.norm(ops.linear(x, (root / "fc").projection(decoder.width, x.width)), root / "hidden_norm")
    for index in range(decoder.layers):
        module = root / "model.layers" / index / "self_attn"
        k, v = ops.linears(x, *decoder.qkv(module)[1:])
        k = ops.rope(decoder.norm(k, module / "k_norm", size), angles, size)
        unused = decoder.attend(ops.wanted(k), k, v, reach=decoder.reach(index, False))
    return ops.finish_encoder(unused, 0)
