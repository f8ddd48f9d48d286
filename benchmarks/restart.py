"""The time to a long prompt's first token, on a new server and after a restart with the cache on disk.

python benchmarks/restart.py MODEL [FLAGS OF stoker serve]
"""

import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from stoker.system.files import drop_from_cache

TOKENS, RESTARTS = 12_000, 3


def first_token(cache: str, prompt: list[int]) -> tuple[float, int, object]:
    """Its seconds, the tokens that were cached, and its logprobs."""
    for path in Path(cache).glob("stoker/prefixes/*"):  # so that it is read from the disk itself
        with path.open("rb") as file:
            drop_from_cache(file.fileno(), 0, 0)
    command = [sys.executable, "-m", "stoker", "serve", *sys.argv[1:], "--port=0"]
    with subprocess.Popen(
        command, env=os.environ | {"XDG_CACHE_HOME": cache}, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            assert run.stderr
            url = next(found[0] for line in run.stderr if (found := re.search(r"http://[\d.:]+", line)))
            body = {"prompt": prompt, "max_tokens": 1, "logprobs": 5, "seed": 0}
            with httpx.Client(timeout=None, trust_env=False) as client:
                began = time.perf_counter()
                reply = client.post(f"{url}/v1/completions", json=body).raise_for_status().json()
                seconds = time.perf_counter() - began
        finally:
            run.terminate()
            run.communicate()
    return seconds, reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]


def main() -> None:
    prompt = random.Random(0).choices(range(20, 256), k=TOKENS)
    with tempfile.TemporaryDirectory() as cache:
        cold, _, expected = first_token(cache, prompt)
        times, cached, logprobs = zip(*(first_token(cache, prompt) for _ in range(RESTARTS)), strict=True)
    warm, same = statistics.median(times), all(each == expected for each in logprobs)
    print(f"{cold:.1f} s, then {warm:.2f} s ({min(times):.2f} to {max(times):.2f}), or {cold / warm:.0f} times sooner")
    print(f"{min(cached)} tokens were cached, and the logprobs were {'the same' if same else 'OTHERS'}")


if __name__ == "__main__":
    main()
