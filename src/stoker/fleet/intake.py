"""Takes a submission in, or refuses it at once."""

from stoker.fleet.fleet import Fleet
from stoker.fleet.release import Release
from stoker.fleet.submission import parse_submission
from stoker.server.bodies import Json


def submit(fleet: Fleet, body: Json, *, remote: bool) -> Release:
    submission, _ = parse_submission(body)
    with fleet.store.lock:
        release = fleet.store.add(fleet.store.new(submission, remote=remote))
        fleet.on_task(release)
    return release
