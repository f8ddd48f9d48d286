"""The server's processor time for a usual request and for one of ten times the size, and its peak memory.

python -m tests.stress.scaling
"""

import random
import tempfile
from pathlib import Path

import psutil

from tests.process import memory
from tests.stress.mixed_work import words
from tests.stress.rig import BASE, ask, tiny_server
from tests.stress.test_limits import CHAT, DECIDE, NOUL, TEXT, tools

ROUNDS, _RNG = 3, random.Random(0)


def chat(count):
    return {"messages": [{"role": "user", "content": words(_RNG, 200)} for _ in range(count)]}


def schema(count):
    return {"type": "object", "properties": {words(_RNG, 12): {"type": "integer"} for _ in range(count)}}


# Long prompts go to /tokenize, since attention is quadratic by nature.
JOBS = {
    "messages": ("/tokenize", 200, chat),
    "tools": ("/tokenize", 100, lambda count: chat(1) | {"tools": tools(count)}),
    "samples": (CHAT, 12, lambda count: chat(1) | {"n": count, "max_tokens": 16, "ignore_eos": True}),
    "stop strings": (TEXT, 6, lambda count: {"prompt": "a", "max_tokens": 99, "stop": ["a" * 1024] * count}),
    "properties": (TEXT, 100, lambda count: {"prompt": "a", "json_schema": schema(count)}),
    "prompts": (TEXT, 100, lambda count: {"prompt": [words(_RNG, 8) for _ in range(count)], "max_tokens": 1}),
    "questions": (DECIDE, 20, lambda count: {"state": words(_RNG, 99), "questions": dict.fromkeys(range(count), NOUL)}),
}


def main():
    with tempfile.TemporaryDirectory() as folder, tiny_server(Path(folder), "--disk-cache=0") as (address, server):
        process = psutil.Process(server.pid)

        def cost(path, body, count):
            def used():
                return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))

            assert ask(address, path, {"model": BASE} | body(count))[0] == 200
            before = used()
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # forgets the peak
            resident = memory(server, "VmRSS")
            for _ in range(ROUNDS):
                ask(address, path, {"model": BASE} | body(count))
            return (used() - before) / ROUNDS, (memory(server, "VmHWM") - resident) >> 20

        for name, (path, usual, body) in JOBS.items():
            (small, _), (large, peak) = cost(path, body, usual), cost(path, body, 10 * usual)
            print(f"{usual} and {10 * usual} {name}: {small:.3f} and {large:.3f} s, {large / small:.1f}x; +{peak} MiB")


if __name__ == "__main__":
    main()
