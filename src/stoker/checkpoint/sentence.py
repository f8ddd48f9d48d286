"""What a sentence-transformers folder declares about the way from a text to its vector."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from stoker.checkpoint.files import File, model_error, read_json, read_optional_json
from stoker.checkpoint.safetensors import read_safetensors
from stoker.checkpoint.weight import Weight

T = TypeVar("T")
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES, _TRANSFORMER, _MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
SENTENCE_FILES = MODULES, _TRANSFORMER, _MODEL

# Before version 5.4, each mode had a flag. Several are joined in this order.
_POOLING_FLAGS: Mapping[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED = "sentence_embedding"


@dataclass(frozen=True)
class SentenceModule:
    """A module that follows the pooling. Without `weights`, it normalises."""

    folder: Path
    config: Mapping[str, Any]
    weights: Mapping[str, Weight] | None = None


@dataclass(frozen=True)
class Wording:
    """What is done to a text before it is tokenised. With `as_chat`, it goes through the chat template."""

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    lower_case: bool = False
    as_chat: bool = False


@dataclass(frozen=True)
class SentenceModules:
    pooling: tuple[Pooling, ...]
    pools_prompt: bool
    stages: tuple[SentenceModule, ...]


@dataclass(frozen=True)
class Embedding:
    """As much of a pipeline as a GGUF file holds."""

    pooling: Pooling
    pools_prompt: bool = True
    normalizes: bool = True
    wording: Wording = field(default_factory=Wording)
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Length(msgspec.Struct):
    max_seq_length: int | None = None


class _Transformer(msgspec.Struct):
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


class _Pooling(msgspec.Struct):
    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True


def is_sentence_folder(path: Path) -> bool:
    return os.path.lexists(path / MODULES)


def module_files(folder: Path) -> list[str]:
    """Those that its modules may have, in folders of their own."""
    paths = [each.path for each in _modules(folder) if each.path] if is_sentence_folder(folder) else []
    return [f"{path}/{name}" for path in paths for name in ("config.json", "model.safetensors")]


def declared_length(folder: Path) -> int | None:
    """In tokens. Newer versions leave it to the tokenizer's settings."""
    if not is_sentence_folder(folder):
        return None
    length = _read(folder / _TRANSFORMER, _Length).max_seq_length
    if length is None:
        length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
        return length if type(length) is int and length > 0 else None
    if length < 1:
        raise model_error(folder / _TRANSFORMER, f"max_seq_length must be at least 1, not {length}")
    return length


def read_wording(folder: Path) -> Wording:
    transformer, model = _read(folder / _TRANSFORMER, _Transformer), _read(folder / _MODEL, _Model)
    if transformer.processing_kwargs:
        raise model_error(folder / _TRANSFORMER, "sets processing_kwargs, which is not supported")
    prompts, default = {name: text or "" for name, text in (model.prompts or {}).items()}, model.default_prompt_name
    if default is not None and default not in prompts:
        raise model_error(folder / _MODEL, f"its default_prompt_name, {default!r}, is not among its prompts")
    return Wording(prompts, default, transformer.do_lower_case, "message" in (transformer.modality_config or {}))


def read_pipeline(folder: Path) -> SentenceModules:
    modules = _modules(folder)
    kinds = [each.kind for each in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0].path or not {"Dense", "Normalize"} >= set(kinds[2:]):
        supported = "a Transformer in the folder itself, Pooling, then any Dense and Normalize"
        raise model_error(folder / MODULES, f"lists {', '.join(kinds) or 'nothing'}; stoker runs {supported}")
    path = folder / modules[1].path / "config.json"
    config = read_json(path)
    pooling = _checked(config, _Pooling, path)
    given = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    modes = given or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)] or ["mean"]
    return SentenceModules(tuple(modes), pooling.include_prompt, tuple(_stage(folder, each) for each in modules[2:]))


def _stage(folder: Path, module: _Module) -> SentenceModule:
    folder, dense = folder / module.path, module.kind == "Dense"
    config = (read_json if dense else read_optional_json)(folder / "config.json")
    for side in ("module_input_name", "module_output_name"):
        if config.get(side) not in (None, _POOLED):
            raise model_error(folder / "config.json", f"its {side} is {config[side]!r}; only {_POOLED} is supported")
    return SentenceModule(folder, config, read_safetensors(File(folder / "model.safetensors")) if dense else None)


def _modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    try:
        listed = json.loads(File(path).text())
    except (ValueError, RecursionError) as error:
        raise model_error(path, f"is not valid JSON: {error}") from error
    modules = _checked(listed, list[_Module], path)
    for each in modules:
        if each.path.startswith("/") or ".." in PurePosixPath(each.path).parts or not each.path.isprintable():
            raise model_error(path, f"the path {each.path!r} is not inside the model's folder")
    return modules


def _read(path: Path, schema: type[T]) -> T:
    return _checked(read_optional_json(path), schema, path)


def _checked(value: object, schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise model_error(path, str(error).replace("`", "")) from None
