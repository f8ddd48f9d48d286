"""llama.cpp's names for mixes of types, against llama-quantize."""

import re
import subprocess

import gguf
import pytest

from stoker.checkpoint.files import File
from stoker.checkpoint.gguf.header import read_header
from stoker.checkpoint.quantize import target_format
from stoker.config import Config
from stoker.graph.quantize import choose_formats
from stoker.llm.bundle import open_program
from stoker.tools.quantize import run
from tests.support import llama_cpp
from tests.tools.quantize.samples import TEXT, convert, llama_cpp_logits, our_logits, relative_error, save_wide

MIXES = [
    *("Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q5_1", "Q5_0", "Q4_1"),
    *("IQ4_NL", "IQ4_XS", "MXFP4_MOE", "F16", "BF16"),
]
TOKENS = list(range(5, 25))


def types_in(path):
    return {tensor.name: tensor.type for tensor in read_header(File(path)).tensors}


def planned_types(checkpoint, program, name):
    writer = run._plan(checkpoint, program, checkpoint.load_tokenizer(), target_format(name))
    return {tensor: weight.format.name for tensor, weight in writer.described.items()}


def llama_quantizes_types(path, name):
    command = [llama_cpp("llama-quantize"), "--dry-run", path, name]
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    rows = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),(?:.*\((\w+)\))?", done.stdout + done.stderr)
    return {tensor: (new or old).upper() for tensor, old, new in rows}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 2, "tie_word_embeddings": False}),
        ("llama", {"num_hidden_layers": 8, "num_key_value_heads": 4, "intermediate_size": 96}),
        ("llama", {"num_hidden_layers": 80, "num_key_value_heads": 4, "intermediate_size": 32}),
        ("mixtral", {"num_local_experts": 8}),
        ("qwen3_5_moe_text", {"num_hidden_layers": 8, "layer_types": None}),
        ("gemma4_text", {"hidden_size_per_layer_input": 128}),
        ("lfm2", {"num_hidden_layers": 9, "full_attn_idxs": [2, 4, 5, 8], "block_auto_adjust_ff_dim": False}),
        ("nemotron_h", {"num_hidden_layers": 12, "hybrid_override_pattern": "M-*-M-M*-M*-"}),
        ("granitemoehybrid", {}),
        ("deepseek_v3", {}),
        ("phi3", {}),
        *((family, {}) for family in ("lfm2_moe", "nemotron_h", "qwen3_next", "glm4_moe", "minimax_m2")),
    ],
)
def test_each_tensor_has_the_type_that_llama_quantize_gives_it(tmp_path, family, changes):
    save_wide(tmp_path / "model", family, **changes)
    floats = convert(tmp_path / "model", "f32", tmp_path / "floats.gguf")
    checkpoint, program = open_program(Config(model=str(floats)))
    for name in MIXES:
        ours, theirs = planned_types(checkpoint, program, name), llama_quantizes_types(floats, name)
        gates = {tensor: "F32" for tensor in theirs if re.search("ssm_(alpha|beta|ba)", tensor)}
        # llama.cpp leaves this as its converter wrote it.
        halves = {tensor: "F16" if name == "F16" else "BF16" for tensor in theirs if "per_layer_model_proj" in tensor}
        assert ours == theirs | gates | halves, name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_1", "bf16"])
def test_llama_cpp_runs_the_file(wide, tmp_path, name):
    path = convert(wide[0], name, tmp_path / "model.gguf")
    tokens, theirs = llama_cpp_logits(path, TEXT[:20])
    assert relative_error(our_logits(path, tokens)[-1], theirs) < 0.05


@pytest.mark.parametrize(("name", "error"), [("Q4_K_M", 0.3), ("IQ4_XS", 0.3), ("f16", 0.002)])
def test_a_file_and_quantising_at_load_agree(wide, tmp_path, name, error):
    path = convert(wide[0], name, tmp_path / "model.gguf")
    assert target_format(name).format.name in types_in(path).values()
    assert read_header(File(path)).metadata.values["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{name.upper()}"]
    written = our_logits(path, TOKENS)
    assert relative_error(written, our_logits(wide[0], TOKENS)) < error
    assert relative_error(written, our_logits(wide[0], TOKENS, quant=name)) < 1e-4


def test_a_float_type_is_written_whatever_the_source_has(wide, tmp_path, caplog):
    halves = convert(convert(wide[0], "bf16", tmp_path / "bf16.gguf"), "f16", tmp_path / "f16.gguf")
    assert set(types_in(halves).values()) == {"F16", "F32"}
    assert not caplog.text.count("WARNING")


def test_q4_k_keeps_its_own_mix(wide):
    _, program = open_program(Config(model=str(wide[0])))
    values = {
        name: {each.name for key, each in choose_formats(program, target_format(name)).items() if "v_proj" in key}
        for name in ("q4_k", "Q4_K_M")
    }
    assert values == {"q4_k": {"Q5_K"}, "Q4_K_M": {"Q4_K", "Q6_K"}}
