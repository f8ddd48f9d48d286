"""What a look through the stores finds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stoker.checkpoint.files import model_error


@dataclass(frozen=True)
class StoredModel:
    """No hub id can shadow its `name`. `path` is Ollama's manifest or LM Studio's folder, in the store at `root`."""

    name: str
    program: Literal["Ollama", "LM Studio"]
    root: Path
    path: Path


@dataclass
class Listing:
    """`problems` has a line for each folder or setting that cannot be read."""

    models: list[StoredModel] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def below(self, folder: Path, depth: int) -> Iterator[Path]:
        """What lies just that far down, unless it is hidden. A folder that is not there is no problem."""
        try:
            children = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self.problems.append(str(model_error(folder, f"cannot be read: {error.strerror}")))
            return
        for child in children:
            yield from self.below(child, depth - 1) if depth > 1 else (child,)
