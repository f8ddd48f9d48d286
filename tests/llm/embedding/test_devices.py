"""An encoder where the planner may put it: in half precision, cut into stages, and on simulated GPUs."""

import pickle

import numpy as np
import pytest
from msgspec.structs import replace

import stoker
from stoker.backends.runner import Batch, Chunk
from stoker.backends.staged import load_staged
from stoker.config import Config
from stoker.llm.bundle import open_bundle
from tests.backends.torch.fake_gpus import fake_gpus
from tests.backends.torch.staging import NATIVE, TORCH, placed
from tests.encoders import CONTEXT, TEXTS, Oracle, save_embedder
from tests.lora import save_adapter


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_embedder(folder)


def staged(folder, stages, **fields):
    config = Config(model=str(folder), threads=1)
    program = open_bundle(config).program
    return load_staged(config, program, placed(program, stages, context=CONTEXT, **fields))


def chunk(tokens, types):
    positions = np.array([range(len(tokens)), types, types], np.int32)
    return Chunk(tokens, 0, [], causal=False, rope_positions=positions)


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"tensor_parallel_size": 2}], ids=["bf16", "f16", "ranks"]
)
def test_other_ways_to_compute(bert, settings):
    folder, oracle = bert
    expected = np.array([oracle.states(text).mean(0) for text in TEXTS])
    with stoker.LLM(folder, backend="torch", **settings) as llm:
        cosines = (llm.embed(TEXTS) * expected).sum(1) / np.linalg.norm(expected, axis=1)
        assert pickle.loads(pickle.dumps(llm._model.heads)).embedder.normalizes  # as from a GPU's process
    assert cosines.min() > 0.9999


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_adapter_in_half_precision(device, bert, tmp_path, dtype):
    """An encoder's products read the residual stream, which is fp32."""
    folder, oracle = bert
    adapted = Oracle(
        save_adapter(tmp_path, oracle.model, target_modules=["query", "intermediate.dense"], lora_alpha=40),
        oracle.tokenizer,
    )
    config = Config(model=str(folder), threads=1, lora=(f"a={tmp_path}",))
    program, inputs = open_bundle(config).program, oracle.inputs(TEXTS[0])
    runner = load_staged(config, program, placed(program, [(device, "torch", 2)], context=CONTEXT, dtype=dtype))
    own = replace(chunk(inputs.input_ids[0].tolist(), inputs.token_type_ids[0].tolist()), adapter=0)
    runner.step(batch := Batch([own], [], range(len(own.tokens))))
    errors = [np.linalg.norm(batch.states - each.states(TEXTS[0])) for each in (adapted, oracle)]
    assert errors[0] < errors[1] / 20


@pytest.mark.parametrize("order", [(TORCH, NATIVE), (NATIVE, TORCH)])
def test_layers_can_be_on_different_back_ends(bert, order):
    folder, oracle = bert
    inputs = oracle.inputs(TEXTS[0], TEXTS[2])
    own = chunk(inputs.input_ids[0].tolist(), inputs.token_type_ids[0].tolist())
    batch = Batch([own], [], range(len(own.tokens)))
    staged(folder, [(*each, 1) for each in order]).step(batch)
    np.testing.assert_allclose(batch.states, oracle.model(**inputs).last_hidden_state[0].detach(), atol=2e-5)


@pytest.mark.slow
def test_on_gpus_no_tensor_is_misplaced_and_no_graph_is_used(bert):
    with fake_gpus() as gpus:
        runner = staged(bert[0], [("cuda:0", "torch", 1), ("cuda:1", "torch", 1)], dtype="bfloat16", step_tokens=128)
        for counts in ([1], [40, 3, 33, 4]):
            runner.step(batch := Batch([chunk([5] * count, [0] * count) for count in counts], [], [0]))
            assert batch.states.shape == (1, 64)
    assert set(gpus.launches) == {0, 1}
    assert "replay" not in gpus.events
