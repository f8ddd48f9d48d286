"""Mixed work from many clients, on a cache that is far too small for them.

python -m tests.stress.soak [--minutes 20] [--clients 64]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.process import memory
from tests.stress.mixed_work import essence, invent, words
from tests.stress.rig import PATIENCE, ask, sent, tiny_server

FLAGS = "--kv-cache-memory=2MiB", "--prefix-cache-memory=1MiB", "--max-num-seqs=24", "--max-num-batched-tokens=128"
MOST_HEALTH_SECONDS, MOST_GROWTH = 0.2, 0.05


@dataclass
class Findings:
    faults: list = field(default_factory=list)
    events: list = field(default_factory=list)
    seconds: defaultdict = field(default_factory=lambda: defaultdict(list))  # by kind of work
    resident: list = field(default_factory=list)
    health: list = field(default_factory=list)
    stats: dict = field(default_factory=dict)

    @property
    def growth(self):
        """From the second quarter of the run to the last."""
        quarter = len(self.resident) // 4
        return statistics.median(self.resident[-quarter:]) / statistics.median(self.resident[quarter : 2 * quarter]) - 1


def answer(address, work, pause=0.0):
    """None if the queue was full."""
    with sent(address, work.path, work.body) as connection:
        response, data = connection.getresponse(), b""
        if response.status == 429:
            time.sleep(int(response.headers["retry-after"]))
            return None
        while pause and len(data) < 4096 and (piece := response.read(256)):
            data += piece
            time.sleep(pause)
        data += response.read()
        assert response.status == 200, f"{response.status} {data[:300]!r}"
        return essence(work, data)


def walk_away(address, work, rng):
    """Under this load, leaving at once finds it queued, and leaving after a while finds it anywhere."""
    when = rng.choice(["at once", "after a while", *["in decode"] * bool(work.body.get("stream"))])
    with sent(address, work.path, work.body) as connection:
        if when == "in decode":
            connection.getresponse().read(600)
        else:
            time.sleep(0.01 if when == "at once" else rng.uniform(0, 3))
    return f"left {when}"


def client(address, known, openings, rng, done, findings):
    while not done.is_set():
        work, expected = rng.choice(known) if rng.random() < 0.6 else (invent(rng, openings), None)
        manner, began = rng.random(), time.perf_counter()
        try:
            if manner < 0.2:
                findings.events.append(walk_away(address, work, rng))
            elif (found := answer(address, work, 0.2 * (manner < 0.3))) is None:
                findings.events.append("refused with 429")
            else:
                assert expected in (None, found), "the answer differs from the idle server's"
                findings.events.append("compared" if expected else "new")
                if manner >= 0.3:
                    findings.seconds[work.kind].append(time.perf_counter() - began)
        except Exception as error:
            findings.faults.append(f"{work.kind}: {error!r}")


def settled_stats(address):
    """Once nothing runs and the cache is flushed, whatever it still holds has leaked."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        [model] = ask(address, "/v1/stats")[1]["models"]
        if not model["running"] and not model["waiting"]:
            break
        time.sleep(0.2)
    ask(address, "/v1/cache/flush", {})
    return ask(address, "/v1/stats")[1]


def soak(folder, seconds, clients=64, catalogue=300):
    rng, findings, done = random.Random(0), Findings(), threading.Event()
    openings = [words(rng, 600) for _ in range(6)]
    with tiny_server(folder, *FLAGS, f"--max-requests={clients * 7 // 8}") as (address, server):
        known = [(work, answer(address, work)) for work in (invent(rng, openings) for _ in range(catalogue))]
        watch = [sys.executable, Path(__file__).with_name("health_watch.py"), address]
        with (
            subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher,
            ThreadPoolExecutor(clients) as pool,
        ):
            try:
                for index in range(clients):
                    pool.submit(client, address, known, openings, random.Random(index + 1), done, findings)
                for _ in range(100):
                    time.sleep(seconds / 100)
                    findings.resident.append(memory(server, "VmRSS"))
            finally:
                done.set()
            findings.health = json.loads(watcher.communicate()[0])
        findings.stats = settled_stats(address)
    [model] = findings.stats["models"]
    left = {name: model[name] for name in ("running", "waiting", "cache_used_bytes")}
    findings.faults += [f"{name} is {count} at the end" for name, count in left.items() if count]
    findings.faults += ["the server counted a 5xx"] * bool(findings.stats["failures"])
    return findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        findings = soak(Path(folder), 60 * options.minutes, options.clients)
    health, [model] = sorted(findings.health), findings.stats["models"]
    print(f"Requests  {len(findings.events)}: {dict(Counter(findings.events))}")
    print(f"Engine    {model['generated_tokens']} tokens generated, {model['preemptions']} preemptions")
    print(f"Memory    {findings.growth:+.1%} after warm-up; MiB: {[each >> 20 for each in findings.resident[9::10]]}")
    print(
        f"/health   99% within {1000 * health[len(health) * 99 // 100]:.0f} ms, all within {1000 * health[-1]:.0f} ms"
    )
    for kind, seconds in sorted(findings.seconds.items()):
        print(f"{kind:<10}median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s")
    findings.faults += ["memory grew"] * (findings.growth > MOST_GROWTH)
    findings.faults += ["/health was slow"] * (health[-1] > MOST_HEALTH_SECONDS)
    for fault, count in Counter(findings.faults).most_common(20):
        print(f"FAULT     {fault} ({count} times)")
    sys.exit(bool(findings.faults))


if __name__ == "__main__":
    main()
