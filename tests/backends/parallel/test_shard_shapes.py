"""What the sharding pass makes, without running it."""

import numpy as np
import pytest

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.quantize import quantized
from stoker.checkpoint.weight import Weight
from stoker.config import Config
from stoker.graph.ops import Ops
from stoker.graph.ops.attention import Attention
from stoker.graph.ops.experts import Experts
from stoker.graph.ops.ranks import AllReduce, OwnRoutes, Spread
from stoker.graph.program import Projection
from stoker.graph.shard import CannotShard, shard_program
from stoker.llm.bundle import open_program
from tests.models.families import SMALL
from tests.tiny import save_tiny


def program_of(folder, **settings):
    return open_program(Config(model=str(folder), **settings))[1]


def shards_of(program, size):
    return [shard_program(program, rank, size) for rank in range(size)]


def ops_of(program, kind):
    return [op for op in program.body if isinstance(op, kind)]


def kv_heads(program):
    return [op.inputs[1].width // op.head_size for op in ops_of(program, Attention)]


@pytest.mark.parametrize("name", ["F32", "Q8_0", "Q4_K", "NVFP4"])
def test_column_slices_decode_as_the_whole_does(name):
    weight = Weight.from_floats("w", np.random.default_rng(0).normal(size=(5, 768)))
    weight = weight if name == "F32" else quantized(weight, FORMATS[name], scale=0.5)
    assert np.array_equal(weight.slice_columns(256, 512).floats(), weight.floats()[:, 256:])
    if name != "F32":
        with pytest.raises(ValueError, match="not whole blocks"):
            weight.slice_columns(16, 256)


def test_eight_kv_heads_on_three_ranks_even_out_over_the_layers(tmp_path):
    save_tiny(tmp_path, num_hidden_layers=3, num_attention_heads=16, num_key_value_heads=8, head_dim=8)
    heads = np.array([kv_heads(shard) for shard in shards_of(program_of(tmp_path), 3)])
    assert heads.sum(0).tolist() == heads.sum(1).tolist() == [8, 8, 8]


def test_kv_heads_replicate_until_the_query_heads_run_out(tmp_path):
    save_tiny(tmp_path)
    program = program_of(tmp_path)
    assert [kv_heads(shard) for shard in shards_of(program, 6)] == [[1, 1]] * 6
    with pytest.raises(CannotShard, match="6 heads cannot be shared by 7 ranks"):
        shard_program(program, 0, 7)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "llama4_text", "gemma3_text"])
def test_each_block_has_one_all_reduce_and_each_large_weight_is_held_once(tmp_path, family):
    save_tiny(tmp_path, family, **SMALL[family])
    program = program_of(tmp_path)
    shards = shards_of(program, 2)
    assert {len(ops_of(shard, AllReduce)) for shard in shards} == {2 * len(program.layers())}

    def size(program):
        return sum(each.weight.nbytes for each in program.projections()[1:-1] if not each.sensitive)

    assert sum(map(size, shards)) == size(program)
    assert [shard.logits.width for shard in shards] == [300, 16]


def test_coarse_blocks_give_whole_experts_and_padded_heads(tmp_path):
    settings = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_local_experts": 5}
    save_tiny(tmp_path, "mixtral", **settings)
    shards = shards_of(program_of(tmp_path, quant="q4_k"), 2)
    assert [ops_of(shard, OwnRoutes)[0].experts for shard in shards] == [range(2), range(2, 5)]
    assert [len(ops_of(shard, Experts)[0].projections) for shard in shards] == [6, 9]
    assert [ops_of(shard, Spread)[0].places[[0, -1]].tolist() for shard in shards] == [[0, 127], [128, 255]]


def test_an_activation_between_matrices_is_split_with_them():
    ops, random = Ops(), np.random.default_rng(0)
    up, down = (Projection("w", Weight.from_floats("w", random.normal(size=shape))) for shape in ((128, 32), (32, 128)))
    inner = ops.activate(ops.linear(ops.input(32), up), "relu")
    hidden = ops.rms_norm(ops.linear(inner, down), np.ones(32, np.float32), 1e-6)
    for rank, shard in enumerate(shards_of(ops.finish_encoder(hidden, 8), 2)):
        own = slice(64 * rank, 64 * rank + 64)
        first, second = (each.weight.floats() for each in shard.projections())
        assert np.array_equal(first, up.weight.floats()[own]) and np.array_equal(second, down.weight.floats()[:, own])
        assert len(ops_of(shard, AllReduce)) == 1
