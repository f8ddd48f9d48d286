"""Batches on the torch back end, against the native one."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from msgspec import structs

from stoker.backends.runner import Batch, Chunk, Readout
from stoker.backends.torch import weights
from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import Handler
from stoker.backends.torch.reference import ReferenceKernels, attention, recurrent
from stoker.errors import ConfigError, EngineError, ModelError
from stoker.graph.ops.positions import RopeAngles
from stoker.graph.ops.products import Tally
from stoker.graph.ops.rowwise import RmsNorm
from stoker.graph.program import Op
from tests.backends.torch.staging import NATIVE, TORCH, Traffic, mixed_traffic, open_native, open_staged
from tests.tiny import VOCAB, random_tokens

HYBRID = "qwen3_5_moe_text"


def fill_with_nan(runner):
    for stage in runner.stages:
        for pool in stage.pools:
            pool[:160] = 0xFF


@pytest.mark.parametrize("family", [HYBRID, "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("scarce", [False, True])
def test_mixed_batches_on_stale_memory(small, monkeypatch, family, scarce):
    if scarce:  # every bounded loop goes round several times
        monkeypatch.setattr(attention, "ATTENTION_FLOATS", 1)
        monkeypatch.setattr(attention, "ATTENTION_QUERIES", 50)
        monkeypatch.setattr(recurrent, "DELTA_STATE_FLOATS", 1)
        monkeypatch.setattr(weights, "_PIECE_BYTES", 1)
    folder, expected = small(family)
    runner = open_staged(folder)
    fill_with_nan(runner)
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)


def test_decoding_contexts_of_very_different_lengths(small):
    def traffic(runner):
        run = Traffic(runner)
        for _ in range(3):
            list(runner.logits([run.chunk(0, 400)], []))
        return np.concatenate([run({1: 3}), run({1: 1, 0: 1, 2: 1})])

    folder = small("ministral")[0]
    np.testing.assert_allclose(traffic(open_staged(folder)), traffic(open_native(folder)), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "stages", "embed_on_host"),
    [
        (HYBRID, [(*TORCH, 1), (*NATIVE, 2), (*TORCH, 1)], False),
        (HYBRID, [(*TORCH, 3), (*NATIVE, 1)], True),
        ("gemma3_text", [(*NATIVE, 2), (*TORCH, 3), (*TORCH, 1)], False),
    ],
)
def test_layers_over_several_stages(small, family, stages, embed_on_host):
    folder, expected = small(family)
    runner = open_staged(folder, stages, embed_on_host=embed_on_host)
    assert runner.layout.reaches == open_native(folder).layout.reaches
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)


def test_a_state_is_copied_on_every_stage(small):
    runner = open_staged(small(HYBRID)[0], [(*TORCH, 1), (*NATIVE, 1), (*TORCH, 2)])
    run = Traffic(runner)
    run({0: 20})
    runner.copy_slot(1, 0, 1)
    chunk = run.chunk(0, 2)
    first, second = (next(runner.logits([structs.replace(chunk, state=state)], [1])) for state in (0, 1))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_narrow_activations(small, family, dtype, bits):
    folder, expected = small(family)
    error = mixed_traffic(open_staged(folder, dtype=dtype, settings={"kv_cache_dtype": "f16"})) - expected
    assert 2**-bits / 4 < error.std() / expected.std() < 2**-bits * 16


def test_a_block_may_outgrow_fp16(small):
    """As Gemma 3's do. The norm that follows takes the factor out again."""

    def amplify(op):
        def louder(each):
            scales = np.full(each.weight.rows, 2.0**16, np.float32)
            return replace(each, weight=replace(each.weight, row_scales=scales)) if "down_proj" in each.name else each

        return [op.map(louder) if hasattr(op, "map") else op]

    folder, expected = small("gemma3_text")
    logits = mixed_traffic(open_staged(folder, dtype="float16", change=lambda program: program.rewrite(amplify)))
    assert (logits - expected).std() / expected.std() < 2**-7


def test_embeddings_three_axes_and_seeing_ahead(small):
    def three_axes(program):
        turn = lambda op: replace(op, axes=tuple(i % 3 for i in range(len(op.axes))))  # noqa: E731
        return program.rewrite(lambda op: [turn(op) if isinstance(op, RopeAngles) else op])

    rng, folder = np.random.default_rng(0), small("ministral")[0]
    image = Chunk([5, *[-1] * 60, 7], 0, [[0, 1]] * 2, causal=False, embeddings=rng.random((60, 96), np.float32))
    image.rope_positions = rng.integers(0, 50, (3, 62), np.int32)
    chunks, rows = [Chunk(random_tokens(9), 0, [[2]] * 2), image], [70, 3, 3, 9, 30]
    expected = next(open_native(folder, three_axes).logits(chunks, rows))
    for stages in (None, [(*TORCH, 1), (*TORCH, 1)]):
        logits = next(open_staged(folder, stages, change=three_axes).logits(chunks, rows))
        np.testing.assert_allclose(logits, expected, atol=1e-4)


