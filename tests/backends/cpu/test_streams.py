import numpy as np
import pytest

from stoker.backends.cpu.streams import CANDIDATES, StreamTrial
from stoker.backends.runner import Batch, Chunk, Readout, Sampling
from tests.tiny import open_runner, random_tokens, save_tiny


def best_given(costs):
    """On a machine that grows slower, and stalls twice."""
    trial, step = StreamTrial(), 0
    while (streams := trial.candidate) is not None:
        trial.record(costs.get(streams, 1) * (1 + step / 500) * (9 if step in (0, 8) else 1))
        step += 1
    return trial.best


@pytest.mark.parametrize("fastest", CANDIDATES)
def test_the_fastest_is_chosen(fastest):
    assert best_given({fastest: 0.85}) == fastest


def test_a_small_lead_is_taken_for_noise():
    assert best_given({CANDIDATES[1]: 0.98}) == CANDIDATES[0]


@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_decoding_tries_every_candidate_and_changes_no_bit(tmp_path, quant):
    save_tiny(tmp_path)
    runner, tokens, tables = open_runner(tmp_path, quant=quant)[1], random_tokens(40), [[0, 1]]

    def read(position, count):
        readouts = [Readout(row, Sampling(0, 0, 1, 0, 0.5), top=5) for row in range(count)]
        return runner.step(Batch([Chunk(tokens[position : position + count], position, tables)], readouts))

    expected = read(0, 40)
    assert runner._trial.candidate is not None
    assert [read(position, 1)[0] for position in range(40)] == expected
    assert runner._trial.candidate is None and np.isfinite(expected[-1].top[0][1])
