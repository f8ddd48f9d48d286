"""Mixed work from many clients, on a cache that is far too small for them, while faults are injected from a seed.

python -m tests.stress.soak [--minutes 20] [--clients 64] [--seed 0]
"""

import argparse
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

from stoker.config import ServerConfig
from stoker.llm.bundle import open_bundle
from stoker.planning.devices import find_hardware
from stoker.planning.sharing import share_out
from tests.chat.images.towers import data_url, picture, save_qwen
from tests.process import memory
from tests.stress import faults
from tests.stress.capped import ENGINE, MOST_BYTES, RANK, RENDERER, TOWER, capped_server
from tests.stress.clients import Findings, Injection, answer, mixed_client, repeating_client, uncached, wait_until
from tests.stress.faults import CHAT, GREETINGS, LARGE, LONG_STREAM, SMALL, TEXT
from tests.stress.mixed_work import Work, invent, words
from tests.stress.rig import ADAPTER, BASE, ask, save_hybrid, sent
from tests.tiny import save_tiny

MIB = 1 << 20
SETTINGS = {
    "kv_cache_memory": 2 * MIB,
    "prefix_cache_memory": MIB,
    "max_num_seqs": 24,
    "max_num_batched_tokens": 128,
}
# On a CPU only these give the engine and the tower processes of their own. On the torch back end an answer depends on
# its batch, so sequences run one at a time.
SPLIT_FLAGS = (
    "--device=cpu",
    "--backend=torch",
    "--tensor-parallel-size=2",
    "--max-num-seqs=1",
    "--kv-cache-memory=8MiB",
)
MOST_HEALTH_SECONDS, MOST_GROWTH = 0.2, 0.05
SIGNALS = {"stopped": signal.SIGSTOP, "killed": signal.SIGKILL}


