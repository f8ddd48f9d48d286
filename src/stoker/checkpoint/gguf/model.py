"""A GGUF file, or the parts of a split one, as a checkpoint."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.generation import sampling_defaults
from stoker.checkpoint.gguf.architectures import ARCHITECTURES
from stoker.checkpoint.gguf.config import translate_config
from stoker.checkpoint.gguf.header import Header, read_header
from stoker.checkpoint.gguf.keys import check_keys
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.tokenizer import load_gguf_tokenizer
from stoker.checkpoint.gguf.weights import translate_weights
from stoker.checkpoint.hollow import hollow
from stoker.checkpoint.selection import gguf_parts
from stoker.checkpoint.sentence import Embedding, Pooling
from stoker.checkpoint.tensors import add_shard, checked_weights
from stoker.checkpoint.weight import Weight

DECISIONS_KEY = "stoker.decisions"
EMBEDDING_KEY = "stoker.embedding"  # what llama.cpp has no keys for, as JSON
POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "lasttoken"}
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def open_gguf(path: Path, name: str, headers_only: bool = False) -> Checkpoint:
    headers = _read_parts(path)
    metadata = headers[0].metadata
    file = metadata.file
    prefix = metadata.require("general.architecture", str)
    if prefix not in ARCHITECTURES:
        raise file.error(f"has unsupported architecture {prefix}; supported: {', '.join(ARCHITECTURES)}")
    stored: dict[str, Weight] = {}
    for header in headers:
        add_shard(stored, checked_weights(header.metadata.file, header.tensors), header.metadata.file)
    if len(stored) != (promised := metadata.get_or("split.tensors.count", len(stored))):
        raise file.error(f"promises {promised} tensors, but its parts hold {len(stored)}")
    stored = hollow(stored) if headers_only else stored
    architecture = ARCHITECTURES[prefix]
    if architecture.with_experts and metadata.get(f"{prefix}.expert_count", int):
        architecture = architecture.with_experts
    ignored_keys = check_keys(metadata, prefix, architecture)
    config = translate_config(metadata, prefix, architecture, stored)
    sampling = {setting: metadata.values.get(key) for setting, key in SAMPLING_KEYS.items()}
    return Checkpoint(
        name=name,
        path=file.path,
        config=config,
        weights=translate_weights(file, architecture, config, stored),
        generation=sampling_defaults(sampling, file.path),
        load_tokenizer=partial(load_gguf_tokenizer, metadata),
        decisions=metadata.get(DECISIONS_KEY, str),
        embedding=_embedding(metadata, f"{prefix}.pooling_type"),
        ignored_keys=ignored_keys,
    )


def _embedding(metadata: Metadata, key: str) -> Embedding | None:
    if (number := metadata.get_or(key, 0)) in (0, -1):  # none, and unspecified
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
        header = read_header(File(part))
        number, count = header.metadata.get_or("split.no", 0) + 1, header.metadata.get("split.count", int) or 1
        if (number, count) != (index + 1, len(parts)):
            raise model_error(
                part, f"is part {number} of {count}, so its name must end -{number:05}-of-{count:05}.gguf"
            )
        headers.append(header)
    return headers
