"""One of Ollama's models: a manifest, and the blobs that it names by their digests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.stores.listing import StoredModel
from stoker.checkpoint.stores.templates import template_for
from stoker.errors import ModelError

T = TypeVar("T")
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_KIND = "application/vnd.ollama.image."
_USED = ("model", "projector", "system", "params", "messages", "template")
_LONGEST_TEXT = 1 << 24
_PARAMS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "repeat_last_n": "penalty_window"} | {
    name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed")
}
# Flags decide how a model is loaded.
_HARMLESS = re.compile(r"num_(ctx|batch|gpu|gqa|thread|keep)|main_gpu|use_m.*|draft_num_predict|penalize_newline")
_WINDOW, _WHOLE_CONTEXT = 64, 1 << 24  # of penalties: Ollama's default, and what it writes as -1


class _Layer(msgspec.Struct, rename="camel"):
    digest: str
    media_type: str = ""


class _Document(msgspec.Struct):
    """A manifest, or a list of `manifests`, each of which is given whole or by its `digest`."""

    config: _Layer | None = None
    layers: list[_Layer] | None = None
    manifests: "list[_Document] | None" = None
    digest: str = ""
    format: str = ""
    runner: str = ""


class _Config(msgspec.Struct):
    renderer: str = ""
    model_type: str = ""  # its size


class Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True)
class Manifest:
    """`weights` and `projector` are GGUF files. `ignored` names the parameters that stoker does not apply."""

    weights: Path
    projector: Path | None
    preset: Preset
    ignored: tuple[str, ...]

    def open(self, name: str, headers_only: bool = False) -> Checkpoint:
        own = open_gguf(self.weights, name, headers_only, self.preset.template, self.projector)
        return replace(own.with_preset(self.preset), ignored_keys=own.ignored_keys + self.ignored)


def read_manifest(model: StoredModel) -> Manifest:
    document = _json(model.path, _Document)
    if not document.manifests:
        return _read(model, document)
    damage = []
    builds = (each for each in document.manifests if each.format in ("gguf", ""))
    for child in sorted(builds, key=lambda each: each.runner != "llamacpp"):
        try:  # only the build that the machine runs has been downloaded
            return _read(model, child if child.layers else _json(_blob(model, child.digest, "manifest"), _Document))
        except ModelError as error:
            damage.append(error)
    raise damage[0] if damage else model_error(model.path, "lists no GGUF build of the model")


def read_parameters(given: Mapping[str, Any], source: object) -> tuple[Preset, tuple[str, ...]]:
    """A Modelfile's parameters as a preset, and the names of those that stoker does not apply."""
    stops = given.get("stop") or []
    if not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
        raise model_error(source, "stop must be a list of strings")
    others = (key for key, value in given.items() if value and key != "stop" and key not in _PARAMS)
    ignored = tuple(key for key in others if not _HARMLESS.fullmatch(key))
    return Preset(params=_params(given), stops=tuple(filter(None, stops))), ignored


def _read(model: StoredModel, document: _Document) -> Manifest:
    layers = [(layer.media_type.removeprefix(_KIND), layer.digest) for layer in document.layers or ()]
    kinds = [kind for kind, _ in layers]
    if "model" not in kinds:
        why = "is a safetensors model" if "tensor" in kinds else "has no weights, as with a cloud model"
        raise model_error(model.path, f"{why}; only Ollama's GGUF models can be read")
    if kinds.count("model") > 1:
        raise model_error(model.path, "has its weights in several files, which is not supported")
    if "adapter" in kinds:
        raise model_error(model.path, "has a GGUF adapter, which is not supported")
    blobs = {kind: _blob(model, digest, kind) for kind, digest in layers if kind in _USED}
    config = _json(_blob(model, document.config.digest, "config"), _Config) if document.config else _Config()
    given = _json(blobs["params"], dict[str, Any]) if "params" in blobs else {}
    messages = _json(blobs["messages"], list[Message]) if "messages" in blobs else []
    preset, ignored = read_parameters(given, blobs.get("params"))
    preset = replace(
        preset,
        system=_text(blobs.get("system")),
        messages=tuple((each.role, each.content) for each in messages),
        template=template_for(_text(blobs.get("template")), config.renderer, config.model_type),
    )
    return Manifest(blobs["model"], blobs.get("projector"), preset, ignored)


def _params(given: Mapping[str, Any]) -> dict[str, Any]:
    """Their types and ranges are the engine's to check."""
    params = {name: given[key] for key, name in _PARAMS.items() if given.get(key) is not None}
    for name, least in (("max_tokens", 1), ("seed", 0)):  # Ollama takes less as unset
        if isinstance(params.get(name), int) and params[name] < least:
            del params[name]
    if params.get("penalty_window") == -1:
        params["penalty_window"] = _WHOLE_CONTEXT
    if params.get("presence_penalty") or params.get("frequency_penalty") or params.get("repetition_penalty", 1) != 1:
        params.setdefault("penalty_window", _WINDOW)
    return params


def _blob(model: StoredModel, digest: str, kind: str) -> Path:
    if not (parts := _DIGEST.fullmatch(digest)):
        raise model_error(model.path, f"names its {kind} by {digest!r:.100}, which is not a SHA-256 digest")
    path = model.root / "blobs" / f"sha256-{parts[1]}"
    try:
        path.stat()
    except FileNotFoundError:
        raise model_error(path, f"the {kind} blob is missing; pull or create the model again") from None
    except OSError as error:
        raise model_error(path, f"cannot be read: {error.strerror}") from None
    return path


def _text(path: Path | None) -> str:
    if path is None or not path.stat().st_size:
        return ""
    return _small(path).text()


def _json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(_small(path).text(), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise model_error(path, f"is damaged: {error}") from None


def _small(path: Path) -> File:
    if (file := File(path)).size > _LONGEST_TEXT:
        raise file.error("is too large for a model's settings")
    return file
