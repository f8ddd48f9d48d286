"""A model's identity: the one key for whatever is resumed or cached on disk."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import platformdirs

from stoker.checkpoint import selection
from stoker.checkpoint.files import model_error
from stoker.checkpoint.open import open_adapter, open_model_or_adapter, with_settings
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.quantize import target_format
from stoker.config import Config
from stoker.errors import ConfigError, StokerError
from stoker.system.files import open_to_read
from stoker.system.interpreter import lazy
from stoker.system.textfile import read_text, write_text

_WORTH_REMEMBERING = 1 << 24
_ADAPTER = (*selection.ADAPTER_FILES, "tokenizer.json")
_SHA256 = re.compile("[0-9a-f]{64}")


class Identity:
    """That of a model as its files stood when it was opened, whatever becomes of them."""

    def __init__(
        self,
        config: Config,
        model: Path,
        adapters: Mapping[str, Path],
        preset: Preset | None = None,
        projector: Path | None = None,
    ) -> None:
        self._parts = config, model, adapters, preset, projector
        self.stamp = self._stamp()

    @lazy
    def digest(self) -> str:
        """If the files have changed before it is first asked for, it is one that no other load has."""
        with suppress(StokerError):
            if (digest := model_identity(*self._parts)) and self._stamp() == self.stamp:
                return digest
        return os.urandom(16).hex()

    def has_files_of(self, other: "Identity") -> bool:
        return set(other.stamp) <= set(self.stamp)

    def _stamp(self) -> list[tuple[str, int, int]]:
        config, model, adapters, _, projector = self._parts
        beside = selection.SIDE_FILES if model.is_dir() else ()
        weights = model.glob("*.safetensors") if model.is_dir() else _gguf_files(model, projector)
        files = *weights, *(model / name for name in beside)
        given = (Path(each).expanduser() for each in (config.chat_template, config.decisions) if each)
        inside = (folder / name for folder in adapters.values() for name in _ADAPTER)
        states = ((path, path.stat()) for path in sorted((*files, *given, *inside)) if path.is_file())
        return [(str(path), state.st_size, state.st_mtime_ns) for path, state in states]


def model_identity(
    config: Config,
    model: Path,
    adapters: Mapping[str, Path] = {},
    preset: Preset | None = None,
    projector: Path | None = None,
) -> str:
    """A digest of the weights, the files beside them, the quantisation, adapters, template, calibration and preset.

    `model` is a checkpoint's path, and `projector` its projector, which need not be given if it lies beside it.
    `adapters` are folders by name; a model that is one has the name `config.name`.
    Content counts, and names and times do not. Local weights are read whole the first time, so ask only when needed.
    """
    parts = {
        "model": _digests(model, projector),
        "adapters": {"" if name == config.name else name: _of_files(each, _ADAPTER) for name, each in adapters.items()},
        "quant": config.quant and target_format(config.quant).name,
        "template": config.chat_template and read_text(Path(config.chat_template)),
        "decisions": config.decisions and read_text(Path(config.decisions)),
    } | ({"preset": asdict(preset)} if preset else {})
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def find_identity(config: Config) -> str:
    """Of a model that is not open yet. It is downloaded if need be."""
    token, offline = config.hf_token, config.offline
    adapters = {name: open_adapter(each, token=token, offline=offline).folder for name, each in config.adapters.items()}
    checkpoint, own = open_model_or_adapter(config.model, revision=config.revision, token=token, offline=offline)
    adapters |= {config.name: own.folder} if own else {}
    checkpoint = with_settings(checkpoint, config)
    return model_identity(config, checkpoint.path, adapters, checkpoint.preset, checkpoint.projector)


def _digests(model: Path, projector: Path | None) -> list[str] | dict[str, str]:
    if model.is_dir():
        return _of_files(model, selection.files_of(model))
    return [file_digest(file) for file in _gguf_files(model, projector)]


def _gguf_files(model: Path, projector: Path | None) -> list[Path]:
    return list(dict.fromkeys(filter(None, (*selection.files_of(model).values(), projector))))


def _of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in names if (folder / name).is_file()}


def file_digest(path: Path) -> str:
    """SHA-256. The hub's cache and Ollama name a file by it; any other large one is read again only once changed."""
    try:
        real, status = path.resolve(), path.stat()
        if real.parent.name == "blobs" and _SHA256.fullmatch(named := real.name.removeprefix("sha256-")):
            return named
        if status.st_size < _WORTH_REMEMBERING:
            return _read_digest(real)
        note = platformdirs.user_cache_path("stoker") / "digests" / hashlib.sha256(os.fsencode(real)).hexdigest()
        stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns} "
        with suppress(OSError, ValueError):
            if _SHA256.fullmatch(noted := note.read_text().removeprefix(stamp)):
                return noted
        digest = _read_digest(real)
    except OSError as error:
        raise model_error(path, f"cannot be read: {error.strerror}") from None
    with suppress(OSError, ConfigError):  # it is only slower without
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, stamp + digest)
    return digest


def _read_digest(path: Path) -> str:
    with open(open_to_read(path), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
