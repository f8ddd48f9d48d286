"""The stages that start and stop a deployment."""

from functools import partial

from stoker.errors import StokerError
from stoker.fleet.artifacts import remove_folder
from stoker.fleet.deployer import Address, Deployment
from stoker.fleet.pipeline.attempt import Attempt

_DRAIN_SECONDS = 120
_SPARE_TOKENS = 512  # for a question about a reply
_LEAST_CACHED_REQUESTS = 8
_PAGE_TOKENS = 32


def deploy(attempt: Attempt) -> Address:
    """Later stages call this too, since the process may have gone with an earlier control process."""
    while not attempt.shop.restored.wait(0.1):
        attempt.check()
    return start(attempt)


def start(attempt: Attempt) -> Address:
    fleet = attempt.shop.fleet
    fleet.deployer.deploy(_deployment(attempt), partial(fleet.store.log, attempt.name, "deploy"))
    if (address := fleet.deployer.address(attempt.name)) is None:
        raise StokerError("it ended as soon as it was ready")
    return address


def undeploy(attempt: Attempt) -> None:
    if not attempt.shop.fleet.drain(attempt.name, _DRAIN_SECONDS):
        attempt.log(f"Requests still in flight after {_DRAIN_SECONDS} s are cut off")
    attempt.shop.fleet.deployer.remove(attempt.name)
    attempt.log("Nothing of it is running")


def delete(attempt: Attempt) -> None:
    attempt.keep(artifact=None)
    remove_folder(attempt.work)
    attempt.shop.artifacts.delete(attempt.release.artifact_prefix)
    attempt.log("Nothing of it is stored")


def _deployment(attempt: Attempt) -> Deployment:
    """Its context and cache follow from its limits, so that many deployments fit on a machine."""
    release, config = attempt.release, attempt.config
    assert release.artifact and release.model
    params = release.submission.generation_params
    request = params.max_input_tokens + params.best_of * (params.max_output_tokens + _PAGE_TOKENS)
    own = {"max_body_size": config.max_body_size, "keep_alive": -1, **attempt.shop.serve_settings}
    needed = params.max_input_tokens + params.max_output_tokens + _SPARE_TOKENS
    context = own.pop("max_model_len", needed if release.chats else release.model.context)
    own["max_model_len"] = min(context, release.model.context)
    if "kv_cache_memory" not in own:
        own.setdefault("kv_reserve_tokens", request * max(_LEAST_CACHED_REQUESTS, config.profile_batch_size))
    return Deployment(attempt.name, release.artifact, own)
