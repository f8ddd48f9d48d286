import math
import re
import struct

import gguf
import numpy as np
import pytest

from stoker.checkpoint.formats import FORMATS
from stoker.checkpoint.gguf.architectures import ARCHITECTURES
from stoker.checkpoint.gguf.header import TENSOR_TYPES
from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.builders import floats, refusal, write_gguf
from tests.models.gguf_files import NEWER

Type = gguf.GGMLQuantizationType


@pytest.fixture
def build(tmp_path):
    return lambda **changes: open_checkpoint(str(write_gguf(tmp_path / "m.gguf", **changes)))


def test_the_tables_agree_with_the_gguf_library():
    newer = {42: "Q2_0", 142: "PQ2_0"}  # than the library
    assert TENSOR_TYPES.items() <= ({each.value: each.name for each in Type} | newer).items()
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    for name, architecture in ARCHITECTURES.items():
        if name in NEWER.values() or not architecture.is_written:
            continue
        known = {gguf.TENSOR_NAMES[each].format(bid="{}") for each in gguf.MODEL_TENSORS[codes[name]]}
        known |= {"output", "blk.{}.ffn_gate_up_exps"}  # which llama.cpp loads for more than the library lists
        assert {re.sub(r"\.(weight|bias|scale)$", "", each.gguf_name) for each in architecture.tensors} <= known


@pytest.mark.parametrize("name", sorted(FORMATS.keys() & Type.__members__.keys()))
def test_every_format_reads_back_byte_for_byte(build, name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    data = np.random.default_rng(0).integers(0, 256, (6, 512 // block_size * block_bytes), np.uint8)
    weight = build(tensors={"blk.0.ffn_up.weight": (data, Type[name])}).weights["model.layers.0.mlp.up_proj.weight"]
    assert (weight.format.name, weight.shape) == (name, (6, 512))
    np.testing.assert_array_equal(weight.read(2, 5), data[2:5])


@pytest.mark.parametrize(("other_rows", "packing"), [(1, "IQ3_S_COMPACT"), (256, "IQ3_S")])
def test_iq3_is_looked_up_at_load_only_if_the_server_stays_within_a_fifth(build, monkeypatch, other_rows, packing):
    monkeypatch.setattr("stoker.checkpoint.gguf.model._SERVER_BYTES", 10_000)
    tensors = {"blk.0.ffn_up.weight": (np.zeros((512, 220), np.uint8), Type.IQ3_S)}
    tensors["blk.0.ffn_gate.weight"] = (np.zeros((other_rows, 288), np.uint8), Type.Q4_K)
    assert build(tensors=tensors).weights["model.layers.0.mlp.up_proj.weight"].format.packing == packing


@pytest.mark.parametrize(("number", "name"), [(42, "Q2_0"), (42, "PQ2_0"), (142, "PQ2_0")])
def test_the_two_layouts_of_q2_0_are_told_apart(tmp_path, name, number):
    data = np.random.default_rng(0).integers(-128, 128, (64, FORMATS[name].row_bytes(512)), np.int8)
    path = write_gguf(tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": data, "blk.0.ffn_gate.weight": data})
    # The gguf package cannot write these types, so the entries are amended.
    written, wanted = struct.pack("<QQI", data.shape[1], 64, Type.I8), struct.pack("<QQI", 512, 64, number)
    path.write_bytes(path.read_bytes().replace(written, wanted))
    weight = open_checkpoint(str(path)).weights["model.layers.0.mlp.gate_proj.weight"]
    assert (weight.format.name, weight.shape) == (name, (64, 512))
    np.testing.assert_array_equal(weight.read(0, 64), data.view(np.uint8))


def test_llama_matches_transformers_reading_of_the_same_file(tmp_path):
    from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor, load_gguf_checkpoint

    tensors = {"blk.0.attn_q.weight": floats(32, 32), "blk.0.attn_k.weight": floats(16, 32)}
    tensors |= {"blk.0.attn_q.bias": floats(32), "blk.0.attn_k.bias": floats(16), "output.weight": floats(8, 32)}
    settings = {"rope.freq_base": 5e5, "rope.dimension_count": 8, "vocab_size": 8}
    path = str(write_gguf(tmp_path / "m.gguf", settings=settings, tensors=tensors))
    ours, theirs = open_checkpoint(path), load_gguf_checkpoint(path)["config"]
    shared = ours.config.keys() & theirs.keys()
    assert len(shared) >= 12
    assert {key: ours.config[key] for key in shared} == pytest.approx({key: theirs[key] for key in shared})
    assert (ours.config["attention_bias"], ours.config["mlp_bias"]) == (True, False)
    for letter, heads in (("q", 4), ("k", 2)):
        for part in ("weight", "bias"):
            expected = LlamaTensorProcessor()._reverse_permute_weights(tensors[f"blk.0.attn_{letter}.{part}"], heads)
            weight = ours.weights[f"model.layers.0.self_attn.{letter}_proj.{part}"]
            np.testing.assert_array_equal(weight.floats(), expected)


def test_granite_moe(build):
    settings = {"expert_count": 3, "expert_used_count": 2, "attention.scale": 0.015625, "embedding_scale": 12.0}
    settings |= {"residual_scale": 0.22, "logit_scale": 6.0}
    tensors = {"blk.0.ffn_down_exps.weight": floats(3, 32, 64), "blk.0.ffn_gate_inp.weight": floats(3, 32)}
    model = build(architecture="granitemoe", settings=settings, tensors=tensors | {"blk.0.odd.weight": floats(2)})
    expected = {"num_local_experts": 3, "num_experts_per_tok": 2, "attention_multiplier": 0.015625}
    expected |= {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6}
    assert model.config.items() >= (expected | {"tie_word_embeddings": True, "model_type": "granitemoe"}).items()
    moe = "model.layers.0.block_sparse_moe"
    np.testing.assert_array_equal(model.weights[f"{moe}.experts.down_proj"].floats(), floats(3, 32, 64))
    assert model.weights.keys() >= {f"{moe}.router.layer.weight", "blk.0.odd.weight"}
    assert all(name == weight.name for name, weight in model.weights.items())


YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 32}
HF_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, None),
        ({"type": "none", "factor": 2.0}, None),
        ({"factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        (YARN, HF_YARN),
        (
            YARN | {"yarn_beta_fast": 16.0, "yarn_beta_slow": 2.0, "yarn_attn_factor": 1.5, "yarn_ext_factor": 1.0},
            HF_YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.5},
        ),
        (YARN | {"attn_factor": 2.0}, HF_YARN | {"attention_factor": pytest.approx(2 + 0.2 * math.log(4))}),
        (YARN | {"yarn_log_multiplier": 0.5}, HF_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}),
    ],
)
def test_rope_scaling(build, keys, expected):
    settings = {f"rope.scaling.{key}": value for key, value in keys.items()}
    assert build(settings=settings).config["rope_scaling"] == expected


