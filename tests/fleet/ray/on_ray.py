"""Replicas on real Ray clusters. test_ray.py runs this in a network namespace of its own."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stoker.fleet.ray.connection import without_dashboard
from tests.fleet.control_process import ControlProcess
from tests.fleet.services import free_ports, wait_for
from tests.isolation import raise_loopback

MODEL, KEY = os.environ["TINY_MODEL"], "a-key"
raise_loopback()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes, with room for one replica on each."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
    from ray.cluster_utils import Cluster

    with without_dashboard():
        nodes = Cluster()
        for _ in range(2):
            nodes.add_node(num_cpus=1, object_store_memory=128 << 20, include_dashboard=False)
    yield nodes
    nodes.shutdown()


def command(*flags, model=MODEL):
    return [sys.executable, "-m", "stoker", "serve", model, "--served-model-name=m", f"--api-key={KEY}", *flags]


@contextmanager
def serving(*flags):
    [port] = free_ports(1)
    process = subprocess.Popen(command(f"--port={port}", "--no-log-requests", *flags))
    headers = {"authorization": f"Bearer {KEY}"}
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False)

    def healthy():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        wait_for(healthy, "the server")
        yield http
    finally:
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    wait_for(lambda: not replica_processes(), "the replicas to end")


def replica_processes():
    """The workers that write a replica's log. Ray keeps changing their titles, and an idle one may import stoker."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.parent().name() == "raylet" and any("/replica_" in each.path for each in process.open_files()):
                found.append(process)
    return found


def node_of(process):
    return process.parent().pid  # its raylet


def ask(http, messages, **fields):
    body = {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": True} | fields
    response = http.post("/v1/chat/completions", json=body)
    assert response.is_success, response.text
    return response


def converse(http, topic, turns=4):
    """For each follow-up: whether it reached the last turn's replica and found that prompt cached."""
    messages, warm, last = [{"role": "system", "content": "Be brief."}], [], None
    for turn in range(turns):
        messages += [{"role": "user", "content": f"{topic} {turn}"}]
        response = ask(http, messages)
        usage, replica = response.json()["usage"], response.headers["x-stoker-replica"]
        if last:
            warm.append(replica == last[0] and usage["prompt_tokens_details"]["cached_tokens"] >= last[1])
        last = replica, usage["prompt_tokens"]
        messages += [{"role": "assistant", "content": "Yes."}]
    return warm, replica


def stats(http):
    return http.get("/v1/stats").json()


def test_two_nodes(cluster):
    with serving("--replicas=2", f"--ray-address={cluster.address}") as http:
        assert len({node_of(each) for each in replica_processes()}) == 2, replica_processes()
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda index: converse(http, f"{index} topic"), range(32)))
        warm = [each for turns, _ in results for each in turns]
        print(f"{sum(warm)} of {len(warm)} follow-ups found their prefix")
        assert sum(warm) >= 0.9 * len(warm) and len({replica for _, replica in results}) == 2

        check_protocols(http)
        check_operations(http)
        check_a_kill_drops_nothing(http)


def check_protocols(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, http_client=httpx.Client(trust_env=False))
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**asked, stream=True)]
    assert "".join(pieces) == client.chat.completions.create(**asked).choices[0].message.content
    for index in range(4):
        first = client.responses.create(model="m", input=f"Hi {index}", max_output_tokens=16)
        client.responses.create(model="m", input="More", max_output_tokens=16, previous_response_id=first.id)
        assert client.responses.retrieve(first.id).id == first.id
    assert http.post("/v1/messages", json=asked).json()["type"] == "message"
    assert http.post("/v1/chat/completions", content=b"{").status_code == 400
    assert http.get("/v1/models", headers={"authorization": "Bearer wrong"}).status_code == 401
    assert "<title>" in http.get("/").text


