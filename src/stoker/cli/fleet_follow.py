"""`--wait`: shows a submission's log until its work is done."""

import sys
import time
from typing import Any

from stoker.cli import fleet_text
from stoker.cli.remote import Remote, UnreachableError

_POLL_SECONDS = 0.5
_RESTART_SECONDS = 120


def follow(fleet: Remote, record: dict[str, Any]) -> dict[str, Any]:
    """The final record. The work outlasts a restart of the fleet, and so does this."""
    path, shown, heard = f"/models/{record['submission_id']}", 0, time.monotonic()
    print(fleet_text.heading(record), file=sys.stderr)
    while True:
        try:
            news = fleet.get(f"{path}/logs?after={shown}")
            if news["lines"]:
                print(fleet_text.log(news["lines"]), file=sys.stderr)
                shown = news["lines"][-1]["number"]
            if news["task"] is None:
                return dict(fleet.get(path))
            heard = time.monotonic()
        except UnreachableError:
            if time.monotonic() - heard > _RESTART_SECONDS:
                raise
        time.sleep(_POLL_SECONDS)