def test_llama_3_frequencies_are_configuration(build):
    model = build(tensors={"rope_freqs.weight": np.array([1, 1, 2.5, 8], np.float32)})
    assert model.config["rope_frequency_divisors"] == [1, 1, 2.5, 8]
    assert not any("rope" in name for name in model.weights)


def test_sampling_defaults(build):
    assert build().generation == {}
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    assert build(keys=keys).generation == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}


def test_a_split_file_opens_from_any_part_or_its_folder(tmp_path):
    whole = open_checkpoint(str(write_gguf(tmp_path / "whole.gguf")))
    folder = write_gguf(tmp_path / "split" / "m-F32.gguf", split=1).parent
    parts = sorted(folder.iterdir())
    for model in (*parts, folder, f"{tmp_path}:f32"):
        split = open_checkpoint(str(model))
        assert split.config == whole.config
        for name, weight in whole.weights.items():
            np.testing.assert_array_equal(split.weights[name].floats(), weight.floats())
    parts[1].rename(tmp_path / "renamed.gguf")
    assert f"{parts[1].name}: is missing (part 2 of 3)" in refusal(open_checkpoint, str(parts[0]))
    assert "must end -00002-of-00003.gguf" in refusal(open_checkpoint, str(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architecture": "mamba"}, "unsupported architecture mamba; the nearest names that stoker runs are llama"),
        ({"keys": {"prism.hadamard.block_size": 128}}, "sets prism.hadamard.block_size, which is not supported"),
        ({"tensors": {"x": (np.zeros((1, 292), np.uint8), Type.Q8_K)}}, "unsupported type Q8_K; supported: F32"),
        ({"tensors": {"token_embd.weight": None}}, "lacks tensor token_embd.weight"),
        ({"tensors": {"blk.0.attn_k.weight": floats(24, 32)}}, "unfit for heads that take 16"),
        ({"tensors": {"rope_freqs.weight": np.zeros(4, np.float32)}}, "must hold 4 positive numbers"),
        ({"tensors": {"model.norm.weight": floats(32)}}, "two tensors stand for model.norm.weight"),
        ({"settings": {"block_count": None}}, "lacks a value for llama.block_count"),
        ({"settings": {"attention.head_count": 0}}, "lacks a value for llama.attention.head_count"),
        ({"settings": {"block_count": "1"}}, "llama.block_count must be of type int"),
        ({"settings": {"rope.freq_base": math.nan}}, "impossible value"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "unsupported rope scaling longrope"),
        ({"keys": {"general.alignment": 0}}, "not a power of two"),
    ],
)
def test_refusals(build, changes, expected):
    message = refusal(build, **changes)
    assert "m.gguf: " in message
    assert expected in message


def u64(number):
    return number.to_bytes(8, "little")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (b"GGUF", b"GGML", "is not a GGUF file"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "unsupported GGUF version"),
        (b"GGUF\3\0\0\0" + u64(4), b"GGUF\3\0\0\0" + u64(2**60), f"claims {2**60} tensors"),
        (b"ggml.bos_token", b"ggml.eos_token", "eos_token_id appears twice"),
        (b"output_norm.weighs", b"output_norm.weight", "output_norm.weight appears twice"),
        (b"weighs\1\0\0\0" + u64(64), b"weighs\1\0\0\0" + u64(48), "48 columns, not a multiple of Q8_0's 32"),
        (u64(32) + u64(8), u64(32) + u64(9), "overlaps tensor token_embd.weight"),
    ],
)
def test_a_header_that_lies(tmp_path, old, new, expected):
    path = write_gguf(tmp_path / "m.gguf", tensors={"output_norm.weighs": (np.zeros(68, np.uint8), Type.Q8_0)})
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert expected in refusal(open_checkpoint, str(path))
