"""Folds an adapter into its base, a shard at a time. Every other tensor, such as a vision tower's, is kept."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any, Literal

from stoker.checkpoint import selection
from stoker.checkpoint.adapter import Adapter, place_of
from stoker.checkpoint.checkpoint import OTHER_MODELS, Checkpoint
from stoker.checkpoint.files import model_error
from stoker.checkpoint.open import locate_adapter, open_model_or_adapter
from stoker.checkpoint.sentence import SENTENCE_FILES, module_files
from stoker.config import Config
from stoker.decisions.trained_on import learnt, write_trained_on
from stoker.errors import ConfigError
from stoker.graph.adapters import adapt_program
from stoker.models import trace
from stoker.models.vision import TOWERS
from stoker.system.files import is_vacant, replacing_folder, writing
from stoker.system.progress import Progress, no_progress
from stoker.tune.base import require_float_folder
from stoker.tune.errors import require_extra
from stoker.tune.output import TOKENIZER_FILES

logger = logging.getLogger("stoker")

_MARK = "merged.json"
_FROM_BASE = (
    *(*TOKENIZER_FILES, "generation_config.json", "chat_template.jinja", "chat_template.json"),
    selection.TOOL_TEMPLATE,
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


def merge(
    config: Config,
    output: Path,
    *,
    dtype: Literal["auto", "f32", "bf16", "f16"] = "auto",
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> None:
    """`config.model` is the adapter. Sums are in float32, and rounded once: with `auto`, to the base's type."""
    require_extra()
    output = output.expanduser().resolve()
    if not is_vacant(output) and not (overwrite and (output / _MARK).is_file()):
        advice = (
            "pass --overwrite, or choose" if (output / _MARK).is_file() else "`stoker merge` did not write it; choose"
        )
        raise ConfigError(f"{output} exists; {advice} another output")
    access: dict[str, Any] = {"revision": config.revision, "token": config.hf_token, "offline": config.offline}
    base, adapter = open_model_or_adapter(config.model, **access)
    if adapter is None:
        raise model_error(config.model, f"is not an adapter: it has no {selection.ADAPTER_CONFIG}")
    if base.path.resolve() == output:
        raise ConfigError(f"{output} is this adapter's base; choose another output")
    require_float_folder(base)
    adapt_program(trace(base), [adapter])  # checks that they fit
    if base.config["model_type"] in TOWERS:
        adapter.refuse_vision("merge it with PEFT's merge_and_unload()")
    with writing(output), replacing_folder(output) as draft:
        untied = _write_weights(draft, base, adapter, _TYPES.get(dtype), progress)
        _write_settings(draft, base, _TYPES.get(dtype), untied)
        _write_readout(draft, locate_adapter(config.model, **access), adapter)
        write_trained_on(draft, (), learnt(base, [adapter.folder]))
        _write_json(draft / _MARK, {"version": 1, "base": base.name, "adapter": config.model, "digest": adapter.digest})
    logger.info("Wrote %s", output)


def _write_weights(folder: Path, base: Checkpoint, adapter: Adapter, dtype: str | None, progress: Progress) -> bool:
    """Returns whether the adapter has parted the output head from the embeddings."""
    import safetensors.torch
    import torch

    def merged(place: str, weight: torch.Tensor) -> torch.Tensor:
        kind = getattr(torch, dtype) if dtype and weight.is_floating_point() else weight.dtype
        if update := adapter.updates.get(place):
            up, down = (torch.tensor(each.floats()) for each in (update.up, update.down))
            weight = torch.addmm(weight.float(), up, down, alpha=update.scaling)
            folded.add(place)
        result = weight.to(kind)
        if kind == torch.float16 and not result.isfinite().all():
            raise model_error(base.name, f"{place} has values too large for f16; merge with --dtype bf16")
        return result

    folded: set[str] = set()
    shards = selection.choose_shards(set(selection.list_folder(base.path)), base.path)
    has_head = any(_place(name) == "lm_head" for name in base.weights)
    has_table = any(_place(name) == "embed_tokens" for name in base.weights)
    files: dict[str, str] = {}
    size, rounded = 0, False
    with progress("Merging", len(shards)) as advance:
        for index, shard in enumerate(shards, 1):
            stored = safetensors.torch.load_file(base.path / shard)
            tensors = {name: merged(_place(name), weight) for name, weight in stored.items()}
            for name, weight in stored.items():
                if _place(name) == "embed_tokens" and "lm_head" in adapter.updates and not has_head:
                    prefix = "language_model." if name.startswith("language_model.") else ""
                    tensors[f"{prefix}lm_head.weight"] = merged("lm_head", weight)
                if _place(name) == "lm_head" and "lm_head" in adapter.updates and not has_table:
                    tensors[name.replace("lm_head", "model.embed_tokens")] = merged("embed_tokens", weight)
            file = "model.safetensors" if len(shards) == 1 else f"model-{index:05}-of-{len(shards):05}.safetensors"
            safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # the library lets only the owner read it
            files |= dict.fromkeys(tensors, file)
            size += sum(each.nbytes for each in tensors.values())
            rounded |= any(each.itemsize == 2 for each in tensors.values())
            advance(1)
    if missing := adapter.updates.keys() - folded:
        raise model_error(base.name, f"stores no tensor of its own for {min(missing)}, so that cannot be merged")
    if len(shards) > 1:
        _write_json(folder / selection.SHARD_INDEX, {"metadata": {"total_size": size}, "weight_map": files})
    if rounded and not dtype:
        logger.info("The sums are rounded to the base's 16 bits, which moves results slightly; --dtype f32 keeps them")
    return "lm_head" in folded


def _place(tensor: str) -> str:
    return tensor if OTHER_MODELS.search(tensor) else place_of(tensor.removesuffix(".weight"))


def _write_settings(folder: Path, base: Checkpoint, dtype: str | None, untied: bool) -> None:
    def changed(settings: Any) -> dict[str, Any]:
        kept = {name: value for name, value in settings.items() if not (dtype and name == "torch_dtype")}
        return kept | ({"dtype": dtype} if dtype else {}) | ({"tie_word_embeddings": False} if untied else {})

    settings = changed(base.config)
    if isinstance(settings.get("text_config"), dict):
        settings["text_config"] = changed(settings["text_config"])
    _write_json(folder / selection.CONFIG, settings)
    _copy(base.path, folder, (*_FROM_BASE, *SENTENCE_FILES, *module_files(base.path)))


def _write_readout(folder: Path, source: Path, adapter: Adapter) -> None:
    import torch

    _copy(source, folder, (selection.DECISION_SETTINGS,))
    if adapter.chat_template:
        (folder / "chat_template.jinja").write_text(adapter.chat_template, "utf-8")
        (folder / selection.TOOL_TEMPLATE).unlink(missing_ok=True)
    if adapter.tool_template:
        (folder / selection.TOOL_TEMPLATE).parent.mkdir(exist_ok=True)
        (folder / selection.TOOL_TEMPLATE).write_text(adapter.tool_template, "utf-8")
    if (source / selection.POINTER_HEAD).exists():
        head = torch.load(source / selection.POINTER_HEAD, "cpu", weights_only=True)
        torch.save(head | {"weights": "full", "lora": 0}, folder / selection.POINTER_HEAD)
        _copy(source, folder, TOKENIZER_FILES)


def _copy(source: Path, folder: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if os.path.exists(source / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
