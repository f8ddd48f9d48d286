"""A model's replicas as a Ray Serve application."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica as ray_replica
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview
from starlette.types import Message, Scope

from stoker.config import ServerConfig
from stoker.config.server import ClusterConfig
from stoker.errors import EngineError, StokerError
from stoker.fleet.ray.front import Say
from stoker.fleet.ray.router import PrefixRouter
from stoker.server.app import create_app
from stoker.server.pool import Pool
from stoker.system.processors import core_siblings

CAUSE_MARK = "stoker could not start: "
_outbox: ContextVar[Callable[[Message], None]] = ContextVar("outbox")
_MOST_REQUESTS = 4096  # of one replica, whose engine does the queueing
_SERVING = ("RUNNING", "RECOVERING", "UPDATING", "PENDING_MIGRATION")  # Ray's states of a replica that answers
_SCALING = {"upscale_delay_s": 5, "downscale_delay_s": 300, "look_back_period_s": 15}


# One copy of the server, in a Ray actor. It has no socket: requests come as calls, and answers go as ASGI messages.


class Replica:
    def __init__(self, prepare: Callable[[], ServerConfig], cpus: int) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        _listen_only_where_the_node_does()
        self._start_log: list[Message] = []
        logger = logging.getLogger("stoker")
        logger.addHandler(_Forwarding())
        logger.setLevel(logging.INFO)
        starting = _outbox.set(self._start_log.append)
        try:
            config = prepare()
            config = replace(config, threads=config.threads or _physical(cpus))
            self._pool = Pool.open(config)
        except StokerError as error:
            raise RuntimeError(CAUSE_MARK + " ".join(str(error).splitlines())) from None
        finally:
            _outbox.reset(starting)
        self._app = create_app(self._pool, config, on_loopback=False)

    async def start_log(self) -> list[Message]:
        return self._start_log

    async def check_health(self) -> None:
        if not all(entry.model.engine.healthy for entry in self._pool.entries if entry.model):
            raise EngineError("the engine has stopped")

    async def answer(self, scope: Scope, body: bytes, ticket: None = None) -> AsyncIterator[list[Message]]:
        """Its own name first. Then all that has gathered since the last item, since Ray's cost is for each item."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        left, unread = asyncio.Event(), [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def run() -> None:
            _outbox.set(messages.put_nowait)
            try:
                await self._app(scope, receive, messages.put)
            finally:
                messages.put_nowait(None)

        running = asyncio.create_task(run())
        try:
            yield [{"type": "replica", "name": self._name}]
            gathered: list[Message | None] = []
            while None not in gathered:
                gathered = [await messages.get()]
                gathered += [messages.get_nowait() for _ in range(messages.qsize())]
                yield [each for each in gathered if each]
            await running
        finally:
            left.set()

    async def answer_whole(self, scope: Scope, body: bytes) -> list[Message]:
        return [message async for messages in self.answer(scope, body) for message in messages]

    def __del__(self) -> None:
        if pool := getattr(self, "_pool", None):
            pool.close()


class _Forwarding(logging.Handler):
    """A line about a request goes back with its answer, so that there is one log, in one format."""

    def emit(self, record: logging.LogRecord) -> None:
        if put := _outbox.get(None):
            fields = getattr(record, "fields", {})
            put({"type": "log", "level": record.levelno, "text": self.format(record), "fields": fields})


def _listen_only_where_the_node_does() -> None:
    """Serve opens a port that takes pickles on every interface, even in a cluster that is otherwise on loopback."""
    address, add_port = ray.util.get_node_ip_address(), getattr(ray_replica, "add_port_to_grpc_server", None)
    if add_port and (host := {"127.0.0.1": "127.0.0.1", "::1": "[::1]"}.get(address)):
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")


def _physical(cpus: int) -> int:
    """Ray counts each of a core's threads as a CPU."""
    cores = core_siblings()
    return max(1, cpus * len(cores) // sum(map(len, cores)))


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
        news = _news(application)
        if application.status == "DEPLOY_FAILED":
            raise StokerError(_failure_to_start(news))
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


def outage_of(application: ApplicationStatusOverview | None) -> str | None:
    """Why no replica answers, if none does."""
    if not application:
        return "its replicas were removed from the cluster"
    states = (state for each in application.deployments.values() for state in each.replica_states)
    if any(state in _SERVING for state in states):
        return None
    if "failed to start" in (news := _news(application)):
        return _failure_to_start(news)
    if "to be scheduled" in news:
        return "no replica is running, and the cluster has no room for one"
    return "no replica is running, and Ray is starting another"


def _news(application: ApplicationStatusOverview) -> str:
    return " ".join(each.message for each in application.deployments.values()).strip() or application.message


def _failure_to_start(news: str) -> str:
    """Ray's message ends with a traceback."""
    cause = news.rpartition(CAUSE_MARK)[2].splitlines()[0] if CAUSE_MARK in news else news.strip().rpartition("\n")[2]
    return f"a replica could not start: {cause}"
