"""Probes and media on real runners, against transformers."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker.config import Config
from stoker.engine.request import Media, Probe, Request, SamplingParams
from stoker.errors import EngineError, RequestError
from stoker.graph.program import Program
from stoker.llm import bundle as opening
from stoker.llm.job import Job
from stoker.llm.loading import load_model
from tests.lora import save_adapter
from tests.models.families import SMALL
from tests.tiny import open_runner, random_tokens, run_alone, save_tiny

READ = SamplingParams(max_tokens=0)
TOKENS, LABELS = random_tokens(90), [200, 3, 4, 257, 3]
SETTINGS = {"kv_cache_dtype": "f32", "kv_cache_memory": 64 << 20, "threads": 1, "max_num_batched_tokens": 40}
BACK_ENDS = {
    "native": {},
    "torch": {"backend": "torch"},
    "two ranks in a child": {"tensor_parallel_size": 2},
}
ON_EACH = [pytest.param(name, marks=[pytest.mark.slow] * ("ranks" in name)) for name in BACK_ENDS]


def load(folder, **settings):
    return load_model(Config(model=str(folder), **SETTINGS | settings))


def reading(tokens, adapter=-1, **fields):
    return Request("", tokens, READ, adapter, **fields)


def probe(engine, *prompts, fork=False):
    job = Job(engine, prompts, fork=fork)
    job.run()
    return job.probed()


def forward(model, **inputs):
    with torch.no_grad():
        out = model(
            **{name: torch.tensor(np.array([each])) for name, each in inputs.items()}, output_hidden_states=True
        )
    return out.logits[0].numpy(), out.hidden_states[-1][0].numpy()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    base = save_tiny(folder)
    return folder, base, save_adapter(folder / "a", base, target_modules=["lm_head", "q_proj", "down_proj"])


@pytest.fixture(scope="module", params=ON_EACH)
def engine(request, tiny):
    model = load(tiny[0], lora=(f"a={tiny[0] / 'a'}",), draft="ngram", **BACK_ENDS[request.param])
    with closing(model.engine) as own:
        yield own


@pytest.mark.parametrize("adapter", [-1, 0])
def test_probes_match_transformers_beside_a_reply_and_when_cached(engine, tiny, adapter):
    logits, hidden = forward(tiny[2 + adapter], input_ids=TOKENS)
    probes = Probe(LABELS), Probe(LABELS, [0, 39, 40, 70]), Probe(positions=range(5, 90), mean=True)
    work = [reading(TOKENS, adapter, probe=each) for each in probes]
    for _ in range(2):
        job = Job(engine, [Request("", TOKENS[:3], SamplingParams(max_tokens=8, ignore_eos=True)), *work])
        job.run()
        reply, labels, both, mean = job.probed()
        assert reply.logits is reply.hidden is labels.hidden is mean.logits is None
        for ours, theirs in [
            (labels.logits, logits[-1, LABELS]),
            (both.logits, logits[-1, LABELS]),
            (both.hidden, hidden[[0, 39, 40, 70]]),
            (mean.hidden, hidden[5:].mean(0, keepdims=True)),
        ]:
            assert (ours.dtype, ours.shape) == (np.float32, theirs.shape)
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert [each.cached_tokens for each in (labels, both, mean)] == [89, 0, 5]


def test_media_take_the_place_of_tokens_and_key_the_cache(engine, tiny):
    engine.flush_cache()
    table = tiny[1].get_input_embeddings().weight.detach().numpy()
    cached = []
    for seed in (1, 2, 1):
        inputs = table[TOKENS]
        inputs[20:70] = rows = np.random.default_rng(seed).normal(0, 0.1, (50, 96)).astype(np.float32)
        [read] = probe(engine, reading(TOKENS, probe=Probe(LABELS), media=[Media(20, rows, bytes([seed]))]))
        np.testing.assert_allclose(read.logits, forward(tiny[1], inputs_embeds=inputs)[0][-1, LABELS], atol=1e-4)
        cached.append(read.cached_tokens)
    assert cached == [0, 20, 89]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_native_probes_have_the_bits_of_the_whole_head_whatever_their_company(tmp_path, family):
    save_tiny(tmp_path, family, **SMALL.get(family, {}))
    whole = run_alone(open_runner(tmp_path, quant="q4_0", kv_cache_dtype="f32")[1], TOKENS)[-1]
    subject = reading(TOKENS, probe=Probe(LABELS, range(50, 90), mean=True))
    others = [reading([*TOKENS[:45], *random_tokens(9, seed)], probe=Probe([1])) for seed in range(3)]
    seen = []
    for step_tokens, company in ((512, []), (7, others)):
        with closing(load(tmp_path, quant="q4_0", max_num_batched_tokens=step_tokens).engine) as engine:
            seen += [probe(engine, *company, subject, fork=fork)[-1] for fork in (True, False)]
    for each in seen:
        assert np.array_equal(each.logits, whole[LABELS])
        assert np.array_equal(each.hidden, seen[0].hidden)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_encoder_reads_each_text_whole_and_generates_nothing(tiny, monkeypatch, backend):
    def as_encoder(*arguments, trace=opening.trace):
        traced = trace(*arguments)
        return Program(traced.body, (), traced.hidden, traced.hidden, 64, causal=False)

    monkeypatch.setattr(opening, "trace", as_encoder)
    texts = [TOKENS[:length] for length in (64, 1, 30, 33, 30, 2, 50)]
    with closing(load(tiny[0], backend=backend, max_num_batched_tokens=64).engine) as engine:
        results = probe(engine, *(reading(text, probe=Probe(positions=range(len(text)))) for text in texts), fork=True)
        with pytest.raises(RequestError, match="cannot generate"):
            Job(engine, [Request("", TOKENS[:5], SamplingParams())])
    for text, result in zip(texts, results, strict=True):
        unmasked = np.zeros((1, len(text), len(text)), np.float32)
        np.testing.assert_allclose(
            result.hidden, forward(tiny[1], input_ids=text, attention_mask=unmasked)[1], atol=1e-4
        )
        assert result.cached_tokens == 0


ROWS = np.zeros((6, 96), np.float32)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probe": Probe()}, "needs positions"),
        ({"probe": Probe([1], mean=True)}, "needs positions"),
        ({"probe": Probe([9999])}, "outside the vocabulary"),
        ({"probe": Probe(positions=[3, 3])}, "must ascend"),
        ({"probe": Probe(positions=[-1])}, "must ascend"),
        ({"probe": Probe(positions=range(91))}, "must ascend"),
        ({"media": [Media(85, ROWS, b"k")]}, "from 0 up to 84"),
        ({"media": [Media(0, ROWS, b"k"), Media(5, ROWS, b"k")]}, "from 6 up to"),
        ({"media": [Media(0, ROWS[:, 1:], b"k")]}, "rows of 96"),
        ({"media": [Media(0, ROWS, b"")]}, "hash"),
        ({"media": [Media(0, ROWS.repeat(14, 0), b"k", bidirectional=True)]}, "84 rows that see one another"),
        ({"media": [Media(0, ROWS, b"k", (2, 2))]}, "does not hold 6"),
    ],
)
def test_bad_probes_and_media_are_refused(engine, fields, message):
    with pytest.raises(RequestError, match=message):
        probe(engine, reading(TOKENS, **fields))


def test_a_probe_that_is_not_finite_fails_alone(engine):
    broken = Media(0, ROWS, b"nan")
    with pytest.raises(EngineError, match="not finite"):
        probe(engine, reading(TOKENS, probe=Probe([1]), media=[replace(broken, embeddings=ROWS * np.nan)]))
    assert np.isfinite(probe(engine, reading(TOKENS, probe=Probe([1])))[0].logits).all()


def test_the_heads_rows_are_not_read_from_a_file_that_has_changed(tiny, tmp_path):
    shutil.copytree(tiny[0], tmp_path / "model")
    with closing(load(tmp_path / "model").engine) as engine:
        os.utime(tmp_path / "model/model.safetensors", (1, 1))
        with pytest.raises(EngineError, match="has changed since the model was loaded"):
            probe(engine, reading(TOKENS, probe=Probe([1])))
        assert probe(engine, reading(TOKENS, probe=Probe(positions=[0])))[0].hidden is not None
