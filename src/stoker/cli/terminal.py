"""Log lines, errors, progress and tables."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stoker.errors import ConfigError
from stoker.system.progress import Advance

logger = logging.getLogger("stoker")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            # sys.stderr is looked up each time, because a progress bar swaps it to keep lines above itself.
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def show_logs() -> None:
    for name in ("stoker", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers = [_Lines()]
        logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """A model's text, or a file's, must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_error(error: Exception) -> None:
    print("error:", " ".join(str(error).splitlines()), file=sys.stderr)


@contextmanager
def show_progress(stage: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere a line for each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    done = 0
    with Progress(console=Console(stderr=True), refresh_per_second=2, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(stage, total=total)

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            bar.advance(task, amount)
            if bar.disable and 10 * done // total > 10 * (done - amount) // total:
                logger.info("%s: %d%%", stage, 100 * done // total)

        yield advance


def print_table(rows: Sequence[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are aligned left, and the others right. No cell is ever cut short."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def plain_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def whole_numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and least <= int(part) <= most for part in parts):
        raise ConfigError(f"{flag} takes whole numbers from {least} to {most} with commas between, not {text!r}")
    return sorted(set(map(int, parts)))
