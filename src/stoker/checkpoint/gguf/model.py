"""A GGUF file, or the parts of a split one, as a checkpoint."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from stoker import _native
from stoker.checkpoint.checkpoint import Checkpoint, nearest_known, sampling_defaults
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.formats import COMPACT_FORMATS
from stoker.checkpoint.gguf.architectures import ARCHITECTURES, mtp_tensors
from stoker.checkpoint.gguf.config import DRAFT_LAYERS, translate_config
from stoker.checkpoint.gguf.decisions import decision_kind, take_decisions
from stoker.checkpoint.gguf.drafters import DRAFTER_ARCHITECTURES, drafter_config
from stoker.checkpoint.gguf.encoders import ENCODER_ARCHITECTURES, RANK, as_encoder, stored_encoder
from stoker.checkpoint.gguf.header import Header, Metadata, read_header
from stoker.checkpoint.gguf.keys import check_keys
from stoker.checkpoint.gguf.ollama import standardised
from stoker.checkpoint.gguf.schema import LAYER, Architecture
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.checkpoint.gguf.transforms import Config
from stoker.checkpoint.hollow import hollow
from stoker.checkpoint.selection import find_drafter, find_projector, gguf_parts
from stoker.checkpoint.sentence import Embedding, Pooling
from stoker.checkpoint.tensors import add_shard, checked_weights
from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError

_SERVER_BYTES = 128 << 20  # all but the weights, measured with a vocabulary of 128,000
DECISIONS_KEY, QUESTION_HEADS_KEY, TRAINED_ON_KEY = "stoker.decisions", "stoker.question_heads", "stoker.trained_on"
EMBEDDING_KEY = "stoker.embedding"  # what llama.cpp has no keys for, as JSON
POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def translate_weights(
    file: File, architecture: Architecture, config: Config, stored: Mapping[str, Weight]
) -> dict[str, Weight]:
    """A tensor that the table lacks keeps its name, for the model to refuse."""
    table, drafting = (
        {theirs: (ours, tensor) for tensor in tensors for ours, theirs in tensor.names()}
        for tensors in (architecture.tensors, mtp_tensors(architecture))
    )
    weights = {}
    stored = _with_scales(file, stored, table)
    for name, weight in (_unfused(file, config, stored) if "blk.{}.attn_q.weight" in table else stored).items():
        layer = LAYER.search(name)
        if layer and 0 <= (place := int(layer[0]) - config["num_hidden_layers"]) < config.get(DRAFT_LAYERS, 0):
            if not place and (known := drafting.get(LAYER.sub("{}", name))):
                with suppress(ValueError):  # the model is whole without it
                    name = known[0].format(0).replace("model.", "mtp.", 1)
                    weights[name] = replace(known[1].from_gguf(weight, config), name=name)
            continue
        if known := table.get(LAYER.sub("{}", name)):
            pattern, tensor = known
            try:
                weight = tensor.from_gguf(weight, config)
            except ValueError as error:
                raise file.error(f"tensor {name} {error}") from None
            name = pattern.format(layer[0] if layer else "")
        if name in weights:
            raise file.error(f"two tensors stand for {name}")
        weights[name] = replace(weight, name=name)
    return weights


def _unfused(file: File, config: Config, stored: Mapping[str, Weight]) -> dict[str, Weight]:
    """An attention layer's `attn_qkv` holds its queries, keys and values in turn. DeltaNet's stays whole."""
    weights, size = dict(stored), config["num_key_value_heads"] * config["head_dim"]
    for name, fused in stored.items():
        block, found, role = name.partition(".attn_qkv.")
        if not found or f"{block}.attn_output.weight" not in stored:
            continue
        if len(fused.shape) > 2 or (queries := fused.shape[0] - 2 * size) <= 0:
            raise file.error(f"tensor {name} has shape {list(fused.shape)}, unfit for keys and values of {size} each")
        del weights[name]
        for letter, first, count in (("q", 0, queries), ("k", queries, size), ("v", queries + size, size)):
            if (part := f"{block}.attn_{letter}.{role}") in stored:
                raise file.error(f"two tensors stand for {part}")
            if len(fused.shape) == 1:
                weights[part] = Weight.from_floats(part, fused.floats()[first : first + count])
            else:
                weights[part] = fused.slice_rows(first, count)
    return weights


def _compacted(stored: dict[str, Weight]) -> dict[str, Weight]:
    """The IQ3 types are packed compactly if the server would otherwise outgrow the file by more than a fifth."""
    matrices = [weight for weight in stored.values() if weight.format.quantized]
    packed = (_native.Matrix(each.format.name, each.rows, each.columns, False, False).nbytes for each in matrices)
    growth = sum(packed) - sum(each.nbytes for each in matrices)
    if 5 * (growth + _SERVER_BYTES) <= sum(each.nbytes for each in stored.values()):
        return stored
    return {
        name: replace(weight, format=COMPACT_FORMATS.get(weight.format.name, weight.format))
        for name, weight in stored.items()
    }


def _with_scales(file: File, stored: Mapping[str, Weight], own: Container[str]) -> dict[str, Weight]:
    """`X.scale` multiplies `X.weight`, or each expert in it, unless the architecture has its `own` use for it.

    `X.input_scale` is for 4-bit activations.
    """
    weights = dict(stored)
    for name, scale in stored.items():
        module, _, role = name.rpartition(".")
        weight = stored.get(f"{module}.weight")
        if weight is None or role not in ("scale", "input_scale") or LAYER.sub("{}", name) in own:
            continue
        del weights[name]
        if role == "scale":
            count = weight.shape[0] if len(weight.shape) == 3 else 1
            if scale.shape != (count,):
                raise file.error(f"tensor {name} has shape {list(scale.shape)}, not [{count}]")
            weights[weight.name] = replace(weight, row_scales=np.repeat(scale.floats(), weight.rows // count))
    return weights


def open_gguf(
    path: Path, name: str, headers_only: bool = False, template: str | None = None, projector: Path | None = None
) -> Checkpoint:
    """`template` is for a file that has none. Unless a `projector` is given, it has its own or the one beside it."""
    headers = _read_parts(path)
    metadata = headers[0].metadata
    if template and not metadata.values.get("tokenizer.chat_template"):
        metadata.values["tokenizer.chat_template"] = template
    file = metadata.file
    prefix = metadata.require("general.architecture", str)
    kind = decision_kind(metadata, prefix)
    if prefix not in (supported := ARCHITECTURES | ENCODER_ARCHITECTURES) and prefix not in DRAFTER_ARCHITECTURES:
        raise file.error(f"has unsupported architecture {prefix}; {nearest_known(prefix, supported)}")
    stored: dict[str, Weight] = {}
    for header in headers:
        add_shard(stored, checked_weights(header.metadata.file, header.tensors), header.metadata.file)
    if len(stored) != (promised := metadata.get_or("split.tensors.count", len(stored))):
        raise file.error(f"promises {promised} tensors, but its parts hold {len(stored)}")
    stored = hollow(stored) if headers_only else stored
    declared = take_decisions(metadata, prefix, kind, stored) if kind else None
    stored = _compacted(stored)
    if prefix in DRAFTER_ARCHITECTURES:
        architecture, config = drafter_config(metadata, prefix, stored)
        weights = translate_weights(file, architecture, config, stored)
        return Checkpoint(name, file.path, config, weights, {}, partial(load_gguf_tokenizer, metadata))
    encodes = prefix in ENCODER_ARCHITECTURES
    architecture = stored_encoder(metadata, prefix, stored) if encodes else ARCHITECTURES[prefix]
    if architecture.with_experts and metadata.get(f"{prefix}.expert_count", int):
        architecture = architecture.with_experts
    ignored_keys = check_keys(metadata, prefix, architecture)
    config = translate_config(metadata, prefix, architecture, stored)
    sampling = {setting: metadata.values.get(key) for setting, key in SAMPLING_KEYS.items()}
    checkpoint = Checkpoint(
        name=name,
        path=file.path,
        config=config,
        weights=translate_weights(file, architecture, config, stored),
        generation=sampling_defaults(sampling, file.path),
        load_tokenizer=partial(load_gguf_tokenizer, metadata),
        decisions=metadata.get(DECISIONS_KEY, str),
        question_heads=metadata.get(QUESTION_HEADS_KEY, str),
        trained_on=metadata.get(TRAINED_ON_KEY, str),
        declared_decisions=declared,
        embedding=_embedding(metadata, f"{prefix}.pooling_type", encodes),
        ignored_keys=ignored_keys,
        projector=projector or (file.path if headers[0].has_tower else find_projector(file.path)),
        drafter=_side_drafter(file.path, headers_only),
    )
    return as_encoder(checkpoint, metadata, prefix, stored) if encodes else checkpoint


def _side_drafter(model: Path, headers_only: bool) -> Checkpoint | str | None:
    try:
        return open_gguf(side, side.name, headers_only) if (side := find_drafter(model)) else None
    except ModelError as error:
        return str(error)


def _embedding(metadata: Metadata, key: str, may_rank: bool) -> Embedding | None:
    if (number := metadata.get_or(key, 0)) in (0, -1) or (may_rank and number == RANK):  # 0 is none, -1 unspecified
        return None
    if number not in POOLING_TYPES:
        raise metadata.file.error(f"sets {key} to {number}; supported: 1 (mean), 2 (first token), 3 (last token)")
    embedding = metadata.json(EMBEDDING_KEY, Embedding) or Embedding(POOLING_TYPES[number])
    if embedding.wording.default_prompt not in (None, *embedding.wording.prompts):
        raise metadata.file.error(f"the default prompt of {EMBEDDING_KEY} is not among its prompts")
    return replace(embedding, pooling=POOLING_TYPES[number])


def _read_parts(path: Path) -> list[Header]:
    parts = [path.with_name(part) for part in gguf_parts(path.name)]
    headers = []
    for index, part in enumerate(parts):
        if not part.exists():
            raise model_error(part, f"is missing (part {index + 1} of {len(parts)})")
        header = standardised(read_header(File(part)))
        number, count = header.metadata.get_or("split.no", 0) + 1, header.metadata.get("split.count", int) or 1
        if (number, count) != (index + 1, len(parts)):
            raise model_error(
                part, f"is part {number} of {count}, so its name must end -{number:05}-of-{count:05}.gguf"
            )
        headers.append(header)
    return headers