class Soak:
    """Every kind of fault is injected once without a pause, however long that takes, and then until the time is up."""

    def __init__(self, folder, seconds, *, seed=0, clients=64, catalogue=300, scale=1.0):
        """`scale` multiplies the size of the bursts."""
        self.folder, self.seconds, self.seed = folder, seconds, seed
        self.clients, self.catalogue, self.scale = clients, catalogue, scale
        self.findings, self.time_up = Findings(), threading.Event()

    def run(self):
        with ThreadPoolExecutor(1) as beside:
            split = beside.submit(self._split_servers, save_qwen(self.folder / "seeing").folder)
            try:
                self._crowded_server()
            finally:
                self.time_up.set()
            split.result()
        return self.findings

    def _random(self, purpose):
        return random.Random(f"{self.seed} {purpose}")

    def _crowded_server(self):
        """Three models under one budget, with all the clients and their faults."""
        rng, findings = self._random("work"), self.findings
        openings = [words(rng, 600) for _ in range(6)]
        with self._serving(*save_crowd(self.folder), f"--max-requests={self.clients * 7 // 8}") as server:
            idle = partial(answer, server.address)
            greetings = {name: idle(work) for name, work in GREETINGS.items()}
            huge, sizes, lengths = faults.huge_reply(self.scale), self._random("sizes"), self._random("lengths")
            known = [(work, idle(work)) for work in (invent(rng, openings) for _ in range(self.catalogue))]
            renderers = _signals(server, "renderer", RENDERER, GREETINGS[SMALL], greetings[SMALL])
            bursts = {
                "burst of CSV": partial(faults.send_csv, server, lengths, self.scale),
                "huge reply": partial(faults.ask_for_huge_replies, server, lengths, huge, idle(huge)),
            }
            others = {
                "stalled reader": partial(faults.stall_reader, server, idle(LONG_STREAM)),
                "idle connections": partial(faults.hold_idle_connections, server, sizes, greetings[SMALL]),
                "model swap": partial(faults.swap_models, server, sizes, greetings),
                "shrunk cache": partial(faults.shrink_cache, server, sizes),
            }
            clients = [partial(mixed_client, server, known, openings, self._random(n)) for n in range(self.clients)]
            with self._under_load(server, clients), ThreadPoolExecutor(3) as threads:
                for lane, most_pause in ((renderers, 90), (bursts, 120), (others, 30)):
                    threads.submit(self._keep_injecting, server, lane, most_pause)
                try:
                    for _ in range(100):
                        time.sleep(self.seconds / 100)
                        assert server.process.poll() is None, (
                            f"the server ended with status {server.process.returncode}"
                        )
                        findings.resident.append(memory(server.process, "VmRSS"))
                finally:
                    self.time_up.set()
            findings.stats = self._check_settled(server)
            self._terminate(server, GREETINGS[SMALL])

    def _split_servers(self, model):
        """One after another, since a server restarts its engine only three times in ten minutes."""
        rng = self._random("split")
        seeded = {"model": str(model), "seed": 0, "temperature": 1.0, "max_tokens": 4, "logprobs": 1}
        parts = [{"type": "image_url", "image_url": {"url": data_url(picture(48, 48))}}]
        text = Work("split text", TEXT, seeded | {"prompt": "Hello"})
        image = Work("image", CHAT, seeded | {"messages": [{"role": "user", "content": parts}], "logprobs": True})
        for name, role in cycle([("engine", ENGINE), ("rank", RANK)]):
            with self._serving(model, *SPLIT_FLAGS) as server:
                known = [(work, answer(server.address, uncached(work))) for work in (text, image)]
                lanes = _signals(server, name, role, *known[0]), _signals(server, "tower", TOWER, *known[1])
                clients = [partial(repeating_client, server, *pair) for pair in known]
                with self._under_load(server, clients), ThreadPoolExecutor(2) as threads:
                    order = rng.random()  # the same in both, so that the two restarts overlap
                    for lane in lanes:
                        threads.submit(self._inject_each, server, lane, random.Random(order))
                self._check_settled(server)
                self._terminate(server, rng.choice([text, image]))
            if self.time_up.wait(rng.uniform(60, 120)):
                return

    @contextmanager
    def _serving(self, *arguments):
        with capped_server(*arguments) as server, self.findings.checking("a server"):
            self.findings.servers.append(server)
            try:
                yield server
            finally:
                self.findings.failures += ["a server passed its cap on memory"] * (server.peak > MOST_BYTES)
                self.findings.failures += ["a process was killed for memory"] * server.kills_for_memory

    @contextmanager
    def _under_load(self, server, clients):
        findings, done = self.findings, threading.Event()
        watch = [sys.executable, Path(__file__).with_name("health_watch.py"), server.address]
        with (
            subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher,
            ThreadPoolExecutor(len(clients)) as threads,
        ):
            try:
                for client in clients:
                    threads.submit(client, done, findings)
                yield
            finally:
                done.set()
            checks = json.loads(watcher.communicate()[0])
        findings.health += checks
        for began, seconds, status in checks:
            if status != 200 and not (status == 503 and findings.in_outage(server, began, began + seconds)):
                findings.failures.append(f"/health gave {status}")

    def _inject_each(self, server, lane, rng, most_pause=0):
        for kind in rng.sample(list(lane), len(lane)):
            if server.process.poll() is not None or (most_pause and self.time_up.wait(rng.uniform(0, most_pause))):
                return
            with self._injecting(kind, server):
                lane[kind]()

    def _keep_injecting(self, server, lane, most_pause):
        rng = self._random(list(lane))
        self._inject_each(server, lane, rng)
        while not self.time_up.is_set() and server.process.poll() is None:
            self._inject_each(server, lane, rng, most_pause)

    @contextmanager
    def _injecting(self, kind, server):
        injection = Injection(kind, server if kind.startswith(tuple(SIGNALS)) else None, time.monotonic())
        self.findings.injections.append(injection)
        with self.findings.checking(kind, server):
            yield
        injection.ended = time.monotonic()
        seconds, failures = injection.ended - injection.began, len(self.findings.failures)
        print(f"soak: {kind}, over in {seconds:.1f} s; {failures} failures so far", file=sys.stderr)

    def _check_settled(self, server):
        """Once nothing runs and the caches are flushed, whatever they still hold has leaked. Returns the stats."""

        def total(*names):
            return sum(model[name] for model in ask(server.address, "/v1/stats")[1]["models"] for name in names)

        with self.findings.checking("at the end"):
            wait_until(lambda: not total("running", "waiting", "awaiting_load"), "the last requests")
            ask(server.address, "/v1/cache/flush", {})
            wait_until(lambda: not total("cache_used_bytes"), "the caches to empty")
            with sent(server.address, "/metrics") as connection:  # it also counts clients that had left
                statuses = set(re.findall(r'status="(5\d\d)"', connection.getresponse().read().decode()))
            assert statuses <= {"503"}, f"the server counted {statuses}"
        return ask(server.address, "/v1/stats")[1]

    def _terminate(self, server, work):
        server.peak = max(server.peak, memory(server.process, "VmHWM"))
        with self._injecting("SIGTERM with children stopped", server):
            self.findings.endings.append(faults.terminate_with_children_stopped(server, work))


