"""A Hugging Face folder: config.json, safetensors and a tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from stoker.checkpoint import selection
from stoker.checkpoint.checkpoint import Checkpoint, ignored_settings, sampling_defaults
from stoker.checkpoint.files import File, model_error, read_json, read_optional_json
from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
from stoker.checkpoint.formats import SAFETENSORS_TYPES
from stoker.checkpoint.hollow import hollow
from stoker.checkpoint.quantized.methods import join_modules, joiners_for
from stoker.checkpoint.safetensors import read_safetensors
from stoker.checkpoint.sentence import declared_length
from stoker.checkpoint.tensors import add_shard
from stoker.checkpoint.weight import Weight
from stoker.errors import ModelError


def open_folder(folder: Path, name: str, headers_only: bool = False) -> Checkpoint:
    names = set(selection.list_folder(folder))
    selection.require_safetensors_model(names, folder)
    config_path, generation_path = folder / selection.CONFIG, folder / "generation_config.json"
    config, generation = read_json(config_path), read_optional_json(generation_path)
    eos_ids = _eos_ids(config, config_path) + _eos_ids(generation, generation_path)
    if isinstance(text_config := config.get("text_config"), dict):
        eos_ids += _eos_ids(text_config, config_path)
    return Checkpoint(
        name=name,
        path=folder,
        config=config,
        weights=_read_weights(folder, names, config, headers_only),
        generation=sampling_defaults(generation, generation_path),
        load_tokenizer=partial(
            load_folder_tokenizer, folder, eos_ids, _suppressed_ids(generation, eos_ids, generation_path)
        ),
        text_tokens=declared_length(folder),
        ignored_keys=ignored_settings(generation),
    )


def _read_weights(folder: Path, names: set[str], config: dict[str, Any], headers_only: bool) -> dict[str, Weight]:
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    settings = config.get("quantization_config") or text_config.get("quantization_config")
    settings = settings or read_optional_json(folder / selection.MODELOPT_CONFIG)
    with _naming(folder):
        joiners = joiners_for(settings) if settings else {}
    stored = _read_shards(folder, selection.choose_shards(names, folder))
    with _naming(folder):
        return join_modules(hollow(stored, settings) if headers_only else stored, joiners)


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise model_error(folder, str(error)) from None


def _read_shards(folder: Path, shards: dict[str, set[str]]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for name, promised in shards.items():
        file = File(folder / name)
        shard = read_safetensors(file, SAFETENSORS_TYPES)
        if missing := promised - shard.keys():
            raise file.error(f"lacks tensor {min(missing)}, which {selection.SHARD_INDEX} places there")
        add_shard(weights, shard, file)
    return weights


def _eos_ids(settings: dict[str, Any], path: Path) -> list[int]:
    value = settings.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise model_error(path, f"eos_token_id must be an integer or a list of them, not {value!r}")
    return list(ids)


def _suppressed_ids(generation: dict[str, Any], eos_ids: list[int], path: Path) -> list[int]:
    try:
        tokens = msgspec.convert(generation.get("suppress_tokens") or [], list[int])
        words = msgspec.convert(generation.get("bad_words_ids") or [], list[tuple[int]])
    except msgspec.ValidationError:
        raise model_error(path, "suppress_tokens and bad_words_ids may name only single tokens, by their ids") from None
    return tokens + [token for (token,) in words if token not in eos_ids]  # as transformers does