@dataclass(frozen=True, eq=False)
class Negate(Op):
    pass


def with_negations(program):
    """Two before each norm, which together change nothing."""

    def change(op):
        if not isinstance(op, RmsNorm):
            return [op]
        first, second = (replace(op.inputs[0]),), (replace(op.inputs[0]),)
        return [Negate(op.inputs, first), Negate(first, second), replace(op, inputs=second)]

    return program.rewrite(change)


def test_other_operations_need_a_handler(small):
    folder, expected = small("ministral")
    runner = open_staged(folder, change=with_negations, handlers={Negate: Handler(lambda _, x: -x)})
    np.testing.assert_allclose(mixed_traffic(runner), expected, atol=1e-4)
    with pytest.raises(ModelError, match="torch back end has no kernel for Negate"):
        open_staged(folder, change=with_negations)
    with pytest.raises(ModelError, match="native back end has no kernel for Negate; add --backend torch"):
        open_native(folder, change=with_negations)


def test_what_only_the_native_back_end_has_is_refused(small):
    folder = small("ministral")[0]
    with pytest.raises(ConfigError, match="q8 needs the native back end"):
        open_staged(folder, settings={"kv_cache_dtype": "q8"})
    with pytest.raises(ConfigError, match="calibration"):
        open_staged(folder, change=lambda p: replace(p, head=(Tally((p.hidden,), (), np.zeros(97)), *p.head)))


@pytest.fixture(scope="module")
def bounded(small):
    return open_staged(small(HYBRID)[0], pool_slots=(4, 2), step_tokens=64, context=128)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [VOCAB]}, "vocabulary"),
        ({"tokens": [-1]}, "embedding"),
        ({"tokens": [1] * 65}, "too large"),
        ({"tables": [[0, 4]]}, "page"),
        ({"tables": [[0, -1]]}, "page"),
        ({"tables": [[0]]}, "page"),
        ({"position": -1}, "position"),
        ({"position": 100}, "position"),
        ({"state": 2}, "state"),
        ({"snapshots": [(5, 2)]}, "state"),
        ({"snapshots": [(41, 1)]}, "snapshot"),
    ],
)
def test_a_bad_batch_never_reaches_the_device(bounded, fields, message):
    chunk = Chunk(**{"tokens": [1] * 40, "position": 0, "tables": [[0, 1]], "state": 0} | fields)
    with pytest.raises(ValueError, match=message):
        bounded.step(Batch([chunk], []))


def failing(error):
    def fail(*_):
        raise error

    return fail


BATCH = Batch([Chunk([1, 2], 0, [[0]], 0)], [Readout(1, 5, 0)])


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), MemoryError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), MemoryError),
        (RuntimeError("shapes differ"), RuntimeError),
    ],
)
def test_a_failed_step_leaves_the_runner_usable(bounded, monkeypatch, error, expected):
    before = bounded.step(BATCH)
    with monkeypatch.context() as patch, pytest.raises(expected) as caught:
        patch.setattr(ReferenceKernels, "attention", failing(error))
        bounded.step(BATCH)
    assert caught.type is expected
    assert bounded.step(BATCH) == before


def test_spare_memory_is_not_offered_twice_for_one_step(bounded, monkeypatch):
    """The engine retries for as long as memory is given back."""
    monkeypatch.setattr(Device, "empty_cache", lambda _: 1 << 20)
    for _ in range(2):
        bounded.step(BATCH)
        assert "spare memory" in bounded.shed_memory()
        assert bounded.shed_memory() is None


def test_a_poisoned_context_is_fatal(bounded, monkeypatch):
    error = RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")
    monkeypatch.setattr(ReferenceKernels, "attention", failing(error))
    monkeypatch.setattr(Device, "synchronize", failing(error))
    with pytest.raises(EngineError, match=r"illegal memory access was encountered$"):
        bounded.step(BATCH)


def test_running_out_of_memory_at_load_names_the_cure(small, monkeypatch):
    monkeypatch.setattr(Device, "reserve", failing(torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(ConfigError, match="--gpu-memory-utilization"):
        open_staged(small(HYBRID)[0])
