"""A model's replicas as a Ray Serve application."""

import math
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from stoker.config import ServerConfig
from stoker.config.cluster import ClusterConfig
from stoker.errors import StokerError
from stoker.fleet.ray.front import Say
from stoker.fleet.ray.replica import CAUSE_MARK, Replica
from stoker.fleet.ray.router import PrefixRouter

_MOST_REQUESTS = 4096  # of one replica, whose engine does the queueing
_SCALING = {"upscale_delay_s": 5, "downscale_delay_s": 300, "look_back_period_s": 15}


def resources_of(config: ServerConfig, replicas: int) -> dict[str, int]:
    """What each of `replicas` reserves: `threads`, or an even share of the cluster's CPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")] or [{}]
    share = min(node.get("CPU", 1) for node in nodes) // math.ceil(replicas / len(nodes))
    on_gpus = config.device == "cuda" or (config.device == "auto" and any(node.get("GPU") for node in nodes))
    return {"num_cpus": config.threads or max(1, int(share)), "num_gpus": config.tensor_parallel_size * on_gpus}


def launch(name: str, prepare: Callable[[], ServerConfig], scale: ClusterConfig, resources: dict[str, int]) -> None:
    """Replaces any application of that name. `prepare` runs on each replica's machine."""
    fewest, most = scale.replica_range
    scaling = {"min_replicas": fewest, "max_replicas": most, "target_ongoing_requests": scale.replica_load}
    count: dict[str, Any] = {"autoscaling_config": scaling | _SCALING} if most > fewest else {"num_replicas": fewest}
    deployment = serve.deployment(
        Replica,
        ray_actor_options=resources,
        max_ongoing_requests=_MOST_REQUESTS,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        health_check_period_s=5,
        max_constructor_retry_count=fewest + 1,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **count,
    )
    target = serve.RunTarget(deployment.bind(prepare, resources["num_cpus"]), name, route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def wait_until_running(name: str, say: Say, check: Callable[[], None] = lambda: None) -> DeploymentHandle[Any]:
    """`check` may raise, to end the wait. What the replicas logged as they started is passed on."""
    told = ""
    while (application := serve.status().applications.get(name)) and application.status != "RUNNING":
        news = " ".join(each.message for each in application.deployments.values()).strip() or application.message
        if application.status == "DEPLOY_FAILED":
            cause = news.rpartition(CAUSE_MARK)[2].splitlines()[0] if CAUSE_MARK in news else news
            raise StokerError(f"a replica could not start: {cause}")
        if news != told and "to be scheduled" in news:
            say({"level": 30, "text": " ".join(news.split()), "fields": {}})
        told = news
        check()
        time.sleep(0.25)
    if not application:
        raise StokerError("its replicas were removed while they started")
    handle = serve.get_app_handle(name)
    lines = (line for each in handle.broadcast("start_log").results() for line in each)
    for line in {line["text"]: line for line in lines}.values():
        say(line)
    return handle
