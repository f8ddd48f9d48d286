"""A token's logits do not depend on its company. Every comparison here is exact."""

import numpy as np
import pytest

from stoker import _native
from stoker.backends.runner import Sampling
from stoker.checkpoint.open import open_checkpoint
from stoker.engine.request import Request, SamplingParams
from stoker.engine.task import Task
from stoker.llm.assembly import new_core
from tests.engine.fake import finish
from tests.models.families import SMALL
from tests.support import SMOL
from tests.tiny import open_runner, random_tokens, run_alone, save_tiny

MODELS = {
    "float": ("llama", {}, {}),
    "q4_0": ("llama", {}, {"quant": "q4_0"}),
    "moe q8_0, f32 cache": ("granitemoe", {"num_local_experts": 6}, {"quant": "q8_0", "kv_cache_dtype": "f32"}),
    "q8 cache": ("llama", {"head_dim": 48}, {"kv_cache_dtype": "q8"}),
    "hybrid": ("qwen3_5_moe_text", SMALL["qwen3_5_moe_text"], {"quant": "q4_0"}),
    "windows and sinks": ("gpt_oss", SMALL["gpt_oss"] | {"sliding_window": 300}, {}),
    "real": (None, {}, {"quant": "q4_0"}),
}
LENGTH = 530  # into a third span of attention
PROMPT = random_tokens(LENGTH)


class Model:
    def __init__(self, path, settings):
        self.path, self.settings = str(path), settings
        self.tokenizer = open_checkpoint(self.path).load_tokenizer()
        self.runner = self.open()[1]
        self.logits = run_alone(self.runner, PROMPT)

    def open(self, **settings):
        return open_runner(self.path, **self.settings | settings)

    def serve(self, *waves, **settings):
        """Runs each list of (prompt, params) together, and checks every row of logits that is sampled from."""
        _, runner, placement = self.open(**settings)
        core, seen, results, read = new_core(runner, placement), {}, [], runner._sampler.read

        def spy(logits, readouts):
            for row, readout in zip(logits, readouts, strict=True):
                assert isinstance(readout.choice, Sampling)
                seen[readout.choice.uniform] = row.copy()
            return read(logits, readouts)

        runner._sampler.read = spy
        for wave in waves:
            for prompt, params in wave:
                results.append(events := [])
                params = SamplingParams(temperature=1.0, ignore_eos=True, **params)
                core.add(Task(Request(str(len(results)), prompt, params), events.append, {}, self.tokenizer, 2048))
            finish(core)
        return seen, results, core


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, config, settings = MODELS[request.param]
    folder = tmp_path_factory.mktemp("model")
    if family:
        save_tiny(folder, family, **config)
    return Model(folder if family else SMOL, settings)


SUBJECT = PROMPT[:505], {"seed": 1, "max_tokens": 12, "n": 3}


@pytest.fixture(scope="module")
def alone(model):
    """One sequence at a time, with nothing reused."""
    seen, _, _ = model.serve([SUBJECT], max_num_seqs=1, prefix_cache=False)
    assert len(seen) == 36
    assert np.array_equal(next(iter(seen.values())), model.logits[504])
    return seen


def assert_same(seen, alone):
    for draw, logits in alone.items():
        assert np.array_equal(seen[draw], logits)


@pytest.mark.parametrize("size", [1, 7, 100])
def test_chunk_sizes(model, size):
    length = 270 if size == 1 else LENGTH
    assert np.array_equal(run_alone(model.runner, PROMPT[:length], size), model.logits[:length])


@pytest.mark.parametrize("threads", [1, 5])
def test_thread_counts(model, threads):
    assert np.array_equal(run_alone(model.open(threads=threads)[1], PROMPT), model.logits)


def test_64_threads_that_wait_their_turn_for_a_core(model):
    assert np.array_equal(run_alone(model.open(threads=64)[1], PROMPT[:42], 40), model.logits[:42])


def test_instruction_sets(model):
    length = 8 if model.path == SMOL else 300
    for isa in _native.instruction_sets():
        assert np.array_equal(run_alone(model.open(isa=isa)[1], PROMPT[:length]), model.logits[:length])


def test_in_a_batch(model, alone):
    others = [(random_tokens(3 + 20 * seed, seed), {"seed": seed, "max_tokens": 25}) for seed in range(2, 6)]
    assert_same(model.serve([*others[:2], SUBJECT, *others[2:]], max_num_batched_tokens=200)[0], alone)


def test_from_the_cache(model, alone):
    # The second prompt that diverges here leaves a snapshot, for a model that needs one.
    earlier = [[(PROMPT[:491] + [PROMPT[491] ^ flip] * 20, {"seed": 2, "max_tokens": 2})] for flip in (1, 2)]
    seen, results, _ = model.serve(*earlier, [SUBJECT])
    assert results[-1][0].cached_tokens == 491
    assert_same(seen, alone)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_after_preemption(model, alone, prefix_cache):
    layout = model.runner.layout
    room = layout.peak_bytes(540, 16) + layout.page_bytes[0] + layout.state_bytes
    seen, _, core = model.serve([SUBJECT], kv_cache_memory=room, prefix_cache=prefix_cache, max_num_batched_tokens=16)
    assert core.scheduler.preemptions > 0
    assert_same(seen, alone)
