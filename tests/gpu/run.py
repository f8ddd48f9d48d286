"""Everything that a card should run, most important first, and then the timings. It needs no network.

Each result is a line of JSON. A run ends within its `--minutes`, and the next goes on from there. The exit status is 0
when all has passed, 1 if anything has failed, and 2 if there is more to do. With no card, it rehearses on the CPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from stoker.planning.hardware import probe

ROOT = Path(__file__).parents[2]
TORCH = "tests/backends/torch"
SUITES = [
    f"{TORCH}/test_kernels.py",
    f"{TORCH}/test_sampling.py",
    f"{TORCH}/test_parity.py",
    "tests/llm/embedding/test_devices.py",
    "tests/chat/images/test_results.py",
    f"{TORCH}/test_on_a_card.py",
    f"{TORCH}/test_first_start.py",
    f"{TORCH}/test_overlap.py",
    "tests/gpu/test_server.py",
]
TIMINGS = ["dense", "server", "decision", "mixture", "threads"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]


class Results:
    def __init__(self, path):
        self.path = path.resolve()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A run that was killed may have left half a line.
        text = self.path.read_text() if self.path.exists() else ""
        self.path.write_text(text[: text.rfind("\n") + 1])

    def outcomes(self):
        """The latest of each."""
        lines = self.path.read_text().split("\n")[:-1]
        return {each["name"]: each["outcome"] for each in map(json.loads, lines)}

    def add(self, name, outcome, **fields):
        with self.path.open("a") as file:
            print(json.dumps({"name": name, "outcome": outcome, "time": round(time.time()), **fields}), file=file)


def run_until(deadline, commands, log, **variables):
    """Side by side. Each one's exit status, or None if its time ran out."""
    options = {"cwd": ROOT, "env": os.environ | variables, "stdout": log, "stderr": log, "start_new_session": True}
    processes = [subprocess.Popen(command, **options) for command in commands]
    try:
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(deadline - time.monotonic())
        return [process.poll() for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_tests(names, results, deadline, workers, log):
    """A test that kills its process fails, and the rest go on in a new one."""
    while names and time.monotonic() < deadline:
        shares, before = [names[first::workers] for first in range(min(workers, len(names)))], results.outcomes()
        for name in (name for name in names if before.get(name, "pending") != "pending"):
            results.add(name, "pending")
        commands = [[*PYTEST, *share] for share in shares]
        statuses = run_until(deadline, commands, log, GPU_RESULTS=str(results.path), OMP_NUM_THREADS="1")
        done = {name for name, outcome in results.outcomes().items() if outcome != "pending"}
        for share, status in zip(shares, statuses, strict=True):
            if status is not None and (culprit := next((name for name in share if name not in done), None)):
                results.add(culprit, "failed", why=f"its process ended with status {status}; see {log.name}")
                done.add(culprit)
        names = [name for name in names if name not in done]


def run_timing(name, results, deadline, log):
    figures = results.path.with_suffix(".figures")
    command = [sys.executable, "benchmarks/gpu.py", name.removeprefix("timing "), "--output", figures]
    if (status := run_until(deadline, [command], log)[0]) == 0:
        results.add(name, "passed", figures=json.loads(figures.read_text()))
        figures.unlink()
    elif status is not None:
        results.add(name, "failed", why=f"it ended with status {status}; see {log.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, help="default: build/gpu.jsonl, or build/rehearsal.jsonl")
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the names of tests and timings")
    parser.add_argument("--retry", action="store_true", help="also run again what has failed")
    arguments = parser.parse_args()
    deadline, machine = time.monotonic() + 60 * arguments.minutes, probe()
    results = Results(arguments.results or ROOT / "build" / ("gpu.jsonl" if machine.gpus else "rehearsal.jsonl"))
    print(f"On {machine.gpus[0].name if machine.gpus else 'the CPU, as a rehearsal'}; results go to {results.path}")

    listed = subprocess.run([*PYTEST, "--collect-only", *SUITES], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        sys.exit(listed.stdout[-4000:] + listed.stderr[-4000:])
    names = [line for line in listed.stdout.splitlines() if "::" in line] + [f"timing {name}" for name in TIMINGS]
    names, known = [name for name in names if re.search(arguments.only, name)], results.outcomes()
    due = [name for name in names if known.get(name, "pending") in ("pending", "failed" * arguments.retry)]
    # Compiling takes most of the tests' time, and one core. Timings run alone.
    room = [machine.cores, machine.ram // (4 << 30), *(gpu.free // (4 << 30) for gpu in machine.gpus[:1])]
    with results.path.with_suffix(".log").open("a") as log:
        run_tests([name for name in due if "::" in name], results, deadline, max(1, min(room)), log)
        for name in due:
            if "::" not in name and time.monotonic() < deadline:
                run_timing(name, results, deadline, log)

    known = results.outcomes()
    counts = Counter(known.get(name, "pending") for name in names)
    print(*(f"FAILED {name}\n" for name in names if known.get(name) == "failed"), sep="", end="")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    if counts["pending"]:
        print(f"{counts['pending']} are left; run this again to go on")
    sys.exit(1 if counts["failed"] else 2 if counts["pending"] else 0)


if __name__ == "__main__":
    main()
