"""An experiment's folder: the log of events, and for each stage its files and a record of what they were made from."""

import dataclasses
import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stoker.checkpoint.identity import file_digest
from stoker.errors import ConfigError
from stoker.system.files import is_vacant, writing
from stoker.system.journal import Journal
from stoker.system.textfile import Json, write_text

logger = logging.getLogger("stoker")
VERSION = 1
EVENTS = "events.jsonl"
_WITH_A_MODEL = ("train", "calibrate", "heads")  # the stages whose folders a user serves


@dataclass(frozen=True)
class ModelKey:
    """A model among a stage's inputs. Records go by its identity, but those of 0.1.0 by all the files in its folder."""

    name: str  # an adapter names its base, so this counts too
    identity: str
    folder: Path


def digest_of(value: object, *, as_0_1_0: bool = False) -> str:
    def plain(each: object) -> object:
        if isinstance(each, ModelKey):
            return [each.name, folder_digest(each.folder) if as_0_1_0 else each.identity]
        return _plain(each)

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()[:32]


def _plain(settings: Any) -> dict[str, Any]:
    """Without defaults, so that a setting which a later version adds redoes nothing."""
    fields = dataclasses.fields(settings)
    return {each.name: getattr(settings, each.name) for each in fields if getattr(settings, each.name) != each.default}


def folder_digest(folder: Path) -> str:
    """Of the files that are directly in it, and not hidden."""
    return digest_of({each.name: file_digest(each) for each in folder.glob("[!.]*") if each.is_file()})


@dataclass(frozen=True)
class Done:
    """`digest` is of the files in `folder`, for the stages that read them. `seconds` are of the run that made them."""

    name: str
    folder: Path
    digest: str
    result: Json
    seconds: float
    skipped: bool


class Ledger(Journal):
    """Holding it keeps other runs out of the folder."""

    def __init__(self, folder: Path) -> None:
        if not (folder / EVENTS).is_file() and not is_vacant(folder):
            raise ConfigError(f"{folder} exists and was not written by `stoker experiment`; choose another output")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.stages: list[Done] = []
        super().__init__(folder / EVENTS, "experiment")

    def log(self, event: str, **fields: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._append(json.dumps({"time": now, "event": event, **fields}).encode() + b"\n")

    def stage(self, name: str, inputs: Mapping[str, object], work: Callable[[Path], Json], part: str = "") -> Done:
        """Calls `work` with the stage's folder, unless that was already made from `inputs` and is as it was left.

        After a kill with the same inputs, `work` finds the folder as it was, so that training resumes.
        """
        folder = self.folder / name / _file_name(part)
        name, path = f"{name} {part}".strip(), folder.with_name(f"{folder.name}.json")
        digests, record = {key: digest_of(value) for key, value in inputs.items()}, _read_record(path)
        before = record.get("inputs", {})
        same = {
            key
            for key in digests.keys() & before.keys()
            if before[key] == digests[key] or before[key] == digest_of(inputs[key], as_0_1_0=True)
        }
        changed = sorted((digests.keys() | before.keys()) - same)
        unfinished = not changed and "result" not in record
        if not changed and not unfinished and record["outputs"] == folder_digest(folder):
            logger.info("Skipping %s: its inputs are unchanged", name)
            self.log("skipped", stage=name)
            return self._done(name, folder, record, skipped=True)

        if changed:
            reason = f"its {', '.join(changed)} changed" if record else "it is new"
        else:
            reason = "it did not finish" if unfinished else "its files changed"
        logger.info("Running %s: %s", name, reason)
        self.log("started", stage=name, reason=reason)
        with writing(folder):
            if not unfinished and folder.exists():
                _clear(folder, keep=name in _WITH_A_MODEL and (not record or "result" in record))
            folder.parent.mkdir(exist_ok=True)
        record, began = {"version": VERSION, "inputs": digests}, time.perf_counter()
        write_text(path, json.dumps(record, indent=2))
        try:
            result = work(folder)
        except BaseException as error:
            self.log("failed", stage=name, error=str(error) or type(error).__name__)
            raise
        seconds = round(time.perf_counter() - began, 3)
        record |= {"outputs": folder_digest(folder), "seconds": seconds, "result": result}
        write_text(path, json.dumps(record, indent=2))
        self.log("finished", stage=name, seconds=seconds)
        return self._done(name, folder, _read_record(path), skipped=False)

    def _done(self, name: str, folder: Path, record: Json, *, skipped: bool) -> Done:
        self.stages.append(done := Done(name, folder, record["outputs"], record["result"], record["seconds"], skipped))
        return done

    def _resume(self) -> None:
        for line, event in self._objects(b'{"time": ', "an experiment's event"):
            if not {"time", "event"} <= event.keys():
                raise self._foreign(line, "is not an experiment's event")
            if event["event"] == "run_started" and event.get("version") != VERSION:
                raise ConfigError(
                    f"{self.folder} is not of version {VERSION}; upgrade stoker, or choose another output"
                )


def _clear(folder: Path, *, keep: bool) -> None:
    """A finished model is set aside, since its replacement may fail or be worse."""
    earlier = folder.with_name(f"{folder.name}.earlier")
    if not keep:
        shutil.rmtree(folder)
        return
    if earlier.exists():
        shutil.rmtree(earlier)
    folder.rename(earlier)
    logger.info("Its earlier model is kept in %s", earlier)


def _read_record(path: Path) -> Json:
    """One that is missing or spoilt means only that the stage is run."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    match record:
        case {"inputs": dict(), "outputs": str(), "seconds": float(), "result": dict()}:
            return dict(record)
        case {"inputs": dict(inputs)}:
            return {"inputs": inputs}
    return {}


def _file_name(part: str) -> str:
    plain = re.sub(r"[^\w=,.-]+", "_", part).lstrip("._")[-80:]
    return plain if plain == part else f"{plain}-{digest_of(part)[:6]}"
