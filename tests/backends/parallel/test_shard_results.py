"""Shards against the whole model, with a thread for each rank and real gloo between them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist

from stoker.backends.parallel import messages
from stoker.backends.parallel.rank import Rank
from stoker.backends.runner import Batch, Chunk, Readout
from stoker.backends.staged import load_staged
from stoker.config import Config
from stoker.graph.ops.ranks import OwnRoutes, Spread
from stoker.graph.shard import shard_program
from stoker.llm.bundle import open_bundle
from stoker.planning.devices import find_hardware
from stoker.planning.plan import ModelOutline
from stoker.planning.planner import plan_model
from tests.checkpoint.quantized.schemes import SCHEMES, save, under
from tests.checkpoint.quantized.test_models import config_of
from tests.lora import save_adapter
from tests.models.families import EXPERTS, MULTIPLIERS, SMALL
from tests.tiny import VOCAB, random_tokens, save_tiny

SETTINGS = {"device": "cpu", "backend": "torch", "kv_cache_dtype": "f32", "kv_cache_memory": 8 << 20, "threads": 1}
SETTINGS |= {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 4}
FAMILIES = SMALL | {"llama": {"attention_bias": True, "mlp_bias": True}, "granitemoe": EXPERTS | MULTIPLIERS}


def planned(folder, **settings):
    config = Config(model=str(folder), **SETTINGS | settings)
    program = open_bundle(config).program
    plan = plan_model(ModelOutline(config, program), find_hardware(config))
    return config, program, plan.placement


class Ranks:
    def __init__(self, pool, folder, size, **settings):
        config, program, placement = planned(folder, tensor_parallel_size=size, **settings)
        self.shards, self.pool, store = [shard_program(program, r, size) for r in range(size)], pool, dist.HashStore()

        def load(rank):
            return Rank(config, self.shards[rank], placement, rank, store, "127.0.0.1", lambda: None)

        self.ranks = list(pool.map(load, range(size)))

    def start(self, batch):
        sent = messages.decode_order(messages.encode(messages.Step.of([], batch))).batch()
        return [self.pool.submit(each.step, sent if rank else batch) for rank, each in enumerate(self.ranks)]

    def step(self, batch):
        readings, *_ = [each.result() for each in self.start(batch)]
        return readings


@contextmanager
def ranks_of(folder, size, **settings):
    with ThreadPoolExecutor(size) as pool:
        yield Ranks(pool, folder, size, **settings)


def batches(groups, adapter=-1):
    """A chunk that wants no row, one that wants many, and a decoded token."""
    tokens, tables = random_tokens(71), [[0, 1, 2]] * groups
    for start, stop, rows in ((0, 50, []), (50, 70, [0, 7, 7, 19]), (70, 71, [0])):
        chunk = Chunk(tokens[start:stop], start, tables, state=0, adapter=adapter)
        yield Batch([chunk], [Readout(row, 0, top=VOCAB) for row in rows])


def logprobs(runner, groups, adapter=-1):
    return np.array([sorted(each.top) for batch in batches(groups, adapter) for each in runner.step(batch)])[..., 1]


def assert_ranks_match_one(folder, size, adapter=-1, **settings):
    whole = load_staged(*planned(folder, **settings))
    groups = len(whole.layout.reaches)
    with ranks_of(folder, size, **settings) as ranks:
        np.testing.assert_allclose(logprobs(ranks, groups, adapter), logprobs(whole, groups, adapter), atol=1e-4)
    return {type(op) for op in ranks.shards[0].body}


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family, size):
    save_tiny(tmp_path, family, **FAMILIES[family])
    assert_ranks_match_one(tmp_path, size)


def test_adapters_on_a_hybrid(tmp_path):
    save_adapter(tmp_path / "lora", save_tiny(tmp_path, "qwen3_5_text", **SMALL["qwen3_5_text"]))
    assert_ranks_match_one(tmp_path, 3, adapter=0, lora=(f"tuned={tmp_path / 'lora'}",))


@pytest.mark.parametrize("name", ["gptq-desc-act", "gptq-128"])
def test_packed_columns_with_an_adapter(tmp_path, name):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    model, scheme = save_tiny(tmp_path, "qwen3", **shape), SCHEMES[name]
    save_adapter(tmp_path / "lora", model)
    tensors = model.state_dict()
    for module, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            del tensors[f"{module}.weight"]
            tensors |= under(module, scheme.module(*layer.weight.shape)[0])
    save(tmp_path, tensors, scheme.settings, config_of(tmp_path))
    assert Spread in assert_ranks_match_one(tmp_path, 3, adapter=0, lora=(f"tuned={tmp_path / 'lora'}",))


def test_blocks_too_coarse_to_cut(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    save_tiny(tmp_path, "gpt_oss", **SMALL["gpt_oss"] | shape)
    assert {OwnRoutes, Spread} <= assert_ranks_match_one(tmp_path, 3, quant="q4_k")


@pytest.mark.parametrize(("rank", "calls"), [(0, 0), (1, 1), (2, 3)])
def test_a_rank_that_runs_out_of_memory_leaves_the_others_in_step(tmp_path, monkeypatch, rank, calls):
    save_tiny(tmp_path)
    with ranks_of(tmp_path, 3) as ranks:
        expected = logprobs(ranks, 1)
        sums = ranks.ranks[rank]._sums
        reduce, left = sums._reduce, iter(range(calls, -9, -1))

        def failing(x):
            if next(left) == 0:
                raise MemoryError("full")
            reduce(x)

        with monkeypatch.context() as patch:
            patch.setattr(sums, "_reduce", failing)
            errors = [each.exception(timeout=120) for each in ranks.start(list(batches(1))[1])]
        assert [isinstance(each, MemoryError) for each in errors] == [index == rank for index in range(3)]
        assert np.array_equal(logprobs(ranks, 1), expected)
