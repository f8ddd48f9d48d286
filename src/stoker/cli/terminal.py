"""Log lines and errors, on stderr."""

import logging
import sys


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


def print_error(error: Exception) -> None:
    print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
