"""Real processes over gloo, on an NVFP4 hybrid MoE. Each imports torch, so a test goes through a whole life."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import safetensors.torch

import stoker
from stoker.errors import EngineError
from tests.backends.parallel.processes import all_gone, eventually, family
from tests.checkpoint.quantized import mixed_qwen
from tests.checkpoint.quantized.test_mixed_qwen import write
from tests.cli.test_commands import run, started
from tests.process import serving
from tests.tiny import random_tokens

pytestmark = pytest.mark.slow

SETTINGS = {"device": "cpu", "kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "max_model_len": 512}
SETTINGS |= {"max_num_batched_tokens": 48, "max_num_seqs": 4}
SAMPLING = {"max_tokens": 6, "n": 2, "seed": 0, "temperature": 1.0, "logprobs": 0, "ignore_eos": True}
# The second resumes from the first's snapshot and from a copy of its last page, and `n` forks both.
PROMPTS = [random_tokens(70), random_tokens(69) + random_tokens(20, seed=1)]


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (SETTINGS | settings).items()]


def generated(llm):
    results = [llm.generate(prompt, **SAMPLING) for prompt in PROMPTS]
    assert results[1].cached_tokens == 69
    return [[step.logprob for step in choice.logprobs] for result in results for choice in result.choices]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write(folder, mixed_qwen.SMALL, decode=True)
    return folder


@pytest.fixture(scope="module")
def expected(model):
    with stoker.LLM(str(model), backend="torch", **SETTINGS) as llm:
        return generated(llm)


def test_three_ranks_match_one_and_survive_a_death_and_leave_nothing(model, expected):
    with serving(model, *flags(tensor_parallel_size=3)) as (url, server), ThreadPoolExecutor(1) as background:

        def complete(prompt):
            body = {"model": str(model), "prompt": prompt} | SAMPLING
            return httpx.post(f"{url}/v1/completions", json=body, timeout=120)

        def served():
            choices = [choice for prompt in PROMPTS for choice in complete(prompt).json()["choices"]]
            return [choice["logprobs"]["token_logprobs"] for choice in choices]

        def healthy():
            return httpx.get(f"{url}/health", timeout=120).is_success

        np.testing.assert_allclose(served(), expected, atol=1e-4)
        parent, *ranks = processes = family(server.pid)
        assert len(ranks) == 3
        assert not any("libtorch" in each.path for each in parent.memory_maps())
        listening = [c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}

        ranks[-1].suspend()  # so that the others are blocked in a collective when it dies
        reply = background.submit(complete, PROMPTS[0])
        with pytest.raises(TimeoutError):
            reply.result(1)
        ranks[-1].kill()
        assert reply.result(30).is_server_error
        assert "was killed" in reply.result().text
        assert not healthy()
        eventually(lambda: all_gone(ranks))

        eventually(healthy, 300)
        np.testing.assert_allclose(served(), expected, atol=1e-4)
        processes = family(server.pid)
        server.kill()
        eventually(lambda: all_gone(processes))


def test_a_stopped_rank_fails_its_request_and_is_killed(model):
    with serving(model, *flags(tensor_parallel_size=2)) as (url, server):
        _, *ranks = family(server.pid)
        ranks[-1].suspend()
        reply = httpx.post(f"{url}/v1/completions", json={"model": str(model), "prompt": PROMPTS[0]}, timeout=120)
        assert (reply.status_code, "rank 1 hung" in reply.text) == (503, True)
        eventually(lambda: all_gone(ranks))


def test_two_hosts_match_one_and_refuse_another_model_and_join_again(model, expected, tmp_path, caplog):
    other = shutil.copytree(model, tmp_path / "other")
    tensors = safetensors.torch.load_file(path := min(model.glob("*.safetensors")))
    tensors[next(name for name in tensors if name.endswith("input_layernorm.weight"))] *= 2
    safetensors.torch.save_file(tensors, other / path.name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = {"tensor_parallel_size": 2, "nnodes": 2, "master_port": probe.getsockname()[1]}

    with ThreadPoolExecutor(1) as background:
        loading = background.submit(stoker.LLM, str(model), **SETTINGS | hosts)
        refused = run("serve", str(other), *flags(**hosts, node_rank=1))
        smaller = flags(**hosts, node_rank=1, max_model_len=256, kv_cache_memory=32 << 20)
        with started("serve", str(model), *smaller, until="Ready") as (host, _):
            with loading.result() as llm:
                assert refused.returncode == 1
                assert "error: host 0 refused this host: the fingerprint" in refused.stderr
                engine = llm._model.engine
                assert engine.max_model_len == 256
                np.testing.assert_allclose(generated(llm), expected, atol=1e-4)

                psutil.Process(host.pid).children()[0].kill()  # while idle
                eventually(lambda: not engine.healthy)
                with pytest.raises(EngineError, match="rank 1 was lost"):
                    generated(llm)
                eventually(lambda: engine.healthy, 300)
                np.testing.assert_allclose(generated(llm), expected, atol=1e-4)
                processes = family(host.pid) + family(engine.pid)
            assert host.wait(120) == 0
    assert all_gone(processes)
    assert "Refused 127.0.0.1: the fingerprint" in caplog.text