def check_operations(http):
    before = stats(http)["models"][0]["generated_tokens"]
    endless = {"model": "m", "prompt": "Hi", "n": 64, "max_tokens": 400, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=endless) as stream:
        next(stream.iter_bytes())
    wait_for(lambda: not stats(http)["models"][0]["running"], "the abandoned request to end")
    report = stats(http)
    assert report["models"][0]["generated_tokens"] - before < 64 * 400
    assert report["requests"] == sum(each["requests"] for each in report["replicas"].values()) > 128
    families = {each.name: each for each in text_string_to_metric_families(http.get("/metrics").text)}
    assert {each.labels["replica"] for each in families["stoker_prompt_tokens"].samples} == set(report["replicas"])
    assert report["models"][0]["cache_idle_bytes"] and http.post("/v1/cache/flush").json() == {"flushed": ["m"]}
    assert not stats(http)["models"][0]["cache_idle_bytes"]


@contextmanager
def load(http, clients):
    """Every one of its requests must succeed."""
    done = threading.Event()

    def client(index):
        while not done.is_set():
            ask(http, [{"role": "user", "content": f"{index} busy"}], max_tokens=64)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, index) for index in range(clients)]
        try:
            yield
        finally:
            done.set()
        for each in running:
            each.result()


def check_a_kill_drops_nothing(http):
    before, served = set(stats(http)["replicas"]), stats(http)["requests"]
    with load(http, 4):
        wait_for(lambda: stats(http)["requests"] > served + 16, "the load")
        replica_processes()[0].kill()
        wait_for(lambda: len(now := set(stats(http)["replicas"])) == 2 and now != before, "a new replica")
    assert all(converse(http, "Afterwards")[0])


def test_replicas_are_added_under_load(cluster):
    with serving("--max-replicas=2", "--replica-load=1", f"--ray-address={cluster.address}") as http:
        assert len(stats(http)["replicas"]) == 1
        with load(http, 6):
            wait_for(lambda: len(stats(http)["replicas"]) == 2, "a second replica")
            wait_for(lambda: all(each["requests"] for each in stats(http)["replicas"].values()), "it to take work")


def test_a_model_that_cannot_load_gives_its_cause(cluster, tmp_path):
    asked = command("--port=0", f"--ray-address={cluster.address}", model=str(tmp_path))
    result = subprocess.run(asked, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "no model weights" in result.stderr.splitlines()[-1], result.stderr
    assert "Traceback" not in result.stderr


def test_the_fleet_deploys_there_and_survives_a_kill(cluster, tmp_path):
    with ControlProcess(tmp_path, ray_address=cluster.address) as fleet:
        name = fleet.submit(MODEL, "tiny", quant="none")
        assert fleet.deployed(name)["latencies"]
        answer = fleet.chat(name).json()["choices"]
        fleet.kill_and_restart()
        wait_for(lambda: fleet.chat(name).is_success, "the deployment")
        assert fleet.chat(name).json()["choices"] == answer
        wait_for(lambda: len(replica_processes()) == 1, "the old replica to end")
        check_an_outage_is_shown(fleet, name)
        fleet.command("teardown", name)
        assert fleet.settled(name)["status"] == "torndown"
        wait_for(lambda: not replica_processes(), "the replica to end")
        assert not os.listdir(os.path.expanduser("~/.cache/stoker/replicas"))


def check_an_outage_is_shown(fleet, name):
    [lock] = Path("~/.cache/stoker/replicas").expanduser().glob("*/lock")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # which the next replica waits for
        replica_processes()[0].kill()
        wait_for(lambda: "no replica is running" in str(fleet.record(name)["outage"]), "the outage")
        assert not fleet.record(name)["ready"] and fleet.chat(name).status_code == 503
    wait_for(lambda: fleet.record(name)["outage"] is None, "a new replica")
    assert fleet.chat(name).is_success


def test_a_private_cluster_ends_with_its_server():
    ours = set(psutil.Process().children(recursive=True))
    with serving("--replicas=2") as http:
        assert len(stats(http)["replicas"]) == 2 and all(converse(http, "Private")[0])
        started = set(psutil.Process().children(recursive=True)) - ours
        listening = [each for one in started for each in one.net_connections() if each.status == "LISTEN"]
        assert listening and not [each.laddr for each in listening if not each.laddr.ip.endswith("127.0.0.1")]
    assert not psutil.wait_procs(started, timeout=60)[1]
