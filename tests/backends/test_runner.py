import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker import _native
from stoker.backends.runner import Chunk
from tests.tiny import VOCAB, open_runner, random_tokens, run_alone, save_tiny

TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_tiny(folder), open_runner(folder, kv_cache_dtype="f32")[1]


def run(runner, tokens=TOKENS, **fields):
    (logits,) = runner.logits([Chunk(tokens, **{"position": 0, "tables": [[0, 1]]} | fields)], range(len(tokens)))
    return logits.copy()


def oracle(model, **inputs):
    with torch.no_grad():
        return model(torch.tensor([TOKENS]), **inputs).logits[0].numpy()


def test_embeddings_can_stand_for_tokens(tiny):
    model, runner = tiny
    rows = model.get_input_embeddings().weight.detach().numpy()[TOKENS[5:9]]
    assert np.array_equal(run(runner, TOKENS[:5] + [-1] * 4 + TOKENS[9:], embeddings=rows), run_alone(runner, TOKENS))


def test_a_chunk_can_see_all_of_itself(tiny):
    model, runner = tiny
    expected = oracle(model, attention_mask=torch.zeros(1, 1, 40, 40))
    np.testing.assert_allclose(run(runner, causal=False), expected, atol=1e-4)


def test_rope_positions_can_differ_from_places(tiny):
    model, runner = tiny
    positions = np.arange(40, dtype=np.int32) * 3
    expected = oracle(model, position_ids=torch.tensor(positions)[None].long(), attention_mask=torch.ones(1, 40))
    np.testing.assert_allclose(run(runner, rope_positions=np.tile(positions, (3, 1))), expected, atol=1e-4)


def test_stale_pages_are_never_read(tiny):
    runner = tiny[1]
    expected = run(runner)
    runner.pools[0].slots[:2] = 0xFF  # NaN
    assert np.array_equal(run(runner), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [VOCAB]}, "vocabulary"),
        ({"tables": [[0, 10**9]]}, "page"),
        ({"tables": [[0]]}, "page"),
        ({"tokens": [1] * 513, "tables": [range(17)]}, "too large"),
        ({"position": -1}, "position"),
    ],
)
def test_a_bad_batch_is_refused_before_memory_is_touched(tiny, fields, message):
    with pytest.raises(ValueError, match=message):
        run(tiny[1], **fields)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's thread states")
def test_idle_workers_sleep():
    before = set(os.listdir("/proc/self/task"))
    pool = _native.ThreadPool(4)
    workers = set(os.listdir("/proc/self/task")) - before
    _native.sample(pool, "portable", np.zeros((64, 8), np.float32), np.zeros((64, 5)), False)
    assert len(workers) == 3
    for _ in range(1000):
        if all("S (sleeping)" in Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers):
            return
        time.sleep(0.01)
    pytest.fail("a worker is still spinning")


def test_the_int8_cache_is_near_the_exact_one_in_little_more_than_half_of_fp16s_room(tmp_path):
    save_tiny(tmp_path, head_dim=128)
    exact, half, small = (open_runner(tmp_path, kv_cache_dtype=kind)[1] for kind in ("f32", "f16", "q8"))
    expected = run_alone(exact, random_tokens(300))
    assert 0 < np.abs(run_alone(small, random_tokens(300)) - expected).mean() < 0.02 * expected.std()
    assert small.layout.page_bytes[0] < 0.6 * half.layout.page_bytes[0]
