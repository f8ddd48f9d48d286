"""An experiment's folder: the log of events, and for each stage its files and a record of what they were made from."""

import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stoker.decisions.evaluation.decider import Json
from stoker.errors import ConfigError
from stoker.system.journal import Journal
from stoker.system.textfile import write_text
from stoker.tune.output import is_vacant, writing

_WORTH_REMEMBERING = 1 << 24
logger = logging.getLogger("stoker")
VERSION = 1
EVENTS = "events.jsonl"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()[:32]


def _plain(settings: Any) -> dict[str, Any]:
    """Without defaults, so that a setting which a later version adds redoes nothing."""
    fields = dataclasses.fields(settings)
    return {each.name: getattr(settings, each.name) for each in fields if getattr(settings, each.name) != each.default}


class FolderDigests:
    """By content. A large file is read again only if its inode, size or time has changed since `cache` noted them."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._known: dict[str, str] = {}
        with suppress(OSError, ValueError, TypeError):
            self._known = dict(json.loads(cache.read_bytes()))

    def of(self, folder: Path) -> str:
        """Of the files that are directly in it, and not hidden."""
        files = [each for each in folder.glob("[!.]*") if each.is_file()]
        return digest_of({each.name: self._of_file(each) for each in files})

    def _of_file(self, path: Path) -> str:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
            digest = self._known.get(stamp) or hashlib.file_digest(file, "sha256").hexdigest()
        if status.st_size >= _WORTH_REMEMBERING and stamp not in self._known:
            self._known[stamp] = digest
            write_text(self._cache, json.dumps(self._known))
        return digest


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
        self.digests = FolderDigests(folder / ".digests.json")
        self.stages: list[Done] = []
        try:
            super().__init__(folder / EVENTS)
        except ConfigError as error:
            raise ConfigError(str(error).replace("another batch", "another experiment")) from None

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
        changed = sorted(key for key in digests.keys() | before.keys() if digests.get(key) != before.get(key))
        unfinished = not changed and "result" not in record
        if not changed and not unfinished and record["outputs"] == self.digests.of(folder):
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
                shutil.rmtree(folder)
            folder.parent.mkdir(exist_ok=True)
        record, began = {"version": VERSION, "inputs": digests}, time.perf_counter()
        write_text(path, json.dumps(record, indent=2))
        try:
            result = work(folder)
        except BaseException as error:
            self.log("failed", stage=name, error=str(error) or type(error).__name__)
            raise
        seconds = round(time.perf_counter() - began, 3)
        record |= {"outputs": self.digests.of(folder), "seconds": seconds, "result": result}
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