def _signals(server, name, role, work, expected):
    return {
        f"{verb} {name}": partial(faults.signal_children, server, role, number, work, expected)
        for verb, number in SIGNALS.items()
    }


def save_crowd(folder):
    """Returns the arguments that serve the hybrid and two more models, with room for one cache among them."""
    base, *names = save_hybrid(folder)
    save_tiny(folder / SMALL)
    save_tiny(folder / LARGE, "qwen2", intermediate_size=1280)
    others = tuple(f"{name}={folder / name}" for name in (SMALL, LARGE))
    adapter = (f"{ADAPTER}={folder / ADAPTER}",)
    config = ServerConfig(
        model=str(base), served_model_name=BASE, lora=adapter, extra_model=others, device="cpu", threads=1, **SETTINGS
    )
    outlines = [open_bundle(each, quiet=True).outline for each in config.each_model()]
    hybrid, small, large = (each.total - each.elastic for each in share_out(outlines, find_hardware(config), None))
    assert small + config.kv_cache_memory < large <= hybrid + small, (hybrid, small, large)
    settings = SETTINGS | {"device": "cpu", "memory_budget": hybrid + small + config.kv_cache_memory}
    return base, *others, *names, *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())


def report(findings):
    """Prints the figures, and adds the failures that only a long run on a quiet machine can show."""
    models, resident, quarter = findings.stats["models"], findings.resident, len(findings.resident) // 4
    growth = min(resident[-quarter:]) / min(resident[quarter : 2 * quarter]) - 1  # the least, since bursts come and go
    health = sorted(seconds for _, seconds, _ in findings.health)
    calm = max((s for began, s, _ in findings.health if not findings.injected_during(began, began + s)), default=0)
    tokens, preemptions, loads = (sum(m[n] for m in models) for n in ("generated_tokens", "preemptions", "loads"))
    cap = "in a cgroup" if all(each.cgroup for each in findings.servers) else "with no cgroup"
    print(f"Requests  {len(findings.events)}: {dict(Counter(findings.events))}")
    print(f"Engine    {tokens} tokens generated, {preemptions} preemptions, {loads} loads")
    print(f"Memory    {growth:+.1%} after warm-up; MiB: {[each >> 20 for each in resident[9::10]]}")
    print(f"Peaks     MiB of each server with its children, {cap}: {[each.peak >> 20 for each in findings.servers]}")
    print(
        f"/health   99% within {1000 * health[len(health) * 99 // 100]:.0f} ms, all within {1000 * health[-1]:.0f} ms,"
        f" and between faults within {1000 * calm:.0f} ms"
    )
    print(f"SIGTERM   ended each server within {max(findings.endings, default=float('nan')):.1f} s")
    for kind, seconds in sorted(findings.seconds.items()):
        print(f"{kind:<10}median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s")
    for kind in sorted({each.kind for each in findings.injections}):
        seconds = [each.ended - each.began for each in findings.injections if each.kind == kind]
        print(f"Injected  {len(seconds):3} {kind}, over within {max(seconds):.1f} s")
    findings.failures += ["memory grew"] * (growth > MOST_GROWTH)
    findings.failures += ["/health was slow"] * (calm > MOST_HEALTH_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # not the user's cache on disk
        findings = Soak(Path(folder), 60 * options.minutes, seed=options.seed, clients=options.clients).run()
    if findings.stats:
        report(findings)
    for failure, count in Counter(findings.failures).most_common(20):
        print(f"FAILED    {failure} ({count} times)")
    sys.exit(bool(findings.failures))


if __name__ == "__main__":
    main()
