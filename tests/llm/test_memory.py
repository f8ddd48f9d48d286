import sys
import time

import httpx
import pytest

from stoker.config import Config
from stoker.graph.cache import CacheMap
from stoker.llm.bundle import open_program
from tests.process import memory, serving
from tests.support import GRANITE, SMOL
from tests.tiny import random_tokens

MIB = 1 << 20
IDLE = 32 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "quant"), [(SMOL, "q4_0"), pytest.param(GRANITE, None, marks=pytest.mark.slow)])
def test_resident_memory_is_weights_and_pages_in_use(name, quant):
    program = open_program(Config(model=name, quant=quant))[1]
    layout, weights = CacheMap(program, "f16").layout, program.weight_bytes().total()
    in_use = (layout.pages(900) + 4) * layout.page_bytes[0]
    flags = ["--prefix-cache-memory", str(IDLE), *(["--quant", quant] if quant else [])]
    with serving(name, *flags) as (url, process):
        resident = []
        for seed in range(6):
            body = {"model": name, "prompt": random_tokens(900, seed), "max_tokens": 4, "n": 4}
            httpx.post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status()
            # A reply is sent just before the pages beyond the idle budget are given back.
            while httpx.get(f"{url}/v1/stats").json()["models"][0]["cache_used_bytes"] > IDLE:
                time.sleep(0.05)
            resident.append(memory(process, "VmRSS"))
        overhead = memory(process, "VmHWM") - weights - in_use - IDLE
    print(f"\n{name}: {overhead / MIB:.0f} MiB at the peak, beside {weights / MIB:.0f} MiB of weights and the cache")
    assert overhead < 250 * MIB
    assert resident[-1] - resident[2] < 8 * MIB
