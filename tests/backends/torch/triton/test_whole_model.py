"""A whole model on Triton's kernels, with the padded batches that graphs are given, against the references."""

from unittest import mock

import numpy as np
import pytest

from stoker.backends import staged
from stoker.backends.torch.reference import ReferenceKernels
from stoker.config import Config
from stoker.tools.bench.invented import QWEN_35B, miniature
from tests.backends.torch.staging import Traffic, placed


def traffic():
    program = miniature(QWEN_35B).having(num_hidden_layers=2, full_attention_interval=2, vocab_size=256).program()
    config = Config(model="invented", threads=1, kv_cache_dtype="f32", draft="ngram", draft_tokens=3)
    runner = staged.load_staged(config, program, placed(program))
    run = Traffic(runner)
    blocks = [run({0: 33, 1: 2}), run({1: 1, 0: 1, 2: 1}), run({0: 2, 2: 1}, {0: [(35, 5)]})]
    run.branch(0, 35, 5)
    return np.concatenate([*blocks, run({5: 1})]), runner.stages[0].captures


def traffic_as_graphs():
    """A replay runs its launches again, on the same buffers."""

    def record(work):
        work()
        return work

    with mock.patch.multiple(staged, make_ready=mock.Mock(), recorders_for=lambda _, kernels: lambda: record):
        assert staged.kernel_set("cpu", "float32") == "triton"
        return traffic()


@pytest.mark.slow
def test_a_hybrid_mixture_in_nvfp4(interpreted, monkeypatch):
    monkeypatch.setattr(staged, "kernels_for", lambda _, dtype: ReferenceKernels(dtype))
    logits, graphs = interpreted(traffic_as_graphs)
    assert graphs == 4  # the short prompts are one too
    np.testing.assert_allclose(logits, traffic()[0], atol=1e-4)
