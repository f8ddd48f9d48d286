"""The `stoker` command, but whatever logs a line for the stage that the file `pause` names stops there."""

import threading
from pathlib import Path

from stoker.cli import main
from stoker.fleet.store import Store

log = Store.log


def log_and_pause(store, submission_id, stage, text):
    log(store, submission_id, stage, text)
    pause = Path("pause")
    if pause.exists() and pause.read_text() == f"{submission_id} {stage}":
        Path("paused").touch()
        threading.Event().wait()


if __name__ == "__main__":
    Store.log = log_and_pause
    main()
