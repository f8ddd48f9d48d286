"""Takes a submission in, or refuses it at once."""

from pathlib import Path

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.config import FleetConfig
from stoker.errors import ModelError, RequestError
from stoker.fleet.artifacts import remove_folder
from stoker.fleet.fleet import Fleet
from stoker.fleet.release import Release
from stoker.fleet.sources import is_local, locate_allowed
from stoker.fleet.submission import parse_submission
from stoker.server.http.bodies import Json


def submit(fleet: Fleet, body: Json, *, remote: bool) -> Release:
    submission, token = parse_submission(body)
    for field, source in (("model_repo", submission.model_repo), ("reward_model", submission.own_reward_model)):
        try:
            if source and is_local(source):
                path = locate_allowed(source, fleet.config.allowed_folder if remote else None)
                if not path.is_dir():
                    read_header(File(path))
        except ModelError as error:
            raise RequestError(f"{field}: {error}", field) from None
    with fleet.store.lock:
        release = fleet.store.new(submission, remote=remote)
        work = work_folder(fleet.config, release.submission_id)
        remove_folder(work)
        work.mkdir(0o700, parents=True)
        if token:
            token_file(work).write_text(token)
        fleet.on_task(fleet.store.add(release))
    return release


def work_folder(config: FleetConfig, submission_id: str) -> Path:
    """It lasts until the artifact is stored."""
    return config.folder / "work" / submission_id


def token_file(work: Path) -> Path:
    """A hub token must outlast a restart, but stays out of the database and its backups."""
    return work / "token"
