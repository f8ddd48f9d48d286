"""The folder that a run writes. tuning.json says which run it belongs to, and whether that has finished."""

import json
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from stoker.checkpoint import selection
from stoker.checkpoint.files import read_json
from stoker.errors import ConfigError
from stoker.system.files import holding, is_vacant, writing
from stoker.system.textfile import json_lines, write_text

VERSION = 1
RECORD, METRICS, DEV_ANSWERS = "tuning.json", "metrics.jsonl", "dev_answers.jsonl"
CHECKPOINT, LAST_GOOD = "checkpoint.pt", "last-good"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# The heads and the config go first, so that a folder which is half cleared does not answer.
_WRITTEN = (
    *(selection.QUESTION_HEADS, selection.ADAPTER_CONFIG, *selection.ADAPTER_FILES, *TOKENIZER_FILES),
    *(METRICS, DEV_ANSWERS, CHECKPOINT),
)


class Output:
    def __init__(self, folder: Path, overwrite: bool) -> None:
        """Refuses what no run could use. Nothing is changed yet."""
        self.folder, self._overwrite = folder.expanduser(), overwrite
        self._record()

    def resumes(self, run: Mapping[str, Any]) -> bool:
        """Whether the folder holds this very run, unfinished."""
        record = self._record()
        if record is None or record.get("result"):
            return False
        stored = {"base": run.get("base"), **record["run"]}  # 0.1.0 did not record the base's identity
        changed = [name for name, value in run.items() if stored.get(name) != value]
        if changed and not self._overwrite:
            raise ConfigError(
                f"{self.folder} holds an unfinished run with another {', '.join(changed)}; "
                "repeat its command to resume it, or pass --overwrite to start again"
            )
        return not changed

    @property
    def began_without_dev(self) -> bool:
        """Whether it holds an unfinished run of 0.1.0, which held nothing out."""
        record = self._record()
        return bool(
            record and not record.get("result") and not record["run"].get("dev") and "dev_share" not in record["run"]
        )

    def first_dev(self) -> dict[str, float]:
        """The metrics before any training, if there is dev data."""
        events = json_lines(self.folder / METRICS, lambda _, event: event)
        first = next((each for each in events if each["event"] == "dev"), {})
        return {name: first[name] for name in ("accuracy", "nll", "ece") if name in first}

    def held(self) -> AbstractContextManager[None]:
        """Keeps other runs out."""
        return holding(self.folder)

    def start(self, run: Mapping[str, Any]) -> None:
        """Removes only what an earlier run wrote, which for an encoder's includes the `files` of its model."""
        listed = (self._record() or {}).get("run", {}).get("files", ())
        copied = [name for name in listed if (self.folder / name).resolve().is_relative_to(self.folder.resolve())]
        with writing(self.folder):
            for name in (*_WRITTEN, *copied):
                (self.folder / name).unlink(missing_ok=True)
            shutil.rmtree(self.folder / LAST_GOOD, ignore_errors=True)
        self._write(run, None)

    def finish(self, run: Mapping[str, Any], result: Mapping[str, Any]) -> None:
        self._write(run, result)
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        shutil.rmtree(self.folder / LAST_GOOD, ignore_errors=True)

    def log(self, event: Mapping[str, Any]) -> int:
        """Returns the log's length."""
        with writing(self.folder), (self.folder / METRICS).open("ab") as file:
            file.write(json.dumps(event).encode() + b"\n")
            return file.tell()

    def rewind_log(self, length: int) -> None:
        with writing(self.folder), (self.folder / METRICS).open("ab") as file:
            file.truncate(min(length, file.tell()))

    def _write(self, run: Mapping[str, Any], result: Mapping[str, Any] | None) -> None:
        write_text(self.folder / RECORD, json.dumps({"version": VERSION, "run": run, "result": result}, indent=2))

    def _record(self) -> dict[str, Any] | None:
        if not (self.folder / RECORD).exists():
            if not is_vacant(self.folder):
                raise ConfigError(f"{self.folder} exists and was not written by `stoker tune`; choose another output")
            return None
        record = read_json(self.folder / RECORD)
        if record.get("version") != VERSION or not isinstance(record.get("run"), dict):
            raise ConfigError(
                f"{self.folder / RECORD} is not of version {VERSION}; upgrade stoker, or remove the folder"
            )
        if record.get("result") and not self._overwrite:
            raise ConfigError(f"{self.folder} holds a finished run; choose another output, or pass --overwrite")
        return record
